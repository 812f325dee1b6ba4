"""The learned region of failure, against regions that are known."""

import jax
import numpy as np
import pytest

from jaxcalib.surrogate.failures import FailureRegion

REGIONS = {
    "half-space": lambda unit: unit[:, 2] > 0.5,
    "oblique": lambda unit: unit[:, 0] + unit[:, 1] - unit[:, 2] > 0.7,
    "corner": lambda unit: (unit[:, 0] > 0.5) & (unit[:, 1] < 0.5),
    "ball": lambda unit: np.linalg.norm(unit[:, :3] - 0.5, axis=1) < 0.4,
}
contains = jax.jit(FailureRegion.contains)


def accuracy(region, fails, points):
    return 0.0 if region is None else np.mean(np.asarray(contains(region, points)) == fails(points))


@pytest.mark.parametrize("failures", [0, 1, 2, 30])
def test_too_few_runs_on_one_side_give_no_region(failures):
    assert FailureRegion.fit(np.linspace(0, 1, 30)[:, None], np.arange(30) < failures) is None


@pytest.mark.parametrize("clustered", [False, True])
@pytest.mark.slow
def test_random_failures_give_no_region(clustered):
    rng, regions = np.random.default_rng(0), 0
    for _ in range(100):
        unit = rng.random((rng.integers(15, 80), rng.integers(1, 7)))
        if clustered:
            unit[::2] = unit[0] + 0.005 * rng.normal(size=unit[::2].shape)
        failed = rng.random(len(unit)) < rng.uniform(0.1, 0.3)
        regions += FailureRegion.fit(unit, failed) is not None
    assert regions <= 3


@pytest.mark.parametrize(("runs", "p"), [(15, 5), (16, 10), (20, 10)])
@pytest.mark.slow
def test_a_few_runs_find_a_half_space_among_many_parameters(runs, p):
    rng, fails = np.random.default_rng(1), REGIONS["half-space"]
    for _ in range(10):
        strata = rng.permuted(np.tile(np.arange(runs), (p, 1)), axis=1).T
        unit = (strata + rng.random((runs, p))) / runs
        assert accuracy(FailureRegion.fit(unit, fails(unit)), fails, rng.random((1000, p))) > 0.9


@pytest.mark.parametrize("name", REGIONS)
def test_shapes_are_learned_through_sporadic_failures(name):
    rng, fails = np.random.default_rng(2), REGIONS[name]
    unit = rng.random((250, 5))
    region = FailureRegion.fit(unit, fails(unit) | (rng.random(250) < 0.04))
    assert accuracy(region, fails, rng.random((1000, 5))) > 0.93


def test_crowded_runs_give_a_sharp_boundary():
    rng = np.random.default_rng(3)
    crowd = 0.4 + 0.02 * rng.normal(size=(40, 5))
    crowd[:, 2] = 0.5 + 0.001 * np.arange(-19.5, 20)
    unit, fails = np.concatenate([rng.random((40, 5)), crowd]), REGIONS["half-space"]
    failed = fails(unit)
    failed[np.flatnonzero(~failed)[:2]] = True
    assert accuracy(FailureRegion.fit(unit, failed), fails, crowd) == 1


@pytest.mark.slow
def test_more_runs_and_other_kernels_keep_the_leaves_shapes():
    rng, shapes = np.random.default_rng(4), set()
    for name, runs in ("half-space", 20), ("ball", 2000):
        unit = rng.random((runs, 5))
        shapes.add(str(jax.eval_shape(lambda r: r, FailureRegion.fit(unit, REGIONS[name](unit)))))
    assert len(shapes) == 1
