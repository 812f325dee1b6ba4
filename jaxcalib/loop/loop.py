"""The one loop that spends a run budget: fill the space, then fit, propose and run."""

from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import PRNGKeyArray

from jaxcalib._util.arrays import check_count
from jaxcalib._util.callables import check_order
from jaxcalib._util.compiling import one_blas_thread
from jaxcalib._util.keys import as_key
from jaxcalib._util.limits import MAX_BATCH, MAX_RUN_NUMBERS, MAX_RUNS
from jaxcalib.data import Runs
from jaxcalib.loop.executors import pool_for
from jaxcalib.loop.goal import Goal, Stage
from jaxcalib.loop.ledger import Ledger, Run
from jaxcalib.loop.outages import PATIENCE, RunsFail, suspect_streak
from jaxcalib.loop.progress import Progress, progress_bar
from jaxcalib.problem.black_box import OutputReader
from jaxcalib.space.prior import Prior
from jaxcalib.surrogate.fit import check_runs

Callback = Callable[[Progress], object]


def check_size(budget: int, goal: Goal) -> None:
    """Refuse a budget whose outputs would be too many to hold."""
    check_count(budget * goal.outputs, "The budget × the outputs", 0, MAX_RUN_NUMBERS)


@dataclass(eq=False)
class Loop:
    """Keeps `workers()` runs going until the `budget` is spent or the goal is reached.

    The first `initial` runs fill the space. All that it knows of earlier runs is in the ledger, so
    a loop can take over from another. Runs that the goal proposes ahead wait in the `queue`.
    """

    key: PRNGKeyArray
    goal: Goal
    ledger: Ledger
    budget: int
    initial: int
    workers: Callable[[], int]
    callbacks: list[Callback] = field(default_factory=list)
    queue: list[Run] = field(default_factory=list)
    converged: bool = False

    @classmethod
    def checked(
        cls,
        key: PRNGKeyArray,
        goal: Goal,
        simulator: Callable[[np.ndarray, np.ndarray], Any],
        budget: int | None,
        runs: Runs | None,
        initial: int | None = None,
        executor: Executor | None = None,
        workers: int | None = None,
        callback: Callback | None = None,
    ) -> "Loop":
        """The loop that a user's arguments ask for."""
        check_order(simulator, "x", "theta")
        budget = check_count(budget, "budget", 2, MAX_RUNS)
        check_size(budget, goal)
        initial = check_count(goal.initial(budget) if initial is None else initial, "initial", 2)
        pool = None if executor is None else pool_for(executor)
        at_once = check_count(workers or 1, "workers")
        ledger = Ledger(
            simulator, pool, goal.sizes, at_once, OutputReader(goal.input_transform.output_names)
        )
        if runs is not None:
            ledger.add_given(check_runs(runs, goal.input_transform))
        size = (lambda: max(pool.size(), 1)) if pool and not workers else (lambda: at_once)
        return cls(as_key(key), goal, ledger, budget, initial, size, [callback] if callback else [])

    @property
    def _stage(self) -> Stage:
        return Stage(self.key, self.ledger, self.budget)

    @property
    def _errors(self) -> list[Run]:
        return [run for run in self.ledger.entries if run.error]

    def _collect(self) -> None:
        ledger = self.ledger
        for run in ledger.collect():
            progress = Progress(run, len(ledger.finished), len(self._errors), self.budget)
            for callback in self.callbacks:
                callback(progress)
        if not ledger.finished and len(ledger.ended) >= PATIENCE:
            raise self._too_few()

    def _describe(self, run: Run) -> str:
        names = self.goal.spaces[0].names + self.goal.spaces[1].names
        where = zip(names, np.append(run.x, run.theta), strict=True)
        return f"at {', '.join(f'{name} = {value:.6g}' for name, value in where)}, {run.error}"

    def _too_few(self) -> Exception:
        finished, failed = len(self.ledger.finished), self._errors
        if not failed:
            return ValueError(f"A surrogate needs at least 2 runs, and {finished} finished.")
        return RunsFail(
            f"{len(failed)} simulator runs failed and {finished} finished. The last to fail, "
            f"{self._describe(failed[-1])}"
        )

    def check_enough(self) -> None:
        """Raise unless enough runs have finished for a surrogate."""
        if len(self.ledger.finished) < 2:
            raise self._too_few()

    def _check_for_outage(self) -> None:
        """After many failures in a row, repeat a good run. If that fails, they are not to blame."""
        ledger, ended = self.ledger, self.ledger.ended
        streak = suspect_streak([bool(run.error) for run in ended])
        if not streak or self._stage.room <= 0:
            return
        good = ended[-streak - 1]
        ledger.start([repeat := Run(good.x, good.theta, "repeat")])
        while repeat in ledger.open:
            self._collect()
            ledger.start([])
        if repeat.error:
            since = ledger.entries[ledger.entries.index(good) + 1 :]
            lost = [run for run in since if run.error or run in ledger.open]
            raise RunsFail(
                f"The simulator has stopped working: {streak} runs in a row failed, and then one "
                f"that had finished before. That one, {self._describe(repeat)}",
                lost,
            )

    def _unfilled(self, least: int) -> int:
        """How many space-filling runs are still wanted."""
        ledger, prior = self.ledger, self.goal.spaces[1]
        missing = self.initial - sum(map(self.goal.fills, ledger.entries))
        if missing <= 0 and not ledger.open and len(ledger.finished) < least:
            return least
        # A surrogate would ignore a parameter that has one value in all its runs.
        theta = ledger.inputs(ledger.finished + list(ledger.open))[1]
        fixed = prior.fixed if isinstance(prior, Prior) else {}
        columns = zip(prior.names, theta.T, strict=True)
        if len(theta) and any(np.ptp(own) == 0 and name not in fixed for name, own in columns):
            return max(missing, self.initial // 2)
        return missing

    def _fill(self, count: int) -> list[Run]:
        inputs = zip(*self.goal.fill(self._stage.key(0), count), strict=True)
        return [Run(x, theta, "space-filling") for x, theta in inputs]

    def plan(self, count: int) -> list[Run]:
        """The runs to start next: `count` targeted ones, or all that must fill the space.

        There are none if the budget is spent, the goal is reached, or results must come first.
        """
        ledger, least = self.ledger, min(self.initial, self.goal.inputs + 2)
        room = self._stage.room
        if (missing := min(self._unfilled(least), room)) > 0:
            return self._fill(missing)
        count = min(count, room, MAX_BATCH)
        short = max(least, self.initial // 2) - len(ledger.finished)
        if self.converged or count <= 0:
            return []
        if ledger.open and short > 0:
            # Where a few slow runs alone hold up the first fit, an idle worker makes a spare.
            held_up = len(ledger.open) <= min(short, len(ledger.ended))
            return self._fill(1) if held_up else []
        if len(self.queue) < count:
            self.check_enough()
            with one_blas_thread():
                self.queue = self.goal.propose(self._stage, count)
        runs, self.queue = self.queue[:count], self.queue[count:]
        self.converged = not runs and not ledger.open
        return runs

    def run(self) -> str:
        """Make runs until there are no more to make, and say why."""
        while True:
            self.ledger.start(self.plan(self.workers() - len(self.ledger.open)))
            if not self.ledger.open:
                return "converged" if self.converged else "budget"
            self._collect()
            self._check_for_outage()

    def conclude(self, stopped: str) -> Any:
        """The goal's result, from the runs that have finished."""
        self.check_enough()
        with one_blas_thread():
            return self.goal.conclude(self._stage, stopped)

    def spend(self, progress: bool | None) -> Any:
        """Run and conclude. Ctrl-C concludes early, and an error carries the finished runs."""
        ledger = self.ledger
        try:
            with progress_bar(self.budget, len(ledger.entries), progress) as advance:
                self.callbacks.append(advance)
                try:
                    stopped = self.run()
                except KeyboardInterrupt:
                    ledger.close()
                    if len(ledger.finished) < 2:
                        raise
                    stopped = "interrupted"
                finally:
                    ledger.close()
            return self.conclude(stopped)
        except BaseException as error:
            error.runs = ledger.runs()  # type: ignore[attr-defined]
            error.add_note(
                f"The {len(ledger.finished)} finished runs are in this error's .runs (at a prompt, "
                "sys.last_value.runs). Pass them as runs= to go on."
            )
            raise
