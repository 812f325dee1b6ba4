import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose

import jaxcalib as jc

PRIOR = jc.Prior({"a": (0, 1)})
GRID = np.stack(np.meshgrid(np.linspace(0, 1, 20), np.linspace(0, 1, 20)), axis=-1).reshape(-1, 2)


@pytest.mark.parametrize(
    ("where", "length", "value", "error"),
    [
        (np.linspace(0, 1, 200)[:, None], 0.02, 0.02, 1e-9),
        (np.geomspace(1e-3, 1, 600)[:, None], 0.05, 0.05, 1e-4),
        (np.linspace(0, 1, 600)[:, None], dist.LogUniform(0.01, 1), 0.02, 1e-2),
        (GRID, None, 0.2, 1e-2),
    ],
)
def test_the_covariance_along_many_outputs_is_materns(where, length, value, error):
    bias, q = jc.Discrepancy(sd=1.0, length=length, output_coordinates=where * 70), len(where)
    problem = jc.Problem(
        lambda x, t: t * np.ones(q), PRIOR, 0.1, domain=jc.Box({}), discrepancy=bias
    )
    values = np.full(len(problem.names), value)
    found = jax.jit(lambda own: own.gaussian(np.zeros((1, 0)), values).covariance)(problem)
    r = np.sqrt(5) * np.abs(where[:, None] - where[None]) / np.ptp(where, axis=0).max() / value
    expected = ((1 + r + r**2 / 3) * np.exp(-r)).prod(axis=2) + 0.01 * np.eye(q)
    assert_allclose(np.diag(found), 1.01, rtol=1e-7)
    assert_allclose(found, expected, atol=error)


def test_too_many_knots_are_refused():
    with pytest.raises(ValueError, match="longer length="):
        jc.Discrepancy(length=1e-4, output_coordinates=np.arange(2100))
