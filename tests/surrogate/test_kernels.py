import numpy as np
import pytest
from numpy.testing import assert_allclose
from tinygp import kernels, transforms

import jaxcalib as jc
from jaxcalib.surrogate.kernels import UnitKernel
from tests.cases import KEY


@pytest.mark.parametrize(
    "kernel",
    [
        kernels.Matern52(0.2),
        1e6 * kernels.Matern52(300.0),
        transforms.Linear(np.array([5.0, 0.1]), kernels.Matern52(2.0)),
        transforms.Cholesky(np.array([5.0, 0.1]), kernels.Matern52()),
    ],
)
def test_a_kernels_own_numbers_are_divided_out(kernel):
    r = np.sqrt(5) * np.array([1, 1, 0.5])
    found = UnitKernel(kernel, 2)(np.zeros((1, 2)), np.array([[1, 0], [0, 1], [0.3, 0.4]]))
    assert_allclose(found[0], (1 + r + r**2 / 3) * np.exp(-r))


def test_the_length_scales_reported_are_those_in_use(wave):
    def lengths(scale):
        runs, kernel = wave.surrogate.runs, kernels.Matern52(scale)
        return jc.fit_surrogate(KEY, runs, wave.domain, wave.prior, kernel=kernel).length_scales

    assert_allclose(list(lengths(0.2).values()), list(lengths(1.0).values()), rtol=1e-3)
