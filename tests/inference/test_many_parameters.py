"""Vector parameters, the sampler for many of them, and models that share them."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro.infer.util import log_density
from scipy.stats import multivariate_normal, norm

import jaxcalib as jc
from jaxcalib.inference.density import Target
from jaxcalib.inference.from_mode import laplace_particles
from jaxcalib.simulators.jobs import attend
from jaxcalib.study.study import Study
from tests.cases import KEY
from tests.study import kit


def test_forty_parameters_match_the_closed_form(tmp_path):
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(60, 40)) * np.geomspace(1, 0.01, 40)
    y = matrix @ rng.normal(size=40) + 0.1 * rng.normal(size=60)
    prior = jc.Prior({"k": dist.Normal(0, 1).expand([40])})
    problem = jc.Problem(lambda x, theta: jnp.dot(x, theta), prior, 0.1)
    posterior = jc.sample_posterior(KEY, problem, jc.Observations(matrix, y))
    covariance = np.linalg.inv(matrix.T @ matrix / 0.01 + np.eye(40))
    draws, sd = np.asarray(posterior.samples["k"]), np.sqrt(np.diag(covariance))
    assert draws.shape == (4, 1000, 40) and posterior.converged
    assert (np.abs(draws.mean(axis=(0, 1)) - covariance @ matrix.T @ y / 0.01) < 0.1 * sd).all()
    assert_allclose(draws.std(axis=(0, 1)), sd, rtol=0.08)
    evidence = multivariate_normal(cov=matrix @ matrix.T + 0.01 * np.eye(60)).logpdf(y)
    assert posterior.log_evidence == pytest.approx(evidence, abs=0.1)
    jc.save(tmp_path / "posterior.npz", posterior)
    again = jc.load(tmp_path / "posterior.npz").samples
    assert list(again) == ["k"] and (again["k[3]"] == draws[..., 3]).all()


def test_two_modes_among_many_parameters_are_left_to_smc():
    prior = jc.Prior({"k": dist.Normal(0, 1).expand([16])})
    problem = jc.Problem(lambda x, theta: theta.at[0].power(2), prior, 0.05)
    assert laplace_particles(KEY, Target(problem, jc.Observations(None, np.ones(16)))) is None


def test_two_numpyro_models_share_a_vector_and_count_its_prior_once():
    vector = {"k": dist.Normal(0, 1).expand([2])}
    first = jc.Problem(lambda x, theta: theta.sum(), jc.Prior(vector), 0.5)
    second = jc.Problem(lambda x, theta: theta.prod(), jc.Prior({"c": (0, 4)} | vector), 2.0)
    a, b = (
        jc.numpyro_model(p, jc.Observations(None, [1.0]), n)
        for p, n in [(first, "a"), (second, "b")]
    )
    values = {"a.prior[k[0], k[1]]": jnp.array([0.5, 2.0]), "b.prior[c]": jnp.array([3.0])}
    with jax.numpy_rank_promotion("allow"):
        found, trace = log_density(lambda: b(a()), (), {}, values)
    expected = norm.logpdf([0.5, 2]).sum() - np.log(4) + norm.logpdf(1, [2.5, 3], [0.5, 2]).sum()
    assert float(found) == pytest.approx(expected) and {"a.k", "b.c"} <= trace.keys() - {"b.k"}


@pytest.mark.parametrize(
    "source",
    [
        "def f(time, rate, k): return k @ [1, 10, 100]",
        "def f(x, theta): return theta[1:] @ [1, 10, 100]",
        None,
    ],
)
def test_a_study_hands_a_vector_over_whole(tmp_path, source):
    program = 'BEGIN { split("{k:.1f}", k); print k[1] + 10 * {k[1]} + 100 * k[3] }'
    path = (
        kit.with_function(tmp_path, source)
        if source
        else kit.with_command(tmp_path, "awk", program)
    )
    kit.edit(path, "[simulator]", "k = { low = 0, high = 9, size = 3 }\n[simulator]")
    with (study := Study(path)).locked():
        study.program.check()
        inputs = dict(zip(study.spec.inputs, [1.0, 1.0, 2.0, 3.0, 4.0], strict=True))
        assert attend(study.job(kit.store_run(study, inputs))).outputs == {"amount": 432}
