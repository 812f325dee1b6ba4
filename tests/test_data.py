import numpy as np
import pytest

import jaxcalib as jc


def test_flat_arrays_are_one_column():
    runs = jc.Runs([1, 2, 3], [4, 5, 6], [7, 8, np.nan])
    assert (runs.x.shape, runs.theta.shape, runs.finished.tolist()) == ((3, 1), (3, 1), [1, 1, 0])
    assert runs[1:].x.tolist() == [[2], [3]]


def test_without_controls_a_vector_is_one_observation():
    data = jc.Observations(None, [1.0, 2.0, 3.0], sd=[0.1, 0.2, 0.3])
    assert (data.x.shape, data.y.shape, data.sd.shape) == ((1, 0), (1, 3), (1, 3))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda: jc.Runs(np.ones((2, 9)), np.ones((9, 2)), np.ones(9)),
            r"\(2, 9\).*\(9, 2\).*transp",
        ),
        (lambda: jc.Observations(np.ones((2, 9)), np.ones(9)), r"\(2, 9\).*\(9,\)"),
        (lambda: jc.Observations([0, np.nan], [1, 2]), r"x\[1\]"),
        (lambda: jc.Observations([0, 1], [1, np.inf]), "infinity"),
        (lambda: jc.Observations([0, 1], [1, 2], sd=[1, 0]), "positive"),
        (lambda: jc.Observations([0, 1], [1, 2], sd=[1, 1, 1]), r"\(3,\)"),
        (lambda: jc.Observations([0, 1], [1, 2], cov=[[1, 2], [2, 1]]), "positive definite"),
        (lambda: jc.Box({"x": (1, 1)}), "low < high"),
        (lambda: jc.Box({"x": (0, 1)}, log=["x"]), "positive range"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
