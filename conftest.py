"""Settings for the tests, and the names that the docstrings' examples use."""

import os
from functools import cache

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Compiling is most of the tests' time, and this takes a quarter off it.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=1")
os.environ["MPLBACKEND"] = "agg"

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import settings

import jaxcalib as jc

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_rank_promotion", "raise")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@cache
def _shared_names():
    key, domain, prior = jax.random.key(0), jc.Box({"x": (0, 1)}), jc.Prior({"a": (1, 3)})
    problem = jc.Problem(lambda x, theta: theta[0] * x[0], prior, noise_sd=0.1)
    data = jc.Observations([0.5, 1.0], [0.75, 1.5])
    x, theta = jc.plan_runs(key, domain, prior, 20)
    surrogate = jc.fit_surrogate(key, jc.Runs(x, theta, (x * theta)[:, 0]), domain, prior)
    posterior = jc.sample_posterior(key, problem, data)
    return locals() | {"jax": jax, "jnp": jnp, "np": np, "dist": dist, "jc": jc}


@pytest.fixture(autouse=True)
def _example_names(request):
    if isinstance(request.node, pytest.DoctestItem):
        folder = request.getfixturevalue("tmp_path")
        request.getfixturevalue("doctest_namespace").update(_shared_names(), folder=folder)
