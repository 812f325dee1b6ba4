"""How near the exact posterior each way of spending a run budget comes.

python -m benchmarks.run_selection [--problems 40] [--cases ripple,...] [--plans LHS,...]
"""

import argparse
import time

import jax
import numpy as np

import jaxcalib as jc
from benchmarks.quadrature import Grid, divergence
from jaxcalib._util.text import columns

RULES = {
    "default": None,
    "parameter gain": jc.rules.ParameterGain(),
    "no caution": jc.rules.ParameterGain(caution=1),
    "EIVAR": jc.rules.EIVAR(),
    "EI": jc.rules.ExpectedImprovement(),
    "information": jc.rules.Information(),
    "plain EIVAR": jc.rules.EIVAR(caution=1),
}
# The first and the total number of runs.
CASES = {"ripple": (60, 80), "oscillating": (12, 30), "quadratic": (25, 50)}


def field_points(name, example, key):
    if name == "oscillating":
        return np.arange(1, 10) / 10
    if name == "quadratic":
        return jc.maximin_lhs(key, example.domain, 20)
    surrogate = jc.fit_surrogate(key, example.runs(key, 60), example.domain, example.prior)
    problem = jc.Problem(surrogate, example.prior, example.noise_sd)
    return jc.optimize_design(key, problem, example.domain, 10).x


def surrogate_by(plan, key, example, data, first, budget):
    code, domain, prior, noise_sd, _ = example
    if plan.startswith("LHS"):
        count = budget * int(plan.removeprefix("LHS").removeprefix(" x") or 1)
        return jc.fit_surrogate(key, example.runs(key, count), domain, prior)
    options = {"budget": budget, "initial": first, "rule": RULES[plan], "progress": False}
    return jc.calibrate(key, code, domain, prior, data, noise_sd, **options).surrogate


def study(name, plans, problems):
    example = getattr(jc.examples, name)()
    grid, x = Grid(example.prior), field_points(name, example, jax.random.key(0))
    box, rng = example.prior.box(), np.random.default_rng(0)
    truths = rng.uniform(box.low, box.high, (problems, len(box)))
    for plan in plans:
        start, gaps, covered, used = time.perf_counter(), [], [], []
        for index, truth in enumerate(truths):
            data_key, run_key = jax.random.split(jax.random.key(index + 1))
            data = example.measure(data_key, x, truth)
            surrogate = surrogate_by(plan, run_key, example, data, *CASES[name])
            mass = grid.log_mass(jc.Problem(surrogate, example.prior, example.noise_sd), data)
            gaps.append(divergence(grid.log_mass(example.problem, data), mass))
            low, high = grid.intervals(mass)
            covered.append((low < truth) & (truth < high))
            used.append(len(surrogate.runs))
        figures = (f"{f(gaps):.2g}" for f in (np.median, np.mean, np.max))
        seconds = (time.perf_counter() - start) / problems
        yield [
            f"{name}: {plan}",
            f"{np.mean(used):.0f}",
            *figures,
            f"{np.mean(covered):.0%}",
            f"{seconds:.1f}",
        ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=40)
    parser.add_argument("--cases", default=",".join(CASES))
    parser.add_argument(
        "--plans",
        default="LHS,LHS x2,LHS x4,LHS x8,EI,parameter gain,default",
        help=str(list(RULES)),
    )
    arguments = parser.parse_args()
    header = [" " * 26, "runs", "median KL", "mean KL", "worst KL", "coverage", "s each"]
    print(columns([header]))
    for case in arguments.cases.split(","):
        for row in study(case, arguments.plans.split(","), arguments.problems):
            print(columns([header, row]).splitlines()[1], flush=True)
