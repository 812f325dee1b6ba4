"""A process with Jacobians, against derivatives of its kernel and of known functions."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxcalib as jc
from jaxcalib.surrogate.local.disagreement import agreement
from jaxcalib.surrogate.local.frame import Frame
from jaxcalib.surrogate.local.kernel import Kernel, search_space
from jaxcalib.surrogate.local.process import SeparableProcess
from jaxcalib.surrogate.local.transform import OutputTransform
from tests.cases import KEY


def code(unit):
    """Two outputs of one control and three parameters, and their slopes `[M, p, q]`."""
    weights = np.array([[1.0, 0.5], [2, -1], [-0.7, 0.3]])
    y = np.exp(unit[:, 1:] @ weights + unit[:, :1])
    return y, weights[None] * y[:, None]


def fitted(seed, without=()):
    rng = np.random.default_rng(seed)
    unit = rng.random((7, 4))
    frame = Frame.of(unit, 1, False, None)
    start = search_space(frame)[1]
    kernel = Kernel.at(start + 0.3 * rng.normal(size=len(start)), frame)
    (y, slopes), zero = code(unit), np.zeros(2)
    slopes[list(without)] = np.nan
    transform = OutputTransform.named("asinh", y, np.ones(2))
    runs = unit, np.zeros(7), y, zero, zero[None], zero, slopes
    return SeparableProcess.condition(kernel, transform, *runs)


def test_the_gram_matrix_holds_the_kernels_derivatives():
    process = fitted(0)
    kernel = process.kernel._replace(nugget=np.zeros(()), slope_nugget=np.zeros(()))
    tangents = np.random.default_rng(1).normal(size=(7, 2, 3))

    def rows(fn, z, tangents):
        return jnp.concatenate(
            [fn(z)[None], jax.vmap(lambda t: jax.jvp(fn, [z], [t])[1])(tangents)]
        )

    def block(a, s, b, t):
        return rows(lambda a: rows(lambda b: kernel.in_theta(a[None], b[None])[0, 0], b, t), a, s)

    runs = process.z, tangents
    blocks = jax.jit(jax.vmap(jax.vmap(block, (None, None, 0, 0)), (0, 0, None, None)))(
        *runs, *runs
    )
    expected = np.einsum("ijab,ij->iajb", blocks, kernel.in_x(process.x, process.x)).reshape(21, 21)
    found = kernel.gram_with_slopes(process.unit, process.remoteness, tangents)
    apart = ~np.kron(np.eye(7), np.ones((3, 3))).astype(bool)
    assert_allclose(found[apart], expected[apart], atol=1e-10)
    assert np.linalg.eigvalsh(found)[0] > 0


@given(st.integers(0, 1000))
def test_the_mean_has_the_slopes_that_are_known(seed):
    process = fitted(seed, without=[2])
    here, ahead = (
        process.mean(process.x, process.kernel.whitened(process.unit[:, 1:] + [[0, step, 0]]))
        for step in (0, 1e-6)
    )
    assert_allclose(here, process.y, rtol=1e-3)
    assert_allclose(
        *(np.delete(a, 2, 0) for a in [(ahead - here) / 1e-6, process.slopes[:, 1]]), 0.02
    )


@pytest.mark.parametrize("without", [(), (0, 3)])
def test_leaving_a_run_out_leaves_out_its_slopes_too(without):
    process = fitted(0, without)
    rest = (getattr(process, name)[1:] for name in ("unit", "remoteness", "y"))
    held = process.offset, process.errors, process.rest, process.slopes[1:]
    others = process.condition(process.kernel, process.transform, *rest, *held)
    errors, variance = process.leave_one_out()
    values = map(process.transform.forward, (process.y, others.mean(process.x, process.z)))
    assert_allclose(errors[0], np.subtract(*values)[0], rtol=1e-6)
    assert_allclose(variance[0], others.variance(process.x, process.z)[0], rtol=1e-6)


@given(st.integers(0, 1000), st.sampled_from([0.01, 0.1, 1.0]))
def test_right_jacobians_never_disagree(seed, width):
    unit = width * np.random.default_rng(seed).random((12, 4)) * [0, 1, 1, 1]
    assert not agreement(unit, *code(unit), np.full(2, 1e-3), tuple("abc")).disagreement


@pytest.mark.parametrize("factor", [-1, 2, 0.1])
def test_a_wrong_column_is_named_with_its_factor(factor):
    unit = 0.05 * np.random.default_rng(0).random((12, 4)) * [0, 1, 1, 1]
    y, slopes = code(unit)
    slopes[:, 1] *= factor
    found = agreement(unit, y, slopes, np.full(2, 1e-3), tuple("abc")).disagreement
    assert found.endswith(f"for b would fit if multiplied by {1 / factor:.2g}")


def test_a_jacobian_follows_its_columns_and_survives_joining():
    theta, y = pd.DataFrame({"b": [1.0, 2], "a": [3.0, 4]}), {"v": [5.0, 6], "u": [7.0, 8]}
    jacobian = np.arange(8.0).reshape(2, 2, 2)
    runs = jc.Runs(None, theta, y, jacobian) + jc.Runs(None, theta, y)
    found = runs.arranged((), ("a", "b"), ("u", "v"))[1:3].jacobian
    assert_array_equal(found, [jacobian[1, ::-1, ::-1], np.full((2, 2), np.nan)])
    with pytest.raises(ValueError, match=r"shape \(2, 4\), where \(2, 2, 2\) is expected"):
        jc.Runs(None, theta, y, jacobian.reshape(2, 4))


@pytest.mark.slow
def test_fit_surrogate_learns_far_more_from_jacobians(tmp_path):
    def model(x, theta):
        return jnp.sin(theta[0] + x[0]) * theta[1] + jnp.log(theta[2]) * theta[3] + theta[4] ** 2

    ranges = {"a": (0, 2), "b": (1, 2), "c": dist.LogUniform(0.1, 10), "d": (0, 1), "e": (-1, 1)}
    domain, prior = jc.Box({"x": (0, 1)}), jc.Prior(ranges)
    train, test = jc.plan_runs(KEY, domain, prior, 20), jc.plan_runs(KEY, domain, prior, 200)
    y, jacobian = jax.vmap(jax.value_and_grad(model, 1))(*train)
    surrogates = [
        jc.fit_surrogate(KEY, jc.Runs(*train, y, j), domain, prior) for j in (None, jacobian)
    ]
    jc.save(tmp_path / "surrogate.npz", surrogates[1].update(jc.Runs(*train, y, jacobian)[:0]))
    surrogates[1] = jc.load(tmp_path / "surrogate.npz")
    plain, sloped = (each.predict(*test).mean - jax.vmap(model)(*test) for each in surrogates)
    assert sloped.std() < plain.std() / 4
    assert (np.abs(sloped) < 2 * surrogates[1].predict(*test).sd).mean() > 0.85
    assert_array_equal(surrogates[1].runs.jacobian, jacobian)
