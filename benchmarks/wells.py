"""Six designed wells beside a space-filling layout, on the CO₂ example.

python -m benchmarks.wells [--repeats 100] [--follow-up]

The design and every calibration see only a surrogate of the time series. The truths come from the
prior, and the measurements from the exact plume. With --follow-up, each calibration first adds
48 runs: at its six wells, for eight draws from the posterior of the surrogate's mean.
"""

import argparse
import warnings

import jax
import numpy as np

import jaxcalib as jc
from benchmarks.timing import clock
from jaxcalib.text import columns

RUNS = 400


def followed_up(key, example, problem, data):
    theta = np.repeat(jc.posterior_particles(key, problem.plug_in(), data)[0][::128], 6, axis=0)
    x = np.tile(data.x, (8, 1))
    surrogate = problem.model.update(jc.Runs(x, theta, jax.vmap(example.code)(x, theta)))
    return jc.Problem(surrogate, example.prior, example.noise_sd)


def log_errors(key, example, problem, x, truth, follow_up):
    """The mean log of the parameters' posterior root-mean-square errors, and their coverage."""
    data = example.measure(key, x, truth)
    problem = followed_up(key, example, problem, data) if follow_up else problem
    draws = jc.sample_posterior(key, problem, data, chains=2).pooled
    low, high = np.quantile(draws, [0.025, 0.975], axis=0)
    return np.log(((draws - truth) ** 2).mean(axis=0)).mean() / 2, np.mean(
        (low < truth) & (truth < high)
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=100)
    parser.add_argument("--follow-up", action="store_true")
    arguments = parser.parse_args()
    repeats, example, key = arguments.repeats, jc.examples.co2(), jax.random.key(0)
    warnings.simplefilter("always", jc.CalibrationWarning)
    runs = example.runs(key, RUNS)
    surrogate, time = clock(lambda: jc.fit_surrogate(key, runs, example.domain, example.prior))
    print(f"{surrogate}\nfitted in {time:.0f} s", flush=True)
    problem = jc.Problem(surrogate, example.prior, example.noise_sd)
    design, time = clock(lambda: jc.optimize_design(key, problem, example.domain, 6))
    print(f"{design}\ndesigned in {time:.0f} s", flush=True)
    layouts = {"designed": design.x, "space-filling": jc.maximin_lhs(key, example.domain, 6)}
    for name, own in ("surrogate", problem), ("exact plume", example.problem):
        print(
            f"\nFresh draws of the {name}\n{jc.compare_designs(jax.random.key(1), own, layouts)}",
            flush=True,
        )

    truths, keys = np.asarray(example.prior.sample(key, repeats)), jax.random.split(key, repeats)
    found = np.array(
        [
            [
                log_errors(own, example, problem, x, truth, arguments.follow_up)
                for x in layouts.values()
            ]
            for own, truth in zip(keys, truths, strict=True)
        ]
    )
    rows = [[n, f"{e:.3f}", f"{c:.0%}"] for n, (e, c) in zip(layouts, found.mean(0), strict=True)]
    gain = found[:, 1, 0] - found[:, 0, 0]
    print(f"\n{columns([[f'{repeats} calibrations', 'log error', 'coverage'], *rows])}")
    print(f"The design gains {gain.mean():.3f} ± {gain.std(ddof=1) / repeats**0.5:.3f}")
