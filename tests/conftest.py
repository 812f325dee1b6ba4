from types import SimpleNamespace

import numpy as np
import pytest

import jaxcalib as jc
from tests.cases import KEY


@pytest.fixture(scope="session")
def wave():
    """The oscillating example with a surrogate of 24 runs, whose error matters, and some data."""
    example = jc.examples.oscillating()
    surrogate = jc.fit_surrogate(KEY, example.runs(KEY, 24), example.domain, example.prior)
    return SimpleNamespace(
        **example._asdict(),
        example=example,
        surrogate=surrogate,
        problem=jc.Problem(surrogate, example.prior, example.noise_sd),
        data=example.measure(KEY, np.arange(1, 10) / 10),
    )
