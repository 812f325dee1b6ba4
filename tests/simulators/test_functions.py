"""A Python simulator gets its inputs, and gives its outputs, by name."""

import dataclasses
import sys
from collections import namedtuple

import numpy as np
import pytest

from jaxcalib.simulators.call_function import arguments_for, as_json
from jaxcalib.simulators.jobs import attend
from jaxcalib.simulators.outputs import parse_outputs
from tests.study.kit import add_job, run, with_function

INPUTS, ROLES = {"t": 3.0, "k": 5.0}, {"x": ["t"], "theta": ["k"], "u": []}


def call(function, inputs=INPUTS, roles=ROLES):
    bound = arguments_for(function, inputs, roles, {})
    return function(*bound.args, **bound.kwargs)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, theta: (x[0], theta[0]),
        lambda theta, x: (x[0], theta[0]),
        lambda theta, x, /: (x[0], theta[0]),
        lambda u, *, theta, x: (x[0], theta[0]),
        lambda x, theta, scale=2, **_: (x[0], theta[0]),
        lambda p, x: (x[0], p[0]),
        lambda params, t: (t[0], params[0]),
        lambda k, t: (t, k),
        lambda k, t, /, scale=2: (t, k),
        lambda k, **rest: (rest["t"], k),
        lambda params: (params["t"], params["k"]),
    ],
)
def test_arguments_go_by_their_names(function):
    assert call(function) == (3, 5)


@pytest.mark.parametrize(
    "function",
    [
        lambda rate, time: 0,
        lambda k, time: 0,
        lambda a, b, c: 0,
        lambda k: 0,
        lambda theta: 0,
        lambda theta, k: 0,
        lambda theta, u: 0,
        lambda *inputs: 0,
    ],
)
def test_arguments_that_could_be_swapped_are_refused(function):
    with pytest.raises(TypeError, match="inputs are t, k"):
        call(function)


def test_inputs_may_be_named_like_the_roles():
    inputs = {"x": 3.0, "y": 4.0, "theta": 5.0}
    roles = {"x": ["x", "y"], "theta": ["theta"], "u": []}
    assert call(lambda x, theta: [*x, *theta], inputs, roles) == [3, 4, 5]
    angle = {"x": ["theta"], "theta": ["x"], "u": []}
    assert call(lambda x, theta: (x, theta), {"theta": 5.0, "x": 3.0}, angle) == (3, 5)


@pytest.mark.parametrize(
    "returned",
    [
        (1.5, 2),
        {"b": np.array([2]), "a": np.float32(1.5), "solver": object()},
        namedtuple("Found", "b a")(2, 1.5),
        dataclasses.make_dataclass("Found", ["b", "a"])(2, 1.5),
        np.array([(2, 1.5)], dtype=[("b", float), ("a", float)]),
    ],
)
def test_outputs_go_by_their_names(returned):
    assert parse_outputs(as_json(returned), ["a", "b"]) == {"a": 1.5, "b": 2}


@pytest.mark.parametrize("returned", [None, True, 1 + 2j, np.ma.masked_equal([-9999.0], -9999)])
def test_what_is_no_number_is_no_output(returned):
    with pytest.raises(ValueError, match="not one finite number"):
        parse_outputs(as_json(returned), ["a"])


def test_a_refused_function_costs_no_run(tmp_path):
    study = with_function(tmp_path, "def f(k, t): return k")
    assert "takes (k, t)" in run("calibrate", study, status=2)
    assert run("status", study)["runs"]["failed"] == 0


def test_a_job_is_run_by_the_python_of_whoever_attends(tmp_path, monkeypatch):
    study = with_function(tmp_path, "import os\ndef f(time, rate): os.chdir('..'); return 2.5")
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(sys, "executable", "/absent/python")
        job = add_job(study)
    assert attend(job).outputs == {"amount": 2.5}
