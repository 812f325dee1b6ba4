"""How often the verdict rejects a sound problem, and how often it finds correlated errors.

python -m benchmarks.verdict [--seeds 20]

Each model is measured at 50 points. Truths come from the whole prior, so some lie at its bounds.
"""

import argparse
import warnings
from collections import Counter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy.signal import lfilter

import jaxcalib as jc
from jaxcalib._util.text import columns
from jaxcalib.inference.verdict import leading

POINTS, CORRELATION = 50, 0.7
LOG = dist.LogUniform


class Case(NamedTuple):
    """A curve over `t` in 0 to 1. Its points are `"rows"`, `"shuffled"` rows, or `"outputs"`."""

    curve: Any
    prior: dict
    sd: float
    layout: str = "rows"
    known: bool = True


def peak(t, p):
    return p[0] * jnp.exp(-0.5 * ((t - p[1]) / p[2]) ** 2) + p[3] + p[4] * t


def ringing(t, p):
    return p[0] * jnp.exp(-p[1] * t) * jnp.cos(p[2] * t + p[3]) + p[4]


def two_peaks(t, p):
    return sum(h / (1 + ((t - c) / w) ** 2) for h, c, w in p[:6].reshape(2, 3)) + p[6]


def absorption(t, p):
    return p[0] * (jnp.exp(-p[1] * t) - jnp.exp(-p[2] * t))


def growth(t, p):
    return p[0] / (1 + jnp.exp(-p[1] * (t - p[2]))) + p[3]


def named(*entries):
    return {f"p{index}": entry for index, entry in enumerate(entries)}


# fmt: off
CASES = {
    "line": Case(lambda t, p: p[0] + p[1] * t, named(*[dist.Normal(0, 1)] * 2), 0.3),
    "decay": Case(lambda t, p: p[0] * jnp.exp(-4 * p[1] * t), named((1, 3), (0.2, 2)), 0.05,
                  known=False),
    "saturation": Case(lambda t, p: p[0] * t / (p[1] + t), named((1, 5), LOG(0.02, 0.5)), 0.05,
                       "shuffled"),
    "absorption": Case(absorption, named((2, 8), LOG(0.5, 3), LOG(8, 40)), 0.05, "outputs", False),
    "growth": Case(growth, named((1, 4), LOG(8, 30), (0.3, 0.7), dist.Normal(0, 0.5)), 0.05),
    "cubic": Case(lambda t, p: jnp.polyval(p, 2 * t - 1), named(*[dist.Normal(0, 1)] * 4), 0.2,
                  "shuffled", False),
    "power": Case(lambda t, p: p[0] * (t + 0.1) ** p[1] + p[2],
                  named(dist.LogNormal(1, 0.3), dist.Gamma(20, 10), dist.HalfNormal(1)), 0.05),
    "peak": Case(peak, named((1, 5), (0.3, 0.7), (0.04, 0.15), (0, 1), (-1, 1)), 0.05, "outputs"),
    "ringing": Case(ringing, named((1, 3), (0.5, 3), (12, 30), (-1, 1), (-1, 1)), 0.05,
                    known=False),
    "two peaks": Case(two_peaks, named((1, 5), (0.2, 0.4), (0.03, 0.1), (1, 5), (0.6, 0.8),
                                       (0.03, 0.1), (0, 1)), 0.05),
}
# fmt: on


def causes(case, seeds):
    """For independent errors and for correlated ones, what heads each seed's verdict."""
    t, prior = np.linspace(0, 1, POINTS), jc.Prior(case.prior)
    noise = case.sd if case.known else LOG(case.sd / 100, case.sd * 100)
    series = case.layout == "outputs"
    problem = jc.Problem(lambda x, p: case.curve(t if series else x[0], p), prior, noise)
    for seed in range(seeds):
        rng, key = np.random.default_rng([seed, len(prior), int(case.known)]), jax.random.key(seed)
        truth = prior.sample(key, 64)[rng.integers(64)]
        rows = rng.permutation(POINTS) if case.layout == "shuffled" else np.arange(POINTS)
        for correlation in 0.0, CORRELATION:
            shocks = np.sqrt(1 - correlation**2) * rng.normal(size=2 * POINTS)
            y = case.curve(t, truth) + case.sd * lfilter([1], [1, -correlation], shocks)[POINTS:]
            data = jc.Observations(None if series else t[rows], y[rows])
            yield correlation, leading(jc.sample_posterior(key, problem, data).findings)


def row(label, found):
    bad = [
        [cause.name.lower() for own, cause in found if own == correlation and cause.tone == "bad"]
        for correlation in (0.0, CORRELATION)
    ]
    why = ", ".join(f"{count} {name}" for name, count in Counter(bad[0]).items())
    return [label, str(len(found) // 2), *(str(len(own)) for own in bad), why]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    seeds, every = parser.parse_args().seeds, []
    warnings.simplefilter("ignore", jc.CalibrationWarning)
    header = [" " * 12, "problems", "sound, rejected", "correlated, rejected", "why the sound ones"]
    print(columns([header]))
    for name, case in CASES.items():
        every += (found := list(causes(case, seeds)))
        print(columns([header, row(name, found)]).splitlines()[1], flush=True)
    print(columns([header, row("all", every)]).splitlines()[1])
