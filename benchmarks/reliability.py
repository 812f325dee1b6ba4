"""Whether `calibrate` is right on default settings, and whether it knows when it is not.

python -m benchmarks.reliability suite [--runs 15]   the suite's 36 problems
python -m benchmarks.reliability catchment           a real record, with its noise known and not
python -m benchmarks.reliability unseen              200 problems on which nothing was tuned

Every third unseen problem has far too few runs. Budgets are runs for each input.
"""

import argparse
import warnings
from importlib import import_module
from typing import NamedTuple

import jax
import numpy as np
import numpyro.distributions as dist

import jaxcalib as jc
from benchmarks import suite
from benchmarks.unseen import SEEDS, UNSEEN
from jaxcalib._util.text import columns

# The thresholds of PyVBMC's authors for a usable answer.
USABLE_GSKL, USABLE_MMTV = 1.0, 0.2
ENOUGH, TOO_FEW = 15, 4


class Outcome(NamedTuple):
    runs: int
    gskl: float
    usable: bool
    reliable: bool
    covered: float
    band: float


def band_coverage(case, result):
    """The share of outputs over the whole prior that lie in the surrogate's 95% bands."""
    simulator, domain, prior, _ = suite.arguments(case, case.data(0)[1])
    x, theta = map(np.asarray, jc.plan_runs(jax.random.key(1), domain, prior, 48))
    y = np.array([simulator(*row) for row in zip(x, theta, strict=True)])
    predicted = result.surrogate.predict(x, theta)
    # A miss by a hundredth of the noise is no miss.
    return np.mean(np.abs(y - predicted.mean) <= 1.96 * predicted.sd + case.sd / 100)


def outcome(name, case, seed, per_input):
    truth, y = case.data(seed)
    budget = per_input * (case.p + len(getattr(case, "controls", ())))
    result = jc.calibrate(jax.random.key(seed), *suite.arguments(case, y), case.sd, budget=budget)
    draws, exact = case.unit(result.posterior.pooled), suite.exact(name, case, seed)
    gskl, (low, high) = suite.gskl(draws, exact), np.quantile(draws, [0.025, 0.975], axis=0)
    return Outcome(
        len(result.history),
        gskl,
        gskl < USABLE_GSKL and suite.mmtv(draws, exact) < USABLE_MMTV,
        result.posterior.reliable,
        np.mean((low < truth) & (truth < high)),
        band_coverage(case, result) if seed < 3 else np.nan,
    )


HEADER = [" " * 24, "problems", "median runs", "usable", "close", "worst gsKL", "close, reliable"]
HEADER += ["unusable, reliable", "reliable cover", "bands cover"]


def report(label, outcomes):
    runs, gskl, usable, reliable, covered, band = map(np.array, zip(*outcomes, strict=True))
    close = gskl < suite.CLOSE
    row = [label, len(runs), f"{np.median(runs):.0f}", usable.sum(), close.sum()]
    row += [f"{gskl.max():.2g}", (close & reliable).sum(), (~usable & reliable).sum()]
    row += [f"{covered[reliable].mean():.1%}" if reliable.any() else "", f"{np.nanmean(band):.0%}"]
    print(columns([HEADER, list(map(str, row))]).splitlines()[1], flush=True)


def study(cases, seeds, per_input):
    print(columns([HEADER]))
    found = {}
    for name, case in cases.items():
        own = {(name, seed): outcome(name, case, seed, per_input(seed)) for seed in seeds}
        report(name, own.values())
        found |= own
    for runs in sorted({per_input(seed) for seed in seeds}):
        report(f"{runs} runs an input", [v for k, v in found.items() if per_input(k[1]) == runs])
    report("all", found.values())


def catchment():
    record = import_module("hymod_record")
    case, exact = record.CASE, np.load(suite.FOLDER / "exact.npz")["hymod_record"].astype(float)
    for label, noise in ("known", case.sd), ("unknown", dist.LogUniform(0.1, 100)):
        arguments = *suite.arguments(case, record.MEASURED), noise
        results = (jc.calibrate(jax.random.key(seed), *arguments, budget=75) for seed in range(10))
        errors = [suite.gskl(case.unit(r.posterior.pooled[:, : case.p]), exact) for r in results]
        print(f"noise {label}: gsKL", *(f"{error:.3f}" for error in errors), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["suite", "catchment", "unseen"])
    parser.add_argument("--runs", type=int, default=ENOUGH)
    options = parser.parse_args()
    warnings.simplefilter("ignore", jc.CalibrationWarning)
    if options.study == "suite":
        study(suite.CASES, [0, 1, 2, 100], lambda seed: options.runs)
    elif options.study == "unseen":
        study(UNSEEN, SEEDS, lambda seed: TOO_FEW if seed % 3 == 2 else options.runs)
    else:
        catchment()
