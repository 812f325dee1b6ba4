import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from tinygp import kernels

import jaxcalib as jc
from jaxcalib.io.archive import FORMAT_VERSION
from tests.cases import FIVE, KEY, line


@pytest.fixture
def round_trip(tmp_path):
    def through(value, **code):
        jc.save(tmp_path / "stored", value)
        return jc.load(tmp_path / "stored", **code)

    return through


def test_a_surrogate_predicts_the_same_and_can_be_updated(wave, round_trip):
    loaded = round_trip(wave.surrogate)
    assert_allclose(loaded.predict(FIVE, [9.0]), wave.surrogate.predict(FIVE, [9.0]), rtol=1e-12)
    assert len(loaded.update(loaded.runs[:2]).runs) == 26


def test_a_kernel_is_stored_and_a_function_is_asked_for(wave, round_trip):
    options = {
        "kernel": kernels.ExpSquared(0.5) + 0.1 * kernels.Matern32(),
        "trend": lambda x, theta: x,
    }
    surrogate = jc.fit_surrogate(KEY, wave.surrogate.runs, wave.domain, wave.prior, **options)
    with pytest.raises(TypeError, match=r"jc\.load\(path, trend="):
        round_trip(surrogate)
    loaded = round_trip(surrogate, trend=options["trend"])
    assert_allclose(loaded.predict(FIVE, [9.0]), surrogate.predict(FIVE, [9.0]), rtol=1e-12)


def test_priors_of_every_kind(round_trip):
    scaled = dist.TransformedDistribution(
        dist.Beta(2, 3), dist.transforms.AffineTransform(1.0, 2.0)
    )
    joint = dist.MultivariateNormal(jnp.zeros(2), jnp.array([[1, 0.5], [0.5, 1]]))
    entries = {
        "a": (0, 2),
        "k": dist.LogUniform(1, 9),
        "g": 9.8,
        ("u", "v"): joint,
        "b": (1, 3),
        "s": scaled,
    }
    prior = jc.Prior(entries | {"t": dist.TruncatedNormal(1, 2, low=0)})
    loaded, values = round_trip(prior), jnp.full(7, 1.5)
    assert loaded.names == prior.names and loaded.fixed == prior.fixed
    assert_allclose(loaded.log_prob(values), prior.log_prob(values))


def test_priors_with_inverse_transforms_and_supports(round_trip):
    logit = dist.TransformedDistribution(dist.Uniform(), dist.transforms.SigmoidTransform().inv)
    parts, support = [dist.Uniform(0, 1), dist.Uniform(2, 4)], dist.constraints.interval(0, 4)
    mixture = dist.MixtureGeneral(dist.Categorical(np.full(2, 0.5)), parts, support=support)
    loaded = round_trip(jc.Prior({"a": logit, "b": mixture}))
    assert_allclose(loaded.log_prob([0.0, 3.0]), np.log(1 / 4 * 1 / 4))


def test_a_prior_of_ones_own_class_is_asked_for(round_trip):
    class Own(dist.Normal):
        pass

    prior = jc.Prior({"theta": Own(10.0, 1.0)})
    problem = jc.Problem(line, prior, 0.1)
    with pytest.raises(TypeError, match="prior="):
        round_trip(problem)
    assert round_trip(problem, prior=prior).prior is prior


def test_a_posterior_needs_its_model_only_to_predict(round_trip):
    problem = jc.Problem(line, jc.Prior({"a": (0, 1), "b": (0, 1)}), dist.HalfNormal(1))
    posterior = jc.sample_posterior(KEY, problem, jc.Observations(FIVE, np.sin(FIVE)))
    loaded = round_trip(posterior)
    assert str(loaded) == str(posterior)
    with pytest.warns(jc.CalibrationWarning, match="left out.*model="):
        assert_array_equal(jc.to_arviz(loaded).posterior["noise_sd"], posterior.samples["noise_sd"])
    with pytest.raises(TypeError, match="model="):
        loaded.predict(KEY, FIVE)
    assert_array_equal(
        round_trip(posterior, model=line).predict(KEY, FIVE), posterior.predict(KEY, FIVE)
    )


def test_a_file_of_format_one_opens_whole():
    stored = jc.load(Path(__file__).with_name("format-1.npz"))
    result = stored["calibration"]
    assert_allclose(result.surrogate.predict(FIVE, [12.0]).mean, stored["mean"], atol=1e-6)
    assert_allclose(result.posterior.summary()["theta"]["mean"], 12, atol=0.2)
    assert [run.error for run in result.failures] == ["returned nan"]
    assert result.surrogate.spaces[1].names == ("theta",)
    assert stored["design"].x.tolist() == stored["relaxation"].x.tolist() == [[0], [1]]
    assert stored["curve"].best == 3 and stored["curve"].designs[2].score.value == pytest.approx(
        0, abs=1e-9
    )


def test_a_file_of_format_two_opens_whole():
    stored = jc.load(Path(__file__).with_name("format-2.npz"))
    result = stored["calibration"]
    assert_allclose(result.surrogate.predict(None, stored["theta"]), stored["predicted"], rtol=1e-5)
    assert result.posterior.reliable and result.posterior.check.checks
    assert result.surrogate.fails(np.array([2.0, 1.9])) and result.history[-1].predicted.shape == (
        2,
        24,
    )


def test_a_failed_save_keeps_the_old_file(tmp_path):
    jc.save(tmp_path / "a", [1, 2])
    with pytest.raises(TypeError, match="cannot be saved"):
        jc.save(tmp_path / "a", [object()])
    assert jc.load(tmp_path / "a") == [1, 2] and len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize(
    ("version", "value", "message"),
    [
        (FORMAT_VERSION + 1, None, "Upgrade"),
        (1, {"library": "os.system", "fields": {}}, "not a distribution or kernel"),
    ],
)
def test_files_that_cannot_be_read_say_why(tmp_path, version, value, message):
    manifest = json.dumps({"version": version, "value": value}).encode()
    np.savez(tmp_path / "a.npz", manifest=np.frombuffer(manifest, np.uint8))
    with pytest.raises(ValueError, match=message):
        jc.load(tmp_path / "a.npz")
    (tmp_path / "a.npz").write_bytes((tmp_path / "a.npz").read_bytes()[:-30])
    with pytest.raises(ValueError, match="damaged"):
        jc.load(tmp_path / "a.npz")
