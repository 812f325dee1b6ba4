"""Compiled code is reused until something that a function reads has changed, and no longer."""

import dataclasses
import sys
from functools import partial
from types import ModuleType, SimpleNamespace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxcalib as jc
from jaxcalib._util.callables import Carried
from jaxcalib.robust.objectives import check_objective
from tests.cases import KEY

PRIOR = jc.Prior({"a": (0, 2)})
GAIN = 1.0


def helper():
    return GAIN


def global_gain(monkeypatch):
    return lambda: helper(), partial(monkeypatch.setattr, sys.modules[__name__], "GAIN")


def attribute(monkeypatch):
    class Code:
        def __init__(self):
            self.settings = SimpleNamespace(k=1.0)

        def __call__(self):
            return self.settings.k

    return (code := Code()), partial(setattr, code.settings, "k")


def slot_of_a_method(monkeypatch):
    @dataclasses.dataclass(slots=True)
    class Code:
        k: float

        @property
        def gain(self):
            return self.k

        def run(self):
            return self.gain

    return (code := Code(1.0)).run, partial(setattr, code, "k")


def class_attribute_of_a_pytree(monkeypatch):
    class Base:
        k = 1.0

    class Code(eqx.Module, Base):
        one: float

        def __call__(self):
            return self.one * self.k

    return Code(1.0), partial(setattr, Base, "k")


def closure_cell(monkeypatch):
    k = jnp.ones(())

    def change(value):
        nonlocal k
        k = jnp.asarray(value)

    return lambda: k, change


def array_in_place(monkeypatch):
    table = {"k": np.ones(5000)}
    return partial(lambda own: own["k"][777], table), partial(table["k"].__setitem__, 777)


def data_frame(monkeypatch):
    table = pd.DataFrame({"k": [1.0], "note": ["steel"]})
    return lambda: table["k"].iloc[0], partial(table.loc.__setitem__, (0, "k"))


def module_attribute(monkeypatch):
    monkeypatch.setitem(sys.modules, "own_settings", module := ModuleType("own_settings"))
    module.k = 1.0

    def code():
        import own_settings

        return own_settings.k

    return code, partial(setattr, module, "k")


def jitted_by_the_user(monkeypatch):
    k = [1.0]
    return jax.jit(lambda: k[0]), partial(k.__setitem__, 0)


@pytest.mark.parametrize(
    "case",
    [
        global_gain,
        attribute,
        slot_of_a_method,
        class_attribute_of_a_pytree,
        closure_cell,
        array_in_place,
        data_frame,
        module_attribute,
        jitted_by_the_user,
    ],
)
def test_a_change_is_seen_and_nothing_else_compiles(case, monkeypatch):
    (code, change), traces = case(monkeypatch), []
    compiled = jax.jit(lambda carried: traces.append(None) or carried())
    assert [compiled(Carried(code)) for _ in range(2)] == [1, 1]
    change(2.0)
    assert [compiled(Carried(code)) for _ in range(2)] == [2, 2]
    assert len(traces) == 2


def test_a_new_problem_has_the_new_density():
    class Code:
        k, calls = 1.0, 0

        def __call__(self, x, theta):
            self.calls += 1
            return self.k * theta[0] * x[0]

    code, data = Code(), jc.Observations([1.0], [1.0])
    model = jc.Model(code)

    def density():
        return jc.log_posterior(jc.Problem(model, PRIOR, 0.05), data, [1.0])

    before, calls = density(), code.calls
    assert density() == before and code.calls == calls
    code.k = 2.0
    assert density() - before == pytest.approx(-200)


def test_code_traced_during_a_passing_change_is_not_reused():
    k = [1.0]
    code, compiled = lambda: k[0], jax.jit(lambda carried: carried())
    early, k[0] = Carried(code), 2.0
    compiled(early)
    k[0] = 1.0
    assert compiled(Carried(code)) == 1


def test_a_criterion_that_was_made_earlier_reads_the_new_value():
    k = [1.0]
    criterion = jc.criteria.Fisher(lambda matrix: k[0] * matrix.sum(), [1.0], maximize=True)
    problem = jc.Problem(lambda x, theta: theta[0] * x[0], PRIOR, 1.0)
    before = jc.design_objective(KEY, problem, criterion, 1)([1.0])
    k[0] = 3.0
    assert jc.design_objective(KEY, problem, criterion, 1)([1.0]) == pytest.approx(3 * before)


def test_compiled_code_is_dropped_only_when_a_users_objective_changes(monkeypatch):
    weight, dropped = [1.0], []
    monkeypatch.setattr(jax, "clear_caches", lambda: dropped.append(weight[0]))

    class Own(jc.robust.Objective):
        label = "own"

        def value(self, losses, shares):
            return weight[0] * shares @ losses

    for value in 1.0, 1.0, 2.0, 2.0:
        weight[0] = value
        check_objective(Own())
    assert dropped == [2.0]


def test_complex_numbers_are_carried_whole():
    assert Carried(jax.tree_util.Partial(jnp.abs, np.array(3 + 4j)))() == 5


def test_arguments_in_another_order_are_refused():
    for attempt in (
        lambda: jc.Problem(lambda theta, x: x, PRIOR),
        lambda: jc.black_box(lambda params, t: t),
        lambda: jc.Problem(lambda t, x: x, PRIOR, lambda mean, x, theta: mean),
        lambda: jc.robust.survey(KEY, lambda u, k: u, PRIOR, PRIOR),
    ):
        with pytest.raises(TypeError, match="Put its arguments in that order"):
            attempt()


def test_a_change_to_an_array_inside_a_frozendict_is_noticed():
    settings = frozendict(slope=np.ones(1))

    def model(x, theta):
        return settings["slope"][0] * theta[0]

    def density():
        return jc.log_posterior(jc.Problem(model, PRIOR, 1.0), jc.Observations([0], [0]), [0.5])

    before = density()
    settings["slope"][0] = 3
    assert before - density() == pytest.approx(1.0)
