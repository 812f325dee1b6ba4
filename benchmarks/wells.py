"""Six designed wells beside a space-filling layout, on the CO₂ example.

python -m benchmarks.wells [--repeats 40]

The design sees only a surrogate of 400 space-filling runs. Each calibration starts from the same
runs, and may add 150. The truths come from the prior, and the measurements from the exact plume,
whose own posterior is the reference.
"""

import argparse
import warnings
from typing import NamedTuple

import jax
import numpy as np

import jaxcalib as jc
from benchmarks.timing import clock
from jaxcalib._util.text import columns

RUNS, ADDED, WELLS = 400, 150, 6


class Figures(NamedTuple):
    """How one calibration went."""

    log_error: float
    exact_log_error: float
    coverage: float
    exact_coverage: float
    added: int
    reliable: bool
    seconds: float


ROWS = Figures(
    ("log of the posterior's RMS error", ".3f"),
    ("  with the exact plume", ".3f"),
    ("95% intervals cover", ".1%"),
    ("  with the exact plume", ".1%"),
    ("runs added", ".0f"),
    ("reliable", ".0%"),
    ("seconds", ".1f"),
)


def log_error(draws, truth):
    """The mean log of the parameters' posterior root-mean-square errors."""
    return np.log(((draws - truth) ** 2).mean(axis=0)).mean() / 2


def coverage(draws, truth):
    low, high = np.quantile(draws, [0.025, 0.975], axis=0)
    return np.mean((low < truth) & (truth < high))


def calibrated(key, example, runs, x, truth):
    measuring, calibrating, sampling = jax.random.split(key, 3)
    code, domain, prior, noise_sd, _ = example
    data = example.measure(measuring, x, truth)
    options = {"runs": runs, "budget": RUNS + ADDED, "progress": False}
    result, time = clock(
        lambda: jc.calibrate(calibrating, code, domain, prior, data, noise_sd, **options)
    )
    ours = result.posterior.pooled
    exact = jc.sample_posterior(sampling, example.problem, data, chains=2).pooled
    return Figures(
        log_error(ours, truth),
        log_error(exact, truth),
        coverage(ours, truth),
        coverage(exact, truth),
        len(result.history) - RUNS,
        result.posterior.reliable,
        time,
    )


def designed(key, example, runs):
    """Both layouts, with their expected information printed."""
    surrogate, time = clock(lambda: jc.fit_surrogate(key, runs, example.domain, example.prior))
    print(f"{surrogate}\nfitted in {time:.0f} s", flush=True)
    problem = jc.Problem(surrogate, example.prior, example.noise_sd)
    design, time = clock(lambda: jc.optimize_design(key, problem, example.domain, WELLS))
    print(f"{design}\ndesigned in {time:.0f} s", flush=True)
    layouts = {"designed": design.x, "space-filling": jc.maximin_lhs(key, example.domain, WELLS)}
    for name, own in ("surrogate", problem), ("exact plume", example.problem):
        scores = jc.compare_designs(jax.random.key(1), own, layouts)
        print(f"\nFresh draws of the {name}\n{scores}", flush=True)
    return layouts


def summary(found):
    """Each layout's means, and their paired difference with its standard error."""
    first, second = (np.array(own, dtype=float).T for own in found.values())
    rows = [[f"{first.shape[1]} calibrations", *found, "difference", "±"]]
    for (label, style), one, other in zip(ROWS, first, second, strict=True):
        gap = one - other
        values = one.mean(), other.mean(), gap.mean(), gap.std(ddof=1) / len(gap) ** 0.5
        rows.append([label, *(format(value, style) for value in values)])
    return columns(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=40)
    repeats, example, key = parser.parse_args().repeats, jc.examples.co2(), jax.random.key(0)
    warnings.simplefilter("always", jc.CalibrationWarning)
    runs = example.runs(key, RUNS)
    layouts = designed(key, example, runs)
    found = {name: [] for name in layouts}
    for repeat in range(repeats):
        drawing, own = jax.random.split(jax.random.fold_in(jax.random.key(2), repeat))
        truth = np.asarray(example.prior.sample(drawing, 1))[0]
        for name, x in layouts.items():
            found[name].append(figures := calibrated(own, example, runs, x, truth))
            shown = ", ".join(f"{field} {value:.3g}" for field, value in figures._asdict().items())
            print(f"{repeat + 1}/{repeats} {name}: {shown}", flush=True)
    print(f"\n{summary(found)}")
