"""From an expensive cost to a robust estimate, in one call."""

from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import PRNGKeyArray

from jaxcalib._util.callables import check_order
from jaxcalib._util.result import saved
from jaxcalib.acquisition.failures import Inputs
from jaxcalib.data import Runs
from jaxcalib.inference.verdict import warn_of
from jaxcalib.loop.goal import GlobalGoal, Stage
from jaxcalib.loop.ledger import Run
from jaxcalib.loop.loop import Callback, Loop
from jaxcalib.loop.outcome import Outcome
from jaxcalib.loop.track_record import last_checks
from jaxcalib.robust.check import FEWEST_CHECKS, TOLERATED
from jaxcalib.robust.cost import as_ranges
from jaxcalib.robust.environment import Record
from jaxcalib.robust.objectives import Objective
from jaxcalib.robust.proposal import propose
from jaxcalib.robust.results import Estimate
from jaxcalib.robust.rules import AtEstimate, Rule, rule_for
from jaxcalib.robust.verbs import check_question, survey_for
from jaxcalib.space.box import Box
from jaxcalib.surrogate.fit import input_transform_for
from jaxcalib.surrogate.surrogate import Surrogate

# The last runs are made at the estimate: one for each so many of the budget, and at most so many.
_BUDGET_A_CHECK, _MOST_CHECKS = 8, 16


@saved("robust calibration", "estimate", "surrogate", "history", "stopped")
@dataclass(frozen=True, repr=False, eq=False)
class RobustCalibration(Outcome):
    """The result of `jc.robust.calibrate`. In its runs, `x` is the environment and `y` the cost."""

    estimate: Estimate
    surrogate: Surrogate
    history: list[Run]
    stopped: str

    def __repr__(self) -> str:
        return f"{self.estimate!r}\n{self.ending}"


class RobustGoal(GlobalGoal):
    """The robust estimate by an objective."""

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
        self.source = source = check_question(environment, objective)
        self.rule = rule_for(objective, rule, len(self.box))
        self.spaces = source.box() if isinstance(source, Record) else source, self.box
        self.input_transform, self.outputs = input_transform_for(source, self.box, kernel, trend), 1

    def initial(self, budget: int) -> int:
        return max(min(budget // 3, 10 * self.inputs), self.inputs + 2)

    def fill(self, key: PRNGKeyArray, count: int) -> Inputs:
        u, theta = super().fill(key, count)
        if not isinstance(self.source, Record):
            return u, theta
        # A mix of two recorded environments may be one that cannot occur.
        record, box = np.asarray(self.source.u), self.input_transform.domain
        width = np.asarray(box.high) - np.asarray(box.low)
        return record[[(((record - row) / width) ** 2).sum(axis=1).argmin() for row in u]], theta

    def _standing(self, stage: Stage, surrogate: Surrogate, room: int) -> Estimate:
        """The estimate, which stays where the last runs checked it.

        It moves only if other parameters seem clearly better, and there is `room` to check them.
        """
        survey = survey_for(stage.seed, surrogate, self.box, self.source, self.objective)
        best, checks = survey.assess(self.objective), last_checks(stage.ledger.entries)
        if not checks:
            return best
        found = survey.assess(self.objective, theta := checks[0].theta)
        assert best.check is not None and found.check is not None
        shortfall = float(abs(found.value - best.value) / found.check.scale)
        if shortfall > TOLERATED / 4 and room >= FEWEST_CHECKS:
            return best
        check = found.check._replace(shortfall=max(shortfall, float(found.check.shortfall)))
        if not room and best.check.runs >= check.runs:
            found, check = best, best.check
        failed = sum(run.error is not None and np.allclose(run.theta, theta) for run in checks)
        return replace(found, check=check._replace(failed=failed))

    def _to_check(self, stage: Stage, surrogate: Surrogate, count: int) -> tuple[int, Any]:
        """How many of the next `count` runs are checks, and the estimate that they check."""
        most = len(self.source.u) if isinstance(self.source, Record) else _MOST_CHECKS
        wanted = max(min(stage.budget // _BUDGET_A_CHECK, most, _MOST_CHECKS), FEWEST_CHECKS)
        if (checks := min(count, count + wanted - stage.room)) <= 0:
            return 0, None
        try:
            return checks, np.asarray(self._standing(stage, surrogate, stage.room).theta)
        except ValueError:  # The surrogate's least cost is not yet positive; more runs may mend it.
            return 0, None

    def propose(self, stage: Stage, count: int) -> list[Run]:
        surrogate, (pending, failed) = self.refit(stage), stage.unfinished
        question = stage.key(2), surrogate, self.box, self.source, self.objective
        (checks, theta), runs = self._to_check(stage, surrogate, count), []
        if checks < count:
            inputs = propose(*question, count - checks, self.rule, pending, failed)
            runs += [Run(u, own, "targeted") for u, own in zip(*inputs, strict=True)]
            pending = np.vstack([pending[0], inputs[0]]), np.vstack([pending[1], inputs[1]])
        if checks:
            u = propose(*question, checks, AtEstimate(), pending, failed, theta)[0]
            runs += [Run(own, theta, "check") for own in u]
        return runs

    def conclude(self, stage: Stage, stopped: str) -> RobustCalibration:
        surrogate = self.refit(stage, final=True)
        warn_of(found := self._standing(stage, surrogate, room=0))
        return RobustCalibration(found, surrogate, stage.ledger.entries, stopped)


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
    goal = RobustGoal(box, environment, objective, rule, kernel, trend)
    options = budget, runs, initial, executor, workers, callback
    return Loop.checked(key, goal, _EnvironmentFirst(cost), *options).spend(progress)
