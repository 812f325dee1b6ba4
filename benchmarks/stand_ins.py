"""Each hand-written stand-in for a library routine, against that routine, in a user's call.

python -m benchmarks.stand_ins

A stand-in stays only while users would wait 1.5 times longer without it.
"""

import operator
from contextlib import ExitStack
from functools import reduce
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from tinygp import kernels, transforms

import jaxcalib as jc
from benchmarks.timing import clock, seconds
from jaxcalib._util.text import columns
from jaxcalib.problem.matern import ProductMatern52
from jaxcalib.surrogate import hyperparameters

KEY = jax.random.key(0)


def tinygp_product(self, a, b):
    factors = [transforms.Subspace(axis, kernels.Matern52(1.0)) for axis in range(len(a))]
    return reduce(operator.mul, factors, kernels.Constant(1.0)).evaluate(a, b)


def slopes_by_jax(scaled, weighted):
    def total(log_scales):
        rows = scaled * jnp.exp(log_scales)[None]
        return jnp.vdot(weighted, jnp.log(ProductMatern52()(rows, rows) + 1e-300))

    return jax.grad(total)(jnp.zeros(scaled.shape[1]))


def runs(count, inputs=8):
    prior = jc.Prior({f"t{i}": (0, 1) for i in range(inputs - 1)})
    x, theta = jc.plan_runs(KEY, domain := jc.Box({"x": (0, 1)}), prior, count)
    y = np.sin(3 * x[:, 0] * theta[:, 0]) + np.exp(-(theta**2).sum(axis=1))
    return jc.Runs(x, theta, y), domain, prior


def fit():
    table = runs(500)
    return lambda: jc.fit_surrogate(KEY, *table).process


def fit_40_inputs():
    table = runs(300, 40)
    return lambda: jc.fit_surrogate(KEY, *table).process


def history_match():
    table, domain, prior = runs(500)
    problem = jc.Problem(jc.fit_surrogate(KEY, table, domain, prior).mean_only(), prior, 0.1)
    data = jc.Observations([0.2, 0.5, 0.8], [0.5, 0.8, 1.0])
    return lambda: jc.history_match(KEY, problem, data).implausibility


# The stand-in, the call that it serves, and the patch that puts the library's routine in its place.
CASES = [
    ("matern_slopes", fit_40_inputs, (hyperparameters, "matern_slopes", slopes_by_jax)),
    ("ProductMatern52", fit, (ProductMatern52, "evaluate", tinygp_product)),
    ("ProductMatern52", history_match, (ProductMatern52, "evaluate", tinygp_product)),
]


def warm_time(make_call, patch=None):
    jax.clear_caches()
    with ExitStack() as stack:
        if patch:
            stack.enter_context(mock.patch.object(*patch))
        call = make_call()
        return min(clock(call)[1] for _ in range(4))


if __name__ == "__main__":
    rows = [["stand-in", "call", "with it", "with the library's", "ratio"]]
    for name, make_call, patch in CASES:
        ours, theirs = warm_time(make_call), warm_time(make_call, patch)
        rows.append(
            [name, make_call.__name__, seconds(ours), seconds(theirs), f"{theirs / ours:.1f}"]
        )
    print(columns(rows))
