import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxcalib as jc
from tests.cases import KEY

AFFINE = dist.transforms.AffineTransform(2.0, 3.0)
SCALARS = {
    "pair": ((1e-13, 3e-13), stats.uniform(1e-13, 2e-13)),
    "log-normal": (dist.LogNormal(1, 0.5), stats.lognorm(0.5, scale=np.e)),
    "log-uniform": (dist.LogUniform(0.1, 48), stats.loguniform(0.1, 48)),
    "scaled beta": (
        dist.TransformedDistribution(dist.Beta(2, 0.7), AFFINE),
        stats.beta(2, 0.7, 2, 3),
    ),
    "inverse gamma": (dist.InverseGamma(3, 2), stats.invgamma(3, scale=2)),
    "student": (dist.StudentT(2, 2e11, 1e9), stats.t(2, 2e11, 1e9)),
    "weibull": (dist.Weibull(2, 1.5), stats.weibull_min(1.5, scale=2)),
    "truncated": (dist.TruncatedNormal(1, 0.5, low=0), stats.truncnorm(-2, np.inf, 1, 0.5)),
}


@jax.jit
def check_posterior(prior):
    z = prior.latent_sample(KEY, 256)
    values = jax.vmap(prior.from_latent)(z)
    slopes = jax.vmap(jax.jacfwd(prior.from_latent))(z)[:, 0, 0]
    latent_density = jax.vmap(prior.latent_log_prob)(z) - jnp.log(jnp.abs(slopes))
    return (
        values[:, 0],
        jax.vmap(prior.log_prob)(values),
        latent_density,
        jax.vmap(prior.to_latent)(values) - z,
    )


@pytest.mark.parametrize("name", SCALARS)
def test_draws_and_densities_match_scipy(name):
    entry, reference = SCALARS[name]
    values, density, latent_density, round_trip = check_posterior(jc.Prior({"a": entry}))
    assert stats.kstest(np.asarray(values), reference.cdf).statistic < 1.1 / 256
    assert_allclose(density, reference.logpdf(values), atol=1e-6)
    assert_allclose(latent_density, reference.logpdf(values), atol=1e-6)
    assert_allclose(round_trip, 0, atol=1e-6)


def truncated(loc, scale, low, high):
    ends = (low - loc) / scale, (high - loc) / scale
    return dist.TruncatedNormal(loc, scale, low=low, high=high), stats.truncnorm(*ends, loc, scale)


def transformed(base, *transforms):
    return dist.TransformedDistribution(base, list(transforms), validate_args=False)


def slow(*cases):
    return [pytest.param(*case, marks=pytest.mark.slow) for case in cases]


@pytest.mark.parametrize(
    ("entry", "reference"),
    [
        truncated(0, 1, 0, np.inf),
        truncated(1, 0.1, -1e20, 2),
        truncated(0, 1, 50, np.inf),
        truncated(1e-20, 1e-21, 0, 1),
        (dist.InverseGamma(0.001, 0.001), stats.invgamma(0.001, scale=0.001)),
        (dist.InverseGamma(1e8, 1), stats.invgamma(1e8)),
        *slow(
            truncated(1, 0.1, -np.inf, np.inf),
            truncated(0, 1, 10, 11),
            (dist.TruncatedCauchy(low=0, high=np.inf), stats.halfcauchy()),
            (dist.Beta(0.01, 0.02), stats.beta(0.01, 0.02)),
            (dist.Beta(1, 1e9), stats.beta(1, 1e9)),
            (dist.StudentT(0.3), stats.t(0.3)),
            (dist.Pareto(2, 0.02), stats.pareto(0.02, scale=2)),
            (dist.Levy(1.0, 2.0), stats.levy(1, 2)),
            (transformed(dist.Gamma(2), dist.transforms.ExpTransform().inv), stats.loggamma(2)),
        ),
    ],
)
def test_extreme_priors_match_scipy_also_once_saved(entry, reference, tmp_path):
    jc.save(tmp_path / "prior", jc.Prior({"a": entry}))
    prior = jc.load(tmp_path / "prior")
    values = np.sort(prior.sample(KEY, 512)[:, 0])
    assert np.isfinite(values).all()
    # Values that double precision cannot tell from an end are held just inside it.
    free = (values > values[0]) & (values < values[-1])
    assert free.mean() > 0.4
    assert_allclose(reference.cdf(values[free]), (np.arange(512)[free] + 0.5) / 512, atol=3e-3)
    some = values[free][::100]
    assert_allclose(
        jax.jit(jax.vmap(prior.log_prob))(some[:, None]), reference.logpdf(some), 1e-5, 1e-5
    )


@pytest.mark.slow
def test_a_vague_prior_of_the_noise_gives_students_posterior():
    y = np.random.default_rng(0).normal(2, 0.1, 12)
    problem = jc.Problem(lambda x, t: t[0], jc.Prior({"a": (0, 4)}), dist.InverseGamma(1e-3, 1e-3))
    draws = jc.sample_posterior(KEY, problem, jc.Observations(np.zeros(12), y)).samples["a"]
    assert stats.kstest(np.ravel(draws), stats.t(11, y.mean(), stats.sem(y)).cdf).statistic < 0.04


def test_joint_entries_keep_the_declared_order():
    covariance = np.array([[1.0, 0.9], [0.9, 2.0]])
    entries = {
        "u": (0, 1),
        ("a", "b"): dist.MultivariateNormal(jnp.array([5.0, -5.0]), covariance),
        "g": 9.81,
        ("c", "d"): dist.Exponential(2).expand([2]).to_event(1),
        "v": (10, 12),
        ("p", "q", "r"): dist.Dirichlet(jnp.array([1.0, 2.0, 5.0])),
    }
    prior = jc.Prior(entries)
    theta = np.asarray(prior.sample(KEY, 4096))
    assert_allclose(theta.mean(0), [0.5, 5, -5, 9.81, 0.5, 0.5, 11, 1 / 8, 2 / 8, 5 / 8], atol=0.01)
    assert_allclose(np.cov(theta[:, 1:3].T), covariance, atol=0.01)
    u, a, b, _, c, d, v, *shares = theta[0]
    expected = stats.multivariate_normal([5, -5], covariance).logpdf([a, b]) - np.log(2)
    expected += stats.expon(scale=0.5).logpdf([c, d]).sum() + stats.dirichlet([1, 2, 5]).logpdf(
        shares
    )
    assert_allclose(
        jax.jit(jc.Prior.log_prob)(prior, np.array([u, a, b, c, d, v, *shares])), expected
    )


def test_the_box_holds_declared_ranges_and_log_scales():
    box = jc.Prior({"a": (2, 4), "k": dist.LogUniform(0.1, 48), "n": dist.Normal(0, 1)}).box()
    assert_allclose([box.low[:2], box.high[:2]], [[2, 0.1], [4, 48]])
    assert box.log == (False, True, False) and 2.7 < box.high[2] < 4.5


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"a": (3, 1)}, "low < high"),
        ({"a": dist.Uniform(0, np.inf)}, "finite ends"),
        ({"a": dist.Normal(0, np.inf)}, "not finite"),
        ({"a": dist.TruncatedNormal(low=2, high=1)}, "does not integrate to 1"),
        ({"a": transformed(dist.Normal(), dist.transforms.PowerTransform(2))}, "one to one"),
        ({"a": "wide"}, "pair"),
        ({"a": dist.Poisson(3)}, "discrete"),
        ({("a", "b", "c"): dist.Normal(jnp.zeros(2), 1)}, "one name for each"),
        ({"a": (0, 1), ("a", "b"): dist.Normal(jnp.zeros(2), 1)}, "twice"),
    ],
)
def test_bad_entries_are_named(entries, message):
    with pytest.raises(ValueError, match=message):
        jc.Prior(entries)
