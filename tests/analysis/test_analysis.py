import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxcalib as jc
from tests.cases import KEY, line

CUBE = jc.Box(dict.fromkeys("abc", (-np.pi, np.pi)))
FIRST, TOTAL = [0.3139, 0.4424, 0], [0.5576, 0.4424, 0.2437]


def ishigami(x):
    return jnp.sin(x[0]) * (1 + 0.1 * x[2] ** 4) + 7 * jnp.sin(x[1]) ** 2


def test_ishigami():
    found = jc.sobol_indices(KEY, ishigami, CUBE)
    assert_allclose([found.first_order, found.total], [FIRST, TOTAL], atol=0.003)
    low, high = found.total_interval.T
    assert (low - 1e-4 < np.array(TOTAL)).all() and (np.array(TOTAL) < high + 1e-4).all()


@pytest.mark.slow
def test_ishigami_through_a_surrogate():
    x = np.asarray(jc.sobol(KEY, CUBE, 256))
    surrogate = jc.fit_surrogate(KEY, jc.Runs(None, x, ishigami(x.T)), jc.Box({}), CUBE)
    found = jc.sobol_indices(KEY, surrogate)
    assert_allclose([found.first_order, found.total], [FIRST, TOTAL], atol=0.01)


def test_dependent_inputs_count_as_one_and_outputs_pool():
    joint = dist.MultivariateNormal(np.zeros(2), np.array([[1, 0.5], [0.5, 1]]))
    prior = jc.Prior({("a", "b"): joint, "g": 2.0, "c": dist.Normal(0, 1)})
    found = jc.sobol_indices(KEY, lambda t: jnp.stack([t[0] + t[1] + t[3], t[2] * t[3]]), prior)
    assert found.names == ("a, b", "c")
    assert_allclose(found.total, [3 / 8, 5 / 8], atol=0.003)
    assert_allclose(found.first_order_by_output, [[0.75, 0], [0.25, 1]], atol=0.005)


def test_history_matching_keeps_a_strip():
    problem = jc.Problem(line, jc.Prior({"a": (0, 1), "b": (0, 1)}), 0.05)
    found = jc.history_match(KEY, problem, jc.Observations([1.0], [1.0]))
    assert_allclose(found.implausibility, np.abs(found.theta.sum(axis=1) - 1) / 0.05, atol=1e-9)
    assert abs(found.share - (1 - 0.85**2)) < 0.005
    assert "ruled out" in repr(jc.history_match(KEY, problem, jc.Observations([1.0], [9.0])))


def test_a_surrogate_keeps_its_prior(tmp_path):
    prior = jc.Prior({"a": dist.Normal(0, 1), "b": (-np.sqrt(3), np.sqrt(3))})
    theta = np.random.default_rng(0).uniform(-1, 1, (24, 2)) * [3, np.sqrt(3)]
    runs = jc.Runs(None, theta, theta.sum(axis=1))
    fitted = jc.fit_surrogate(KEY, runs[:20], jc.Box({}), prior).update(runs[20:])
    jc.save(tmp_path / "stored", fitted)
    for surrogate in fitted, jc.load(tmp_path / "stored").mean_only():
        assert_allclose(jc.sobol_indices(KEY, surrogate, samples=4096).total, 0.5, atol=0.01)


@pytest.mark.slow
def test_the_surrogates_of_calibrations_keep_their_priors(tmp_path):
    normal = jc.Prior({"a": dist.Normal(0, 1)})
    box, record = (
        jc.Box({"b": (-np.sqrt(3), np.sqrt(3))}),
        {"u": stats.norm.ppf(np.arange(1, 400) / 400)},
    )

    def total(first, second):
        return first[0] + second[0]

    results = [
        jc.calibrate(KEY, total, box, normal, jc.Observations([0, 1], [0, 1]), 1.0, budget=20),
        jc.robust.calibrate(KEY, total, box, normal, jc.robust.Mean(), budget=20),
        jc.robust.calibrate(KEY, total, box, record, jc.robust.Mean(), budget=20),
    ]
    jc.save(tmp_path / "stored", results)
    for result in jc.load(tmp_path / "stored"):
        assert_allclose(jc.sobol_indices(KEY, result.surrogate).total, 0.5, atol=0.02)


def test_an_unknown_noise_is_taken_large_whichever_way_its_prior_runs():
    problem = jc.Problem(line, jc.Prior({"a": (0, 1), "b": (0, 1)}), dist.InverseGamma(3, 2))
    found = jc.implausibility(problem, jc.Observations([0.0], [1.0]), [0.0, 0.0])
    assert_allclose(1 / found, stats.invgamma(3, scale=2).ppf(0.95), rtol=0.25)


def test_inputs_that_a_transform_mixes_count_as_one():
    ordered = dist.TransformedDistribution(
        dist.Normal(np.zeros(2), 1).to_event(), dist.transforms.OrderedTransform()
    )
    prior = jc.Prior({("low", "high"): ordered, "c": (0, 1)})
    assert jax.eval_shape(lambda: jc.sobol_indices(KEY, jnp.sum, prior)).names == ("low, high", "c")
