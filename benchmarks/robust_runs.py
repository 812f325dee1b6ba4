"""How good a robust estimate each way of spending a budget on a black-box cost gives.

python -m benchmarks.robust_runs [--seeds 20] [--cases branin,...] [--plans LHS,PEI,default]
"""

import argparse
import time
import warnings

import jax
import numpy as np

import jaxcalib as jc
from jaxcalib._util.text import columns

R = jc.robust
RULES = {name: getattr(R.rules, name) for name in R.rules.__all__}
SAMPLES = 16384
# The budget, the true α at a probability of 0.9, and the highest Γ at α = 1.5.
CASES = {
    "branin": (45, 1.6462, 0.8190),
    "oscillator": (100, None, 0.473),
    "shallow_water": (45, 1.1710, None),
}


def surrogate_by(plan, key, example, objective, budget):
    options = {"initial": budget} if plan == "LHS" else {"rule": RULES.get(plan, lambda: None)()}
    try:
        return R.calibrate(key, *example, objective, budget=budget, progress=False, **options)
    except ValueError:  # The surrogate's least cost is not positive.
        return None


def gamma_errors(example, result, truth, theta):
    curve = R.survey(jax.random.key(0), result.surrogate, *example[1:], samples=SAMPLES).gamma(
        theta, 1.5
    )
    return np.sqrt(np.mean((curve - truth) ** 2))


def study(name, plans, seeds):
    example, (budget, alpha, top) = getattr(jc.examples, name)(), CASES[name]
    goals = {"α at 0.9": (R.RelativeRegret(probability=0.9), alpha)} if alpha else {}
    if top:
        goals["Γ at 1.5"] = R.RelativeRegret(alpha=1.5), top
        theta = jc.sobol(jax.random.key(0), example.box, 128)
        truth = R.survey(jax.random.key(0), *example, samples=SAMPLES).gamma(theta, 1.5)
    for label, (objective, value) in goals.items():
        for plan in plans:
            start, errors, covered = time.perf_counter(), [], []
            for seed in range(seeds):
                result = surrogate_by(plan, jax.random.key(seed), example, objective, budget)
                if result is None:
                    errors.append(np.inf)
                    continue
                low, high = result.estimate.interval
                covered.append(low <= value <= high)
                errors.append(
                    abs(result.estimate.value - value)
                    if objective.level is None
                    else gamma_errors(example, result, truth, theta)
                )
            yield [
                f"{name}, {label}: {plan}",
                *(f"{f(errors):.2g}" for f in (np.median, np.max)),
                f"{sum(covered)} of {len(covered)}",
                f"{(time.perf_counter() - start) / seeds:.1f}",
            ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--cases", default=",".join(CASES))
    parser.add_argument("--plans", default="default,LHS,PEI", help=str(list(RULES)))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", jc.CalibrationWarning)
    header = [" " * 42, "median error", "worst error", "intervals cover", "s each"]
    print(columns([header]))
    for case in arguments.cases.split(","):
        for row in study(case, arguments.plans.split(","), arguments.seeds):
            print(columns([header, row]).splitlines()[1], flush=True)
