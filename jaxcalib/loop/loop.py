"""The loop that spends a run budget: fill the space, then fit, propose and run in turn."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import PRNGKeyArray

from jaxcalib._util.compiling import one_blas_thread
from jaxcalib._util.limits import MAX_BATCH
from jaxcalib.loop.log import RunLog
from jaxcalib.loop.progress import Callback, Progress, progress_bar
from jaxcalib.loop.store import Run
from jaxcalib.loop.strategy import LoopState, Strategy
from jaxcalib.space.prior import Prior

# If this many runs fail before any finishes, the simulator is taken to be broken.
MAX_INITIAL_FAILURES = 16
# Failures in a row suggest an outage once they are this many, and this improbable at the earlier
# failure rate. A false alarm costs one run.
_SHORTEST_STREAK, _STREAK_PROBABILITY = 6, 1e-3


class SimulatorDown(RuntimeError):
    """Too many runs fail for the loop to go on. `lost` are those that an outage has spoilt."""

    def __init__(self, message: str, lost: Sequence[Run] = ()) -> None:
        super().__init__(message)
        self.lost = lost


def _improbable_streak(failed: Sequence[bool]) -> int:
    """How many of the last runs failed in a row, if chance would hardly explain it; else 0."""
    before = max((index + 1 for index, failure in enumerate(failed) if not failure), default=0)
    streak, rate = len(failed) - before, (sum(failed[:before]) + 1) / (before + 2)
    threshold = max(_SHORTEST_STREAK, math.log(_STREAK_PROBABILITY, rate))
    return streak if before and streak >= threshold else 0


@dataclass(eq=False)
class Loop:
    """Keeps the workers busy until the `budget` is spent or the strategy wants no more runs.

    The first `initial` runs fill the space. They are all stored before any starts, and all that the
    loop knows of earlier runs is in the `log`, so one loop can resume where another stopped.
    """

    key: PRNGKeyArray
    strategy: Strategy
    log: RunLog
    budget: int
    initial: int
    _proposed: list[Run] = field(default_factory=list)
    _converged: bool = False

    @property
    def _state(self) -> LoopState:
        return LoopState(self.key, self.log, self.budget)

    def run(self, callback: Callback | None = None, progress: bool | None = None) -> str:
        """Make runs until there are no more to make, and return `"budget"` or `"converged"`."""
        log = self.log
        with progress_bar(self.budget, len(log.runs) - len(log.pending), progress) as advance:
            callbacks = [callback, advance] if callback else [advance]
            while True:
                # Planning takes time, so the runs that are already planned start first.
                log.submit()
                log.add(self.plan(log.runner.workers() - len(log.pending)))
                if not log.pending:
                    return "converged" if self._converged else "budget"
                self._collect(callbacks)
                self._check_for_outage(callbacks)

    def fill_space(self, callback: Callback) -> None:
        """Make a space-filling run on each worker, ahead of the initial design."""
        log = self.log
        count = min(
            min(log.runner.workers(), self.initial) - len(log.pending), self._state.remaining
        )
        if count > 0:
            log.add(self._space_filling(count))
        elif not log.pending:
            self.check_enough()
            raise ValueError(f"A budget of {self.budget} runs is too small. Raise it.")
        while log.pending:
            self._collect([callback])

    def plan(self, count: int) -> list[Run]:
        """The runs to start next: `count` targeted ones, or the rest of the initial design.

        There are none if the budget is spent, the result has converged, or results must come first.
        """
        log, remaining = self.log, self._state.remaining
        fewest = min(self.initial, self.strategy.fewest_runs)
        if (missing := min(self._missing_initial(fewest), remaining)) > 0:
            return self._space_filling(missing)
        count = min(count, remaining, MAX_BATCH)
        if self._converged or count <= 0:
            return []
        needed_for_fit = max(fewest, self.initial // 2) - len(log.finished)
        if log.pending and needed_for_fit > 0:
            # If only a few slow runs hold up the first fit, an idle worker makes a spare one.
            held_up = len(log.pending) <= min(needed_for_fit, len(log.ended))
            return self._space_filling(1) if held_up else []
        if len(self._proposed) < count:
            self.check_enough()
            with one_blas_thread():
                self._proposed = self.strategy.propose(self._state, count)
        runs, self._proposed = self._proposed[:count], self._proposed[count:]
        self._converged = not runs and not log.pending
        return runs

    def conclude(self, stopped: str) -> Any:
        """The strategy's result, from the runs that have finished."""
        self.check_enough()
        with one_blas_thread():
            return self.strategy.conclude(self._state, stopped)

    def _missing_initial(self, fewest: int) -> int:
        """How many space-filling runs are still wanted. A fit needs the `fewest` to finish."""
        log, prior = self.log, self.strategy.spaces[1]
        missing = self.initial - sum(map(self.strategy.counts_as_initial, log.runs))
        if missing <= 0 and not log.pending and len(log.finished) < fewest:
            return fewest
        # A surrogate would ignore a parameter that has one value in all its runs.
        theta = log.inputs(log.finished + log.pending)[1]
        fixed = prior.fixed if isinstance(prior, Prior) else {}
        free = [name not in fixed for name in prior.names]
        if len(theta) and (np.ptp(theta[:, free], axis=0) == 0).any():
            return max(missing, self.initial // 2)
        return missing

    def _space_filling(self, count: int) -> list[Run]:
        inputs = self.strategy.space_filling(self._state.key("space-filling"), count)
        return [Run(x, theta, "space-filling") for x, theta in zip(*inputs, strict=True)]

    def _collect(self, callbacks: list[Callback]) -> None:
        log = self.log
        for run in log.collect():
            progress = Progress(run, len(log.finished), len(log.failed), self.budget)
            for callback in callbacks:
                callback(progress)
        if not log.finished and len(log.ended) >= MAX_INITIAL_FAILURES:
            self.check_enough()

    def _describe_failure(self, run: Run) -> str:
        inputs = zip(self.strategy.names, np.append(run.x, run.theta), strict=True)
        return f"at {', '.join(f'{name} = {value:.6g}' for name, value in inputs)}, {run.error}"

    def check_enough(self) -> None:
        """Raise unless enough runs have finished for a surrogate."""
        finished, failed = len(self.log.finished), self.log.failed
        if finished < 2 and not failed:
            raise ValueError(f"A surrogate needs at least 2 runs, and {finished} finished.")
        if finished < 2:
            raise SimulatorDown(
                f"{len(failed)} simulator runs failed and {finished} finished. The last to fail, "
                f"{self._describe_failure(failed[-1])}"
            )

    def _check_for_outage(self, callbacks: list[Callback]) -> None:
        """After many failures in a row, repeat a good run. If that fails, the simulator is down."""
        log, ended = self.log, self.log.ended
        streak = _improbable_streak([run.failed for run in ended])
        if not streak or self._state.remaining <= 0:
            return
        good = ended[-streak - 1]
        repeat = Run(good.x, good.theta, "repeat")
        log.add([repeat])
        while not repeat.ended:
            self._collect(callbacks)
        if repeat.failed:
            later = log.runs[log.runs.index(good) + 1 :]
            raise SimulatorDown(
                f"The simulator has stopped working: {streak} runs in a row failed, and then one "
                f"that had finished before. That one, {self._describe_failure(repeat)}",
                lost=[run for run in later if run.failed or run.status == "pending"],
            )
