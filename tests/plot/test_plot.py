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
