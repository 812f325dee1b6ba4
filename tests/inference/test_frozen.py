"""The frozen likelihood, and the error of a local process in it, against dense formulas."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

import jaxcalib as jc
from jaxcalib.acquisition.likelihood_error import LikelihoodError
from jaxcalib.inference.frozen import (
    FrozenCovariance,
    FrozenLikelihood,
    distinct_rows,
    has_constant_covariance,
    placeholder_model,
    with_model,
)
from jaxcalib.inference.local.fitting import from_scratch
from jaxcalib.inference.local.setting import Setting
from jaxcalib.surrogate.local.transform import TRANSFORMS, OutputTransform
from tests.cases import KEY, at, kriging

SEEDS = st.integers(0, 10**6)


@given(SEEDS, st.floats(1e-3, 1e3), st.floats(0.05, 5))
def test_it_is_the_normal_density_with_gaps_and_an_unknown_noise(seed, size, sd):
    rng = np.random.default_rng(seed)
    y, outputs, factor = rng.normal(size=7), rng.normal(size=7), size * rng.normal(size=(3, 7))
    data, seen = jc.Observations(None, np.where(np.arange(7) == 2, np.nan, y)), np.arange(7) != 2
    problem = jc.Problem(placeholder_model(data), jc.Prior({"a": (0, 1)}), dist.HalfNormal(1))
    frozen = FrozenLikelihood.exact(problem, data).with_error(factor, y, np.array([0.5, 1.0]))
    covariance = (factor.T @ factor + sd**2 * np.eye(7))[np.ix_(seen, seen)]
    found = frozen.evaluate(outputs[None], np.array([0.5, sd]))
    normal = stats.multivariate_normal(outputs[seen], covariance, allow_singular=False)
    assert_allclose(found.log_likelihood, normal.logpdf(y[seen]), rtol=1e-5)
    slope = np.linalg.solve(covariance, (y - outputs)[seen])
    assert_allclose(found.gradient[0, seen], slope, rtol=1e-4, atol=1e-6)


@given(SEEDS, st.sampled_from(TRANSFORMS), st.floats(1e-6, 1e6))
def test_a_transform_inverts_and_knows_its_slope(seed, name, scale):
    y = scale * np.random.default_rng(seed).lognormal(0, 3, (9, 3)) * [1, -1, 1]
    y[0, 2] *= -1
    transform = OutputTransform.named(name, y, np.full(3, scale / 10))
    t = transform.forward(y)
    assert_allclose(transform.inverse(t), y, rtol=1e-8)
    step = 1e-6 * (1 if transform.curved else np.abs(y))
    quotient = (transform.inverse(t + step) - transform.inverse(t - step)) / (2 * step)
    assert_allclose(transform.slope(y), quotient, rtol=1e-5)


@pytest.fixture(scope="module")
def fitted():
    """A local process of 14 runs with a control and two outputs, whose error still matters."""

    def code(x, theta):
        return np.array([np.sin(theta[0] * x[0]) + theta[1], np.cos(theta[1]) - x[0]])

    domain, prior = jc.Box({"x": (0, 2)}), jc.Prior({"a": (1, 3), "b": (-1, 1)})
    points = np.array([[0.4], [1.1], [1.1], [1.9]])
    data = jc.Observations(points, [code(x, [2, 0.2]) for x in points])
    setting = Setting(jc.Problem(placeholder_model(data), prior, 0.2), data, domain, prior.box())
    x, theta = map(np.asarray, jc.plan_runs(KEY, domain, prior, 14))
    y = np.array([code(*row) for row in zip(x, theta, strict=True)])
    return from_scratch(setting, setting.sample(jc.Runs(x, theta, y)), 32).local


def covariance(process, unit):
    """The process's own covariance between rows, by solving the joint Gram matrix."""
    count, kernel = len(process.unit), process.kernel
    joint = kernel.gram(
        np.vstack([process.unit, unit]), np.append(process.remoteness, 0 * unit[:, 0])
    )
    link = joint[:count, count:]
    return joint[count:, count:] - link.T @ np.linalg.solve(joint[:count, :count], link)


def test_leave_one_out_equals_refitting_without_the_run(fitted):
    process = fitted.process
    errors, variance = process.leave_one_out()
    rest = process.unit[1:], process.remoteness[1:], process.y[1:]
    held = process.offset, process.errors, process.rest
    others = process.condition(process.kernel, process.transform, *rest, *held)
    predicted = others.mean(process.x[:1], process.z[:1])
    assert_allclose(
        errors[:1], np.subtract(*map(process.transform.forward, (process.y[:1], predicted))), 1e-5
    )
    assert_allclose(variance[0], others.variance(process.x[:1], process.z[:1]), rtol=1e-5)


def test_the_divergence_and_a_runs_gain_match_draws_of_the_error(fitted):
    rng, process, setting = np.random.default_rng(0), fitted.process, fitted.setting
    draws = rng.normal([2, 0.2], 0.1, (6, 2))
    unit = setting.scaled(np.tile(setting.field.x, (6, 1)), np.repeat(draws, 3, axis=0))
    unit = np.vstack([unit, candidate := [[0.5, 0.5, 0.6]]])
    own = covariance(process, unit) - process.kernel.nugget * np.diag([1.0] * 18 + [0.0])
    fields = rng.multivariate_normal(
        np.zeros(19), own, (20_000, len(process.errors)), method="eigh"
    )
    errors = np.einsum("skr,kq->srq", fields[..., :18], process.errors).reshape(-1, 6, 3, 2)
    slope = process.transform.slope(fitted.outputs(draws).reshape(6, 4, 2))
    gradient = fitted.evaluate(draws).gradient.reshape(6, 4, 2) * slope
    shifts = (errors[:, :, setting.field.rows] * gradient).sum(axis=(2, 3))
    shifts -= shifts.mean(axis=1, keepdims=True)

    error = LikelihoodError.at(fitted, draws)
    assert_allclose(error.divergence(), (shifts**2).mean() / 2, rtol=0.04)
    explained = fields[..., 18] @ np.linalg.lstsq(fields[..., 18], shifts)[0]
    gain = error.choose(np.array(candidate), unit[:0], 1)[1]
    assert_allclose(gain, (explained**2).mean() / 2, rtol=0.1)


def test_a_frozen_covariance_is_the_surrogates_at_one_theta_whatever_the_mean(wave):
    data = jc.Observations([0.2, 0.5, 0.2, 0.9], np.zeros(4))
    reference = jax.jit(type(wave.surrogate).gaussian)(
        wave.surrogate, distinct_rows(data.x, data), np.array([11.0])
    )
    problem = with_model(wave.problem, FrozenCovariance(wave.surrogate, reference))
    gaussian = jax.jit(jc.Problem.observed)(problem, data, np.array([13.0]))
    replicates = np.ix_([0, 1, 0, 2], [0, 1, 0, 2])
    covariance = kriging(wave.surrogate, at([0.2, 0.5, 0.9], [11.0]))[1][replicates]
    assert has_constant_covariance(problem) and not has_constant_covariance(wave.problem)
    assert_allclose(gaussian.mean, kriging(wave.surrogate, at(data.x, [13.0]))[0], rtol=1e-6)
    assert_allclose(gaussian.covariance, covariance + 0.09 * np.eye(4), atol=1e-6)
