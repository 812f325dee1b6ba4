"""The experiment of Barry et al. (2023): which design criterion gives the best calibration?

The first runs come from a Latin hypercube extended by largest variance. For each design, every
repeat simulates measurements, adds runs by one-at-a-time expected improvement, and takes the
posterior, here on a grid. The length scales are held between the first fit and the last.

python -m benchmarks.criteria_study ripple|quadratic [--repeats 100] [--figure study.png]
"""

import argparse

import jax
import numpy as np

import jaxcalib as jc
from benchmarks.quadrature import Grid
from jaxcalib._util.keys import as_key
from jaxcalib._util.text import columns
from jaxcalib.acquisition.base import failure_table, inputs_of
from jaxcalib.acquisition.state import PosteriorState
from jaxcalib.plot.canvas import canvas

C = jc.criteria
CRITERIA = {
    "det": C.Fisher("det"),
    "trace": C.Fisher("trace"),
    "trace inverse": C.Fisher("trace_inverse"),
    "SOV": C.SOV(),
    "MSE": C.MSE(),
    "KL": C.KL(),
}
FIRST, TARGETED, MEASUREMENTS = 60, 20, 10


@jax.jit
def _chosen(key, rule, problem, data, failed):
    """A rule's run among 512 prior draws. Unlike `propose_runs`, this samples no posterior."""
    theta, prior = problem.prior.sample(key, 512), problem.prior
    x = np.zeros((1, len(problem.domain))) if data is None else data.x
    nodes = prior.latent_sample(key, 16)
    return rule.choose(key, PosteriorState(failed, problem, data, x, theta, nodes, np.zeros(16)))


def extended(key, example, surrogate, data, count, rule):
    """The surrogate refitted after `count` more runs by the `rule`."""
    failed = failure_table(*inputs_of(None, "failed", surrogate), surrogate)
    for own in jax.random.split(as_key(key), count):
        problem = jc.Problem(surrogate, example.prior, example.noise_sd)
        x, theta = jax.device_get(_chosen(own, rule, problem, data, failed))
        surrogate = surrogate.update(jc.Runs([x], [theta], [example.code(x, theta)]))
    return jc.fit_surrogate(key, surrogate.runs, example.domain, example.prior, starts=4)


def study(example, repeats):
    """For each design and repeat: each parameter's error, then its 95% interval's length."""
    key, (_, domain, prior, noise_sd, truth) = jax.random.key(0), example
    first = jc.fit_surrogate(key, example.runs(key, FIRST * 2 // 3), domain, prior)
    first = extended(key, example, first, None, FIRST // 3, jc.rules.MaxVariance())
    problem, grid = jc.Problem(first, prior, noise_sd), Grid(prior, 100)
    designs = {"LHS": jc.maximin_lhs(key, domain, MEASUREMENTS)}
    designs |= {
        name: jc.optimize_design(key, problem, domain, MEASUREMENTS, c).x
        for name, c in CRITERIA.items()
    }
    results = {}
    for name, x in designs.items():
        rows = []
        for own in jax.random.split(key, repeats):
            data = example.measure(own, x)
            last = extended(own, example, first, data, TARGETED, jc.rules.ExpectedImprovement())
            log_mass = grid.log_mass(jc.Problem(last, prior, noise_sd), data)
            low, high = grid.intervals(log_mass)
            rows.append([*np.abs(np.exp(log_mass) @ grid.points - truth), *(high - low)])
        results[name] = np.array(rows)
    return results


METRICS = {
    "error norm": lambda rows: np.linalg.norm(rows[:, :2], axis=1),
    "error in a": lambda rows: rows[:, 0],
    "error in b": lambda rows: rows[:, 1],
    "mean interval": lambda rows: rows[:, 2:].mean(axis=1),
    "interval of a": lambda rows: rows[:, 2],
    "interval of b": lambda rows: rows[:, 3],
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["ripple", "quadratic"])
    parser.add_argument("--repeats", type=int, default=100)
    parser.add_argument("--figure", default="study.png")
    arguments = parser.parse_args()
    results = study(getattr(jc.examples, arguments.case)(), arguments.repeats)
    means = [
        [name, *(f"{fn(rows).mean():.3f}" for fn in METRICS.values())]
        for name, rows in results.items()
    ]
    print(columns([[f"{arguments.case}, {arguments.repeats} repeats", *METRICS], *means]))
    with canvas(2, 3, (3.6, 2.6), sharey=True) as (figure, grid):
        for axes, (title, fn) in zip(grid.ravel(), METRICS.items(), strict=True):
            axes.boxplot([fn(rows) for rows in results.values()], orientation="horizontal")
            axes.set_title(title)
        grid[0, 0].set_yticks(range(1, len(results) + 1), results)
    figure.savefig(arguments.figure, dpi=90)
