import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import pdist

import jaxcalib as jc
from tests.cases import KEY, PUBLISHED_TIMES, known_scores, line

Fisher = jc.criteria.Fisher
UNIT, DAY = jc.Box({"x": (0, 1)}), jc.Box({"t": (0, 24)})
LINE, LOCAL = (
    jc.Problem(line, jc.Prior({"a": (0, 1), "b": (0, 1)}), 1.0),
    Fisher("logdet", [0.5, 0.5]),
)
COMPARTMENTS = jc.Problem(
    lambda x, t: t[2] * (jnp.exp(-t[0] * x[0]) - jnp.exp(-t[1] * x[0])),
    jc.Prior({"a": (0.04884, 0.06884), "b": (3.298, 5.298), "c": (21.79, 21.81)}),
    1.0,
)
NOMINAL = Fisher("logdet", [0.05884, 4.298, 21.8])


def test_box_and_lucas_in_wild_units():
    def concentration(x, theta):
        a, b = 1e13 * theta[0], 1e-12 * theta[1]
        return 1e6 * a / (a - b) * (jnp.exp(-b * x[0]) - jnp.exp(-a * x[0]))

    problem = jc.Problem(concentration, jc.Prior({"a": (5e-14, 9e-14), "b": (1e11, 3e11)}), 1e6)
    design = jc.optimize_design(KEY, problem, DAY, 2, Fisher("logdet", [7e-14, 2e11]))
    assert_allclose(design.x[:, 0], [1.2295, 6.8577], rtol=1e-3)


@pytest.mark.parametrize(
    ("criterion", "expected"),
    [(NOMINAL, [0.2288, 1.3886, 18.417]), (Fisher(), [0.2288, 1.417, 18.45])],
)
@pytest.mark.slow
def test_compartments(criterion, expected):
    design = jc.optimize_design(KEY, COMPARTMENTS, DAY, 3, criterion)
    assert_allclose(design.x[:, 0], expected, rtol=2e-3)
    assert (np.diff(design.history) >= 0).all()


@pytest.mark.slow
def test_the_huan_marzouk_pair():
    design = jc.optimize_design(KEY, known_scores()["Huan-Marzouk"][0], UNIT, 2)
    assert_allclose(design.x[:, 0], [0.2, 1], atol=0.005)
    assert_allclose(design.score.value, 3.737, atol=0.01)


@pytest.mark.slow
def test_pharmacokinetics_beats_the_published_design():
    example = jc.examples.pharmacokinetics()
    design = jc.optimize_design(KEY, example.problem, example.domain, 15, min_distance=0.25)
    assert pdist(design.x).min() >= 0.25 and 0 <= design.x.min() <= design.x.max() <= 24
    comparison = jc.compare_designs(
        KEY, example.problem, {"ours": design, "published": PUBLISHED_TIMES}
    )
    assert comparison.best == "ours"
    assert_allclose(comparison["published"].value, 4.486, atol=0.02)


@pytest.mark.parametrize("method", ["forward", "anneal", "gradient"])
def test_every_method_replicates_the_ends_of_a_line(method):
    design = jc.optimize_design(KEY, LINE, UNIT, 4, LOCAL, method=method, steps=2000)
    assert design.x[:, 0].tolist() == [0, 0, 1, 1]


def test_candidates_with_a_least_distance_match_an_exhaustive_search():
    candidates = np.arange(11) * 0.1
    feasible = (x for x in itertools.combinations(candidates, 4) if np.diff(x).min() > 0.2 - 1e-9)
    design = jc.optimize_design(KEY, LINE, UNIT, 4, LOCAL, candidates=candidates, min_distance=0.2)
    assert design.x[:, 0].tolist() == list(max(feasible, key=np.var))


def test_a_curved_constraint_from_a_start_that_breaks_it():
    problem = jc.Problem(lambda x, t: t[0] + t[1:] @ x, jc.Prior(dict.fromkeys("abc", (0, 1))), 1.0)
    square, start = jc.Box({"u": (-2, 2), "v": (-2, 2)}), [[2, 2], [2, 2], [-5, 0]]
    options = {"constraint": lambda x: x @ x - 1, "start": start}
    design = jc.optimize_design(KEY, problem, square, 3, Fisher("logdet", [0.5] * 3), **options)
    assert ((design.x**2).sum(axis=1) <= 1).all()
    assert_allclose(pdist(design.x), np.sqrt(3), atol=2e-3)


def test_maximin_spreads_evenly():
    design = jc.optimize_design(KEY, LINE, UNIT, 6, jc.criteria.Maximin())
    assert_allclose(design.x[:, 0], np.linspace(0, 1, 6), atol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"constraint": lambda x: x[0] + 1}, "feasible set is empty"),
        ({"min_distance": 0.5}, "do not fit"),
        ({"method": "genetic"}, "method="),
        ({"start": [0.5]}, r"\(1, 1\)"),
    ],
)
def test_impossible_requests_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        jc.optimize_design(KEY, LINE, UNIT, 4, LOCAL, **options)


def test_relaxation_finds_equal_weights_and_bounds_the_rounding():
    candidates = np.append(np.linspace(0, 24, 49), [0.2288, 1.3886, 18.417])
    relaxed = jc.relax_design(KEY, COMPARTMENTS, candidates, 4, NOMINAL)
    assert_allclose(relaxed.weights[-3:-1], 1 / 3, atol=2e-3)
    assert relaxed.weights_efficiency > 0.999
    # Four points on three supports: weights (2, 1, 1)/4 in place of thirds.
    assert_allclose(relaxed.efficiency, 3 * (2 / 64) ** (1 / 3), atol=2e-3)


@pytest.mark.slow
def test_relaxation_of_a_posterior_criterion():
    relaxed = jc.relax_design(KEY, LINE, np.linspace(-2, 2, 5), 6, jc.criteria.SOV())
    assert_allclose(relaxed.weights, [0.5, 0, 0, 0, 0.5], atol=0.1)
    assert set(relaxed.x[:, 0].tolist()) == {-2, 2} and relaxed.efficiency is None
