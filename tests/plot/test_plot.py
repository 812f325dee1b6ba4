import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcalib as jc
from tests.cases import KEY, linear


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def test_the_map_shows_the_criterion_with_one_more_point_and_names_stay_text():
    domain, problem = jc.Box({r"$\bad{$": (0, 1)}), jc.Problem(linear, jc.Prior({"a": (0, 1)}), 0.5)
    figure = jc.plot.design(KEY, problem, domain, [1.0, 1.0], jc.criteria.Fisher("trace", [0.5]))
    figure.canvas.draw()
    x, value = figure.axes[0].lines[0].get_data()
    assert_allclose(value, (2 + np.asarray(x) ** 2) / 0.25)
    assert [text.get_text() for text in figure.axes[0].texts] == ["×2"]


def test_validation_shows_every_run(wave):
    left = jc.plot.validation(wave.surrogate).axes[0]
    assert_allclose(np.asarray(left.lines[0].get_xdata(), float), wave.surrogate.runs.y)


def test_a_posteriors_plots_show_its_draws_and_bands_of_the_right_width():
    problem = jc.Problem(linear, jc.Prior({"a": (0, 2)}), 0.1)
    posterior = jc.sample_posterior(KEY, problem, jc.Observations([0.5, 1.0], [0.5, 1.0]))
    [histogram] = jc.plot.pairs(posterior, truth={"a": 1.0}).axes
    assert sum(bar.get_height() for bar in histogram.patches) == len(posterior.pooled)
    assert_allclose(histogram.lines[0].get_xdata(), 1.0)
    chains = [line.get_ydata() for line in jc.plot.trace(posterior).axes[0].lines]
    assert_allclose(chains, posterior.samples["a"])
    bands = jc.plot.predictive(KEY, posterior).axes[0].collections
    tops = [band.get_paths()[0].vertices[:, 1].max() for band in bands]
    variance = 0.1**2 / (0.5**2 + 1.0**2)
    assert_allclose(tops, 1 + 1.96 * np.sqrt([variance + 0.1**2, variance]), atol=0.025)


def test_a_searchs_plots_show_its_scores():
    problem, domain = jc.Problem(linear, jc.Prior({"a": (0, 1)}), 0.5), jc.Box({"x": (0, 1)})
    curve = jc.gain_curve(KEY, problem, domain, [1, 2], jc.criteria.Fisher("trace", [0.5]))
    gains = jc.plot.gain_curve(curve).axes[0].lines[0].get_ydata()
    assert_allclose(np.asarray(gains, float), [1 / 0.25, 2 / 0.25])
    assert_allclose(jc.plot.search(curve.designs[2]).axes[0].lines[1].get_ydata(), 2 / 0.25)


def test_a_surveys_plots_show_its_figures():
    survey = jc.robust.survey(KEY, *jc.examples.branin())
    estimate = survey.estimate(jc.robust.RelativeRegret(alpha=1.5))
    theta, gamma = jc.plot.gamma(survey, [1.5]).axes[0].lines[0].get_data()
    assert gamma.max() == pytest.approx(float(estimate.probability), abs=0.03)
    assert theta[gamma.argmax()] == pytest.approx(float(estimate.theta[0]), abs=0.2)
    assert_allclose(jc.plot.cost(survey, estimate).axes[0].lines[1].get_xdata(), estimate.theta[0])
    bars = jc.plot.minimizers(survey).axes[0].patches
    assert sum(bar.get_height() for bar in bars) == pytest.approx(1)
    family, front = survey.family([1.2, 1.5]), survey.pareto_front()
    assert_allclose(jc.plot.family(family).axes[0].lines[0].get_ydata(), family.probability)
    assert_allclose(jc.plot.pareto(front).axes[0].collections[0].get_offsets()[:, 0], front.mean)
