import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal
from tinygp.kernels import Matern52

from jaxcalib.gaussian import Dense, Diagonal, Factored, LowRank
from jaxcalib.problem.matern import Quasiseparable


def build(structure, rng):
    mean, diagonal, factor = rng.normal(size=6), rng.uniform(0.1, 2, 6), rng.normal(size=(6, 2))
    if structure is Diagonal:
        return Diagonal(mean, diagonal), np.diag(diagonal)
    if structure is Factored:
        gain, loadings = rng.uniform(size=6), rng.normal(size=(2, 4))
        bases, roots = rng.normal(size=(4, 3, 2)), rng.normal(size=(4, 2, 2))
        parts = zip(bases @ roots, loadings.T, strict=True)
        total = sum(np.kron(root @ root.T, np.outer(loading, loading)) for root, loading in parts)
        covariance = np.diag(diagonal) + np.outer(gain, gain) * total
        return Factored(mean, diagonal, gain, loadings, bases, roots), covariance
    if structure is Quasiseparable:
        scale, places = rng.normal(size=6), rng.choice(rng.normal(size=4), 3)
        across = np.kron(Matern52()(places, places), np.eye(2))
        covariance = np.diag(diagonal) + np.outer(scale, scale) * across
        return Quasiseparable(mean, diagonal, scale, places), covariance
    if structure == "repeated rows":
        gain, rows = rng.uniform(size=6), rng.integers(0, 3, 6)
        written = gain[:, None] * factor[rows]
        return LowRank(mean, diagonal, gain, factor, rows), np.diag(diagonal) + written @ written.T
    covariance = np.diag(diagonal) + factor @ factor.T
    if structure is Dense:
        return Dense(mean, covariance), covariance
    return LowRank.of(mean, diagonal, factor), covariance


@pytest.mark.parametrize(
    "structure", [Diagonal, Dense, LowRank, Factored, "repeated rows", Quasiseparable]
)
@given(seed=st.integers(0, 2**32))
def test_every_structure_agrees_with_dense_algebra(structure, seed):
    rng = np.random.default_rng(seed)
    gaussian, covariance = build(structure, rng)
    mean, y, gain = np.asarray(gaussian.mean), rng.normal(size=6), rng.uniform(size=6)
    assert_allclose(gaussian.variance, np.diag(covariance))
    assert_allclose(gaussian.log_prob(y), multivariate_normal(mean, covariance).logpdf(y))

    root = (np.asarray(jax.vmap(gaussian.sample)(np.eye(6))) - mean).T
    assert_allclose(root @ root.T, covariance, atol=1e-12)
    assert_allclose(gaussian.whiten(root), np.eye(6), atol=1e-12)

    measured = gaussian.measured(gain, y**2)
    assert_allclose(measured.covariance, np.outer(gain, gain) * covariance + np.diag(y**2))

    first, rest = gaussian.split(y[:2])
    assert_allclose(first.log_prob(y[:2]) + rest.log_prob(y[2:]), gaussian.log_prob(y))
    assert_allclose(rest.covariance, np.linalg.inv(np.linalg.inv(covariance)[2:, 2:]), atol=1e-12)


def test_a_repeated_point_repeats_its_components_but_not_its_independent_part():
    gaussian, covariance = build(Factored, np.random.default_rng(0))
    rows, diagonal = np.array([4, 5, 0, 1, 4, 5]), np.asarray(gaussian.diagonal)
    expected = (covariance - np.diag(diagonal))[np.ix_(rows, rows)] + np.diag(diagonal[rows])
    assert_allclose(gaussian.repeated(rows).covariance, expected)
