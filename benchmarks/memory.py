"""Peak memory of the KL's value and gradient at N = K = 20,000, in a process of its own.

python -m benchmarks.memory exact|surrogate auto|shared|nested
"""

import sys
from pathlib import Path

import jax

import jaxcalib as jc

if __name__ == "__main__":
    model, estimator = sys.argv[1:]
    key, example = jax.random.key(0), jc.examples.ripple()
    problem = example.problem
    if model == "surrogate":
        surrogate = jc.fit_surrogate(key, example.runs(key, 80), example.domain, example.prior)
        problem = jc.Problem(surrogate, example.prior, example.noise_sd)
    sizes = {"draws": 20_000, "nodes": 20_000, "estimator": estimator}
    objective = jc.design_objective(key, problem, jc.criteria.KL(), 10, **sizes)
    value, slope = jax.jit(jax.value_and_grad(objective))(jc.sobol(key, example.domain, 10))
    print(f"value {value:.4f}, largest slope {abs(slope).max():.4f}, peak MB", end=" ")
    # Unlike getrusage's figure, this one does not start from the parent's.
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    print(int(status["VmHWM"].split()[0]) // 1000)
