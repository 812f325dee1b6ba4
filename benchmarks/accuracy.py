"""The default estimator's error against its stated error, and against the peers' for their time.

make peers; python -m benchmarks.accuracy [own] [peers]
"""

import sys

import jax
import numpy as np

import jaxcalib as jc
from benchmarks.timing import clock, peer, seconds, timed
from jaxcalib._util.text import columns
from tests.cases import KEY, information, known_scores, linear_case

SEEDS = 20


def own():
    header = [" " * 24, "   ", "mean error", "worst error", "real / stated", "   warm"]
    print(f"Errors over {SEEDS} seeds: nats for KL, relative for SOV\n{columns([header])}")
    for name, (problem, x, gain, variance) in known_scores().items():
        for criterion, exact, unit in (
            (jc.criteria.KL(), gain, 1),
            (jc.criteria.SOV(), variance, variance),
        ):
            if exact is None:
                continue
            keys = jax.random.split(KEY, SEEDS)
            runs = [clock(lambda: jc.score_design(key, problem, x, criterion)) for key in keys]  # noqa: B023
            errors, stated = np.array([(s.value - exact, s.stderr) for s, _ in runs]).T / unit
            ratio = np.sqrt(np.mean(errors**2) / np.mean(stated**2))
            figures = f"{errors.mean():+.4f}", f"{np.abs(errors).max():.4f}", f"{ratio:.1f}"
            row = [name, criterion.label, *figures, seconds(np.median([t for _, t in runs]))]
            print(columns([header, row]).splitlines()[1], flush=True)


def against_peers(p, sd):
    problem, x, covariance = linear_case(p, sd)
    linear, rng = {"matrix": x, "sd": sd}, np.random.default_rng(0)
    found = {"jaxcalib, default": timed(lambda: jc.score_design(KEY, problem, x).value, 3)}
    for count in 2048, 8192:
        samples = {
            k: rng.normal(size=(count, m)) for k, m in (("truths", p), ("normal", 10), ("nodes", p))
        }
        found[f"PyApprox, N = K = {count}"] = peer("pyapprox_gain", 1, **linear, **samples)
    found["Pyro nested, N = K = 2048"] = peer(
        "pyro_nested", 0, **linear, count=2048, dtype="float64"
    )
    for kind in "marginal", "posterior":
        found[f"Pyro {kind}, 2000 steps"] = peer(
            "pyro_variational", 0, **linear, kind=kind, steps=2000
        )
    exact = information(covariance)
    rows = [
        [name, f"{each.value - exact:+.3f}", seconds(each.warm)] for name, each in found.items()
    ]
    print(
        columns([[f"p = {p}, sd {sd}: KL = {exact:.2f}", "error", "time"], *rows]), "\n", flush=True
    )


if __name__ == "__main__":
    parts = sys.argv[1:] or ["own", "peers"]
    if "own" in parts:
        own()
    if "peers" in parts:
        for case in (2, 1.0), (4, 0.3), (8, 0.1):
            against_peers(*case)
