"""From an expensive cost to a robust estimate, in one call."""

from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import PRNGKeyArray

from jaxcalib._util.callables import check_order
from jaxcalib._util.result import saved
from jaxcalib.acquisition.base import Inputs
from jaxcalib.data import Runs
from jaxcalib.inference.verdict import warn_of
from jaxcalib.loop.calibrate import function_loop, run_and_conclude
from jaxcalib.loop.calibration import LoopResult
from jaxcalib.loop.prediction_errors import last_checks
from jaxcalib.loop.progress import Callback
from jaxcalib.loop.store import Run
from jaxcalib.loop.strategy import GlobalStrategy, LoopState
from jaxcalib.robust.check import FEWEST_CHECKS, TOLERATED
from jaxcalib.robust.cost import as_ranges
from jaxcalib.robust.environment import Record
from jaxcalib.robust.objectives import Objective
from jaxcalib.robust.proposal import propose
from jaxcalib.robust.results import Estimate
from jaxcalib.robust.rules import AtEstimate, Rule, rule_for
from jaxcalib.robust.verbs import checked_source, survey_for
from jaxcalib.space.box import Box
from jaxcalib.surrogate.fit import input_transform_for
from jaxcalib.surrogate.surrogate import Surrogate

# Space-filling runs for each input: fewer than for a posterior, as the checks need budget too.
_INITIAL_PER_INPUT = 10
# The last runs check the estimate: one in this many of the budget, and at most this many.
_BUDGET_PER_CHECK, _MAX_CHECKS = 8, 16
# Moving the estimate wastes its checks, so it must gain this share of the tolerated error.
_WORTH_MOVING = 0.25


@saved("robust calibration", "estimate", "surrogate", "history", "stopped")
@dataclass(frozen=True, repr=False, eq=False)
class RobustCalibration(LoopResult):
    """The result of `jc.robust.calibrate`. In its runs, `x` is the environment and `y` the cost."""

    estimate: Estimate
    surrogate: Surrogate
    history: list[Run]
    stopped: str

    @property
    def notes(self) -> list[str]:
        return [repr(self.estimate), *super().notes]


class RobustStrategy(GlobalStrategy):
    """A rule chooses runs to improve the robust estimate, and the last runs check that estimate."""

    def __init__(
        self,
        box: Box,
        environment: Any,
        objective: Objective,
        rule: Rule | None = None,
        kernel: Any = None,
        trend: Any = "constant",
    ) -> None:
        self.box, self.objective = as_ranges(box), objective
        self.source = source = checked_source(environment, objective)
        self.rule = rule_for(objective, rule, len(self.box))
        self.spaces = source.box() if isinstance(source, Record) else source, self.box
        self.input_transform, self.outputs = input_transform_for(source, self.box, kernel, trend), 1

    def initial_size(self, budget: int) -> int:
        return max(min(budget // 3, _INITIAL_PER_INPUT * self.dimension), self.fewest_runs)

    def space_filling(self, key: PRNGKeyArray, count: int) -> Inputs:
        u, theta = super().space_filling(key, count)
        if not isinstance(self.source, Record):
            return u, theta
        # Use the nearest recorded environments, since a mix of two may be one that cannot occur.
        recorded, box = np.asarray(self.source.u), self.input_transform.domain
        width = np.asarray(box.high) - np.asarray(box.low)
        nearest = [(((recorded - row) / width) ** 2).sum(axis=1).argmin() for row in u]
        return recorded[nearest], theta

    def _estimate(self, state: LoopState, surrogate: Surrogate, remaining: int) -> Estimate:
        """The estimate, which stays at the parameters that the last runs checked.

        It moves only if others seem clearly better, and the `remaining` runs can check them.
        """
        survey = survey_for(state.root_key, surrogate, self.box, self.source, self.objective)
        best, checks = survey.assess(self.objective), last_checks(state.log.runs)
        if not checks:
            return best
        theta = checks[0].theta
        estimate = survey.assess(self.objective, theta)
        assert best.check is not None and estimate.check is not None
        shortfall = float(abs(estimate.value - best.value) / estimate.check.scale)
        if shortfall > _WORTH_MOVING * TOLERATED and remaining >= FEWEST_CHECKS:
            return best
        check = estimate.check._replace(shortfall=max(shortfall, float(estimate.check.shortfall)))
        if not remaining and best.check.runs >= check.runs:
            estimate, check = best, best.check
        failed = sum(run.failed and np.allclose(run.theta, theta) for run in checks)
        return replace(estimate, check=check._replace(failed=failed))

    def _checks_due(self, state: LoopState, surrogate: Surrogate, count: int) -> tuple[int, Any]:
        """How many of the next `count` runs are checks, and the parameters that they check."""
        environments = len(self.source.u) if isinstance(self.source, Record) else _MAX_CHECKS
        wanted = min(state.budget // _BUDGET_PER_CHECK, environments, _MAX_CHECKS)
        due = min(count, count + max(wanted, FEWEST_CHECKS) - state.remaining)
        if due <= 0:
            return 0, None
        try:
            return due, np.asarray(self._estimate(state, surrogate, state.remaining).theta)
        except ValueError:  # The surrogate's least cost is not yet positive; more runs may mend it.
            return 0, None

    def propose(self, state: LoopState, count: int) -> list[Run]:
        surrogate, (pending, failed) = self.refit(state), state.pending_and_failed
        question = state.key("proposal"), surrogate, self.box, self.source, self.objective
        checks, checked_theta = self._checks_due(state, surrogate, count)
        runs = []
        if checks < count:
            inputs = propose(*question, count - checks, self.rule, pending, failed)
            runs += [Run(u, theta, "targeted") for u, theta in zip(*inputs, strict=True)]
            pending = state.log.inputs(state.log.pending + runs)
        if checks:
            inputs = propose(*question, checks, AtEstimate(), pending, failed, checked_theta)
            runs += [Run(u, checked_theta, "check") for u in inputs[0]]
        return runs

    def conclude(self, state: LoopState, stopped: str) -> RobustCalibration:
        surrogate = self.refit(state, final=True)
        estimate = self._estimate(state, surrogate, remaining=0)
        warn_of(estimate)
        return RobustCalibration(estimate, surrogate, state.log.runs, stopped)


@dataclass(frozen=True)
class _EnvironmentFirst:
    """A cost with the arguments of a simulator. Unlike a closure, it can go to another process."""

    cost: Callable[[np.ndarray, np.ndarray], Any]

    def __call__(self, u: np.ndarray, theta: np.ndarray) -> Any:
        return self.cost(theta, u)


def calibrate(
    key: PRNGKeyArray,
    cost: Callable[[np.ndarray, np.ndarray], Any],
    box: Box,
    environment: Any,
    objective: Objective,
    *,
    budget: int,
    rule: Rule | None = None,
    runs: Runs | None = None,
    initial: int | None = None,
    executor: Executor | None = None,
    workers: int | None = None,
    callback: Callback | None = None,
    progress: bool | None = None,
    kernel: Any = None,
    trend: Any = "constant",
) -> RobustCalibration:
    """Spend `budget` runs of `cost(theta[p], u[d])` where they matter, then estimate.

    The cost is any Python callable on NumPy arrays. The last runs are made at the estimate, and one
    that is not `reliable` comes with a warning. Failed runs, interrupts and the arguments not
    listed here are as for `jc.calibrate`.

    Args:
        environment: A `jc.Prior`, or samples, as for `estimate`.
        rule: One of `jc.robust.rules`; by default, one that suits the objective.
        runs: `jc.Runs(u, theta, cost)` already made.
        initial: How many runs fill the space first. By default a third of the budget, and at most
            10 for each input.

    >>> def cost(theta, u):
    ...     return 1 + (theta[0] - 2 - u[0]) ** 2
    >>> result = jc.robust.calibrate(key, cost, prior, domain, jc.robust.Mean(), budget=20)
    >>> round(float(result.estimate.theta[0]), 1)
    2.5
    """
    if not callable(cost):
        raise TypeError(f"The cost must be a function of (theta, u); got {cost!r}.")
    check_order(cost, "theta", "u")
    strategy = RobustStrategy(box, environment, objective, rule, kernel, trend)
    simulator = _EnvironmentFirst(cost)
    loop = function_loop(key, strategy, simulator, budget, runs, initial, executor, workers)
    return run_and_conclude(loop, callback, progress)
