"""Designs under a price and over levels, against enumeration."""

from itertools import combinations_with_replacement, product

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxcalib as jc
from jaxcalib.design.budget import Budget
from tests.cases import KEY, linear, normal_prior

PROBLEM, LOCAL = jc.Problem(linear, normal_prior(3), 1.0), jc.criteria.Fisher(over=np.zeros(3))
CUBE = jc.Box(dict.fromkeys("uvw", (-9, 9)))
MIXED = jc.Box({"solvent": ["water", "oil", "ethanol"], "cycles": range(2, 9, 2), "t": (0, 1)})


def log_det(rows):
    return np.linalg.slogdet(np.eye(rows.shape[1]) + rows.T @ rows)[1]


def menu(seed):
    """Six instruments, their prices, and the best `log_det` that 12 buys."""
    rng = np.random.default_rng(seed)
    prices = rng.integers(2, 8, 6).astype(float)
    rows = np.clip(rng.normal(size=(6, 3)) * prices[:, None] ** 0.8 / 2, -9, 9)
    baskets = (list(b) for n in range(1, 7) for b in combinations_with_replacement(range(6), n))
    return rows, prices, max(log_det(rows[b]) for b in baskets if prices[b].sum() <= 12)


@pytest.mark.parametrize(
    "criterion", [LOCAL, pytest.param(jc.criteria.KL(), marks=pytest.mark.slow)]
)
def test_a_priced_design_is_the_best_of_all_baskets(criterion):
    for seed in range(4):
        rows, prices, best = menu(seed)
        rows, prices = np.vstack([rows, [0, 0, 0]]), np.append(prices, 2)
        design = jc.optimize_design(
            KEY, PROBLEM, CUBE, None, criterion, candidates=rows, cost=prices, spend=12
        )
        bought = (np.asarray(design.x)[:, None] == rows).all(axis=2).argmax(axis=1)
        assert design.cost == prices[bought].sum() <= 12
        assert log_det(rows[bought]) > best - (1e-9 if criterion is LOCAL else 0.1)


@pytest.mark.slow
def test_a_relaxation_shares_the_money_and_bounds_its_efficiency(tmp_path):
    rows, prices, best = menu(0)
    relaxed = jc.relax_design(KEY, PROBLEM, rows, None, LOCAL, cost=prices, spend=12)
    jc.save(tmp_path / "relaxed.npz", relaxed)
    assert jc.load(tmp_path / "relaxed.npz").cost == relaxed.cost <= 12
    assert relaxed.score.value == pytest.approx(best)
    assert 0.8 < relaxed.efficiency <= relaxed.weights_efficiency == pytest.approx(1, abs=1e-4)


@pytest.mark.slow
def test_depth_is_traded_against_the_number_of_points():
    """`n` points at `x` give `n x²` and cost `n (1 + x³)`, which is best near `x³ = 2`."""
    problem, domain = jc.Problem(linear, normal_prior(1), 1.0), jc.Box({"x": (0, 3)})
    criterion = jc.criteria.Fisher("trace", over=[0.0])
    curve = jc.gain_curve(KEY, problem, domain, [10, 20], criterion, cost=lambda x: 1 + x[0] ** 3)
    for money, design in curve.designs.items():
        best = max(n * (money / n - 1) ** (2 / 3) for n in range(1, money))
        assert curve[money].value - 1 == pytest.approx(best, rel=2e-3)
        assert (1 + np.asarray(design.x) ** 3).sum() <= money
    assert jc.plot.gain_curve(curve).axes[0].get_xlabel() == "money"


@pytest.mark.parametrize(
    ("cost", "message"),
    [
        (lambda x: x[0] - 1, "must be positive"),
        (lambda x: 20 + x[0], "cheapest point costs 20"),
        (lambda x: float(x[0]), "use jax.numpy"),
        ([1, 2], "a price for each candidate"),
    ],
)
def test_bad_prices_are_refused(cost, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Budget.of(cost, 10).checked_prices(np.array([[0.0], [2.0]]))


def slopes(x):
    solvent = jnp.array([[1.0, 0.2], [-0.5, 0.1], [0.4, 1.0]])[x[0].astype(int)]
    return jnp.append(solvent * jnp.sin(x[1] / 2), jnp.cos(x[1]) * x[2] * (1 - x[2]) * 4) * 2


@pytest.mark.slow
def test_levels_integers_and_a_range_together_match_enumeration(tmp_path):
    problem = jc.Problem(lambda x, theta: slopes(x) @ theta, normal_prior(3), 1.0)
    design = jc.optimize_design(KEY, problem, MIXED, 3, LOCAL)
    rows = np.array([slopes(jnp.array([*x, 0.5])) for x in product(range(3), range(2, 9, 2))])
    best = max(log_det(rows[list(b)]) for b in combinations_with_replacement(range(12), 3))
    assert design.score.value == pytest.approx(best, abs=1e-6)
    jc.save(tmp_path / "design.npz", [design, MIXED])
    design, box = jc.load(tmp_path / "design.npz")
    assert "ethanol" in repr(design) and box.choices == MIXED.choices


@pytest.mark.slow
def test_a_calibration_runs_only_at_levels_and_integers():
    x = np.asarray(jc.sobol(KEY, MIXED, 8))
    matrix = np.array([slopes(jnp.array(row)) for row in x])
    data = jc.Observations(x, matrix @ [0.5, -1, 0.3])
    result = jc.calibrate(
        KEY, lambda x, t: slopes(jnp.array(x)) @ t, MIXED, normal_prior(3), data, 0.3, budget=90
    )
    assert set(np.asarray(result.runs.x)[:, :2].ravel()) <= {0, 1, 2, 4, 6, 8}
    covariance = np.linalg.inv(np.eye(3) + matrix.T @ matrix / 0.09)
    assert_allclose(result.posterior.pooled.std(axis=0), np.sqrt(np.diag(covariance)), rtol=0.1)


@given(st.integers(-5, 5), st.integers(2, 40), st.integers(1, 3))
def test_each_integer_gets_an_equal_share_and_maps_to_itself(start, count, step):
    values = range(start, start + count * step, step)
    box = jc.Box({"n": values})
    points = box.from_unit((np.arange(10 * count)[:, None] + 0.5) / (10 * count))
    assert_array_equal(points.ravel(), np.repeat(values, 10))
    assert_array_equal(box.from_unit(box.to_unit(points)), points)


def test_levels_are_read_by_name_and_other_values_are_refused():
    table = pd.DataFrame({"t": [0.5, 1], "solvent": ["ethanol", "water"], "cycles": [4, 8]})
    for points in table, [["ethanol", 4, 0.5], ["water", 8, 1]], [[2, 4, 0.5], [0, 8, 1]]:
        assert MIXED.rows(points).tolist() == [[2, 4, 0.5], [0, 8, 1]]
    for row, message in (
        (["wine", 4, 0], "no level"),
        ([3, 4, 0], "solvent = 3"),
        ([0, 3, 0], "cycles = 3"),
    ):
        with pytest.raises(ValueError, match=message):
            MIXED.rows([row])
    with pytest.raises(ValueError, match="only integers or levels"):
        jc.Problem(linear, MIXED, 1.0)
