"""Run the library's loop on a study: its store, and its simulator on the study's workers."""

import math
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxcalib.loop.log import RunLog, is_machine_fault
from jaxcalib.loop.loop import MAX_INITIAL_FAILURES, Loop, SimulatorDown
from jaxcalib.loop.runners import Runner
from jaxcalib.loop.store import Run
from jaxcalib.simulators.workers import Workers, start_workers
from jaxcalib.study.study import RETRY, Study, record_result
from jaxcalib.study.tasks import Task

# The default budget: this many runs for each input, which suits most simulators, and at least this.
_BUDGET_PER_INPUT, _LEAST_BUDGET = 15, 30


@dataclass(eq=False)
class StudyRunner(Runner):
    """Makes a task's runs on the `pool`. Without one, it only plans them."""

    study: Study
    task: Task
    pool: Workers | None

    def workers(self) -> int:
        size, points = self.pool.size() if self.pool else 1, len(self.task.points)
        # One more run keeps the workers busy while another waits for its last call.
        return math.ceil(size / points) + (size > 1 and points > 1)

    def submit(self, run: Run) -> Future:
        assert self.pool is not None
        return self.pool.submit(self.study.job(run))

    def record(self, run: Run, future: Future) -> None:
        if (result := future.result()).status == "refused":
            raise ValueError(result.reason)
        record_result(run, result)

    def select(self, stored: list[Run]) -> list[Run]:
        calls = self.study.given + stored if self.pool else self.study.runs()
        runs = [Run(kind=group[0].kind, parts=group) for group in self.task.groups(calls)]
        for run in runs:
            self._set_inputs(run, run.parts[0].inputs)
            self.combine(run)
        return runs

    def awaits(self, run: Run) -> bool:
        # A run that `ask` handed out ends only by `tell`, so a loop with workers leaves it.
        return run.status == "pending" if self.pool else not run.ended

    def prepare(self, run: Run) -> None:
        values = np.append(run.x, run.theta).tolist()
        inputs = dict(zip(self.task.strategy.names, values, strict=True))
        if self.pool:
            inputs = {name: self.study.program.as_given(name, v) for name, v in inputs.items()}
            self._set_inputs(run, inputs)
        for point in self.task.points:
            named = inputs | self.task.held | point
            in_order = {name: named[name] for name in self.study.spec.inputs}
            run.parts.append(Run(kind=run.kind, purpose=self.task.purpose, inputs=in_order))

    def combine(self, run: Run) -> None:
        if waiting := [call.status for call in run.parts if not call.ended]:
            run.status = "asked" if "asked" in waiting else "pending"
        elif failed := [call for call in run.parts if call.outputs is None]:
            run.fail(failed[0].error)
        else:
            rows = [
                [(call.outputs or {})[name] for name in self.task.outputs] for call in run.parts
            ]
            if np.isfinite(y := np.asarray(self.task.combine(np.array(rows)))).all():
                run.succeed(y)
            else:
                run.fail(f"returned {y}")

    def _set_inputs(self, run: Run, inputs: dict[str, float]) -> None:
        strategy = self.task.strategy
        values = np.array([inputs[name] for name in strategy.names])
        run.x, run.theta = np.split(values, [strategy.sizes[0]])


def _budget(study: Study, task: Task) -> int:
    """In the loop's runs, each of which may take several simulator calls."""
    default = max(_LEAST_BUDGET, _BUDGET_PER_INPUT * task.strategy.dimension)
    return study.budget // len(task.points) if study.budget else default


def _check_budget(study: Study, task: Task) -> None:
    each, least = len(task.points), task.strategy.fewest_runs
    task.strategy.check_budget(_budget(study, task))
    if each > 1 and _budget(study, task) < least:
        raise ValueError(
            f"One cost takes {each} runs, one for each field point, so a budget of {study.budget} "
            f"is too small. Give at least {least * each}, and better {10 * least * each}."
        )


def loop_for(study: Study, task: Task, pool: Workers | None = None) -> Loop:
    """The loop over the study's runs so far. Without a `pool` it can plan, but not run."""
    strategy, budget = task.strategy, _budget(study, task)
    log = RunLog(study.store, StudyRunner(study, task, pool), strategy.sizes)
    return Loop(jax.random.key(study.seed), strategy, log, budget, strategy.initial_size(budget))


def failures(study: Study, task: Task) -> list[Run]:
    """The task's stored runs that have failed."""
    return [r for r in study.runs() if r.id and r.purpose in ("", task.purpose) and r.failed]


def _failures_to_retry(study: Study, task: Task) -> list[Run]:
    """Those that the machine caused; or all, if a loop gave up before any run had worked."""
    failed, stored = failures(study, task), [run for run in study.runs() if run.id]
    worked = any(run.status == "done" for run in stored)
    broken = not worked and len(failed) >= min(len(stored), MAX_INITIAL_FAILURES)
    return [run for run in failed if study.retry_failed or broken or is_machine_fault(run.error)]


def _spend_budget(study: Study, task: Task) -> tuple[Loop, str]:
    section = study.spec.simulator
    try:
        # The log closes after the workers have stopped, so it stores every result that they gave.
        with ExitStack() as after, start_workers(study.stop, section.workers, section.dask) as pool:
            loop = loop_for(study, task, pool)
            after.callback(loop.log.close)
            stopped = loop.run()
        loop.check_enough()
        return loop, stopped
    except SimulatorDown as error:
        lost = {call.id for run in error.lost for call in run.calls}
        study.retry([run for run in failures(study, task) if run.id in lost])
        mend = "Once it works, run again: those runs are then made again." if lost else RETRY
        raise RuntimeError(f"{error}\n{mend}") from error
    finally:
        study.export_runs()


def solve(study: Study, task: Task, run: bool = True) -> Any:
    """The task's result, after making the runs that the budget allows, if any may be `run`."""
    if not (run and study.spec.simulator.runnable):
        loop = loop_for(study, task)
        if (finished := len(loop.log.finished)) < 2:
            raise ValueError(
                f"{study.path} has {finished} finished run(s) to work from. List tables in [runs] "
                "files, give [simulator] a command, or use ask and tell."
            )
        loop.budget = finished
        return loop.conclude("given")
    study.program.check()
    _check_budget(study, task)
    study.retry(_failures_to_retry(study, task))
    loop, stopped = _spend_budget(study, task)
    study.check_unchanged()
    return loop.conclude(stopped)
