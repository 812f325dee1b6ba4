"""What Jacobians save in `calibrate`: on the suite, and on an aquifer of 100 parameters.

python -m benchmarks.jacobians [spill ...] [--seeds 0 1 2] [--without]
python -m benchmarks.jacobians aquifer-100 [--without]

The Jacobians are central differences, and count as part of one run, as an adjoint's would.
"""

import argparse
import dataclasses
import resource
import warnings

import jax
import numpy as np

import jaxcalib as jc
from benchmarks import exact_models, suite
from benchmarks.timing import clock

# The fewest runs, of 5, 7, 10, 15 and 25 a parameter, at which seeds 0 to 2 are all close without
# Jacobians. With them a case gets a third, and at most 30.
RUNS = {"spill": 20, "kinetics": 28, "tracer": 100, "ringing": 60, "epidemic": 75, "runoff": 35}
RUNS |= {"predators": 42, "dosing": 49, "aquifer": 120}


def with_jacobian(case):
    def simulator(x, theta):
        steps = 1e-6 * np.abs(theta) + 1e-9
        y = case.batch(np.vstack([theta, theta + np.diag(steps), theta - np.diag(steps)]))
        return y[0], np.subtract(*np.split(y[1:], 2)).T / (2 * steps)

    return simulator


def row(name, seed, jacobian):
    if name in RUNS:
        case, budget = suite.CASES[name], min(RUNS[name] // 3, 30) if jacobian else RUNS[name]
    else:
        p, budget = int(name.removeprefix("aquifer-")), 60 if jacobian else 800
        ranges = {f"c{j}": (-1.5, 1.5) for j in range(p)}
        case = dataclasses.replace(suite.CASES["aquifer"], ranges=ranges)
    y = case.data(seed)[1]
    simulator, *rest = suite.arguments(case, y)
    arguments = jax.random.key(seed), with_jacobian(case) if jacobian else simulator, *rest, case.sd
    result, time = clock(lambda: jc.calibrate(*arguments, budget=budget, jacobian=jacobian))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    if name in RUNS:
        exact = suite.exact(name, case, seed)
    else:
        nuts = exact_models.by_numpyro(exact_models.aquifer(case.p)._replace(y=y))
        exact = case.unit(np.asarray(nuts(0)).reshape(-1, case.p))
    draws, check = case.unit(result.posterior.pooled), result.posterior.check
    return (
        f"{name:12}seed {seed:<4}{len(result.runs):4} runs  gsKL {suite.gskl(draws, exact):<8.2g}"
        f"MMTV {suite.mmtv(draws, exact):.3f}  reliable {result.posterior.reliable!s:6}"
        f"{time:4.0f} s  {peak:.1f} GB  {check.disagreement}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", default=list(RUNS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2, 100])
    parser.add_argument("--without", action="store_true", help="give no Jacobians")
    options = parser.parse_args()
    warnings.simplefilter("ignore", jc.CalibrationWarning)
    for name in options.names:
        for seed in options.seeds:
            print(row(name, seed, not options.without), flush=True)
