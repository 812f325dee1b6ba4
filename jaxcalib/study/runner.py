"""Run the library's loop on a study: its store, and its simulator on the study's workers."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxcalib.loop.log import RunLog, is_machine_fault
from jaxcalib.loop.loop import MAX_INITIAL_FAILURES, Loop, SimulatorDown
from jaxcalib.loop.progress import ProgressLines
from jaxcalib.loop.runners import Runner
from jaxcalib.loop.store import Run
from jaxcalib.simulators.copies import delete_spares
from jaxcalib.simulators.jobs import prune
from jaxcalib.simulators.workers import Workers, start_workers
from jaxcalib.study import problem
from jaxcalib.study.sampling import NotCovered
from jaxcalib.study.study import RETRY, WITNESSES, Study, record_result
from jaxcalib.study.tasks import Task, trial_task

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
        if self.task.jacobian and run.status == "done":
            try:
                self.task.jacobian.entries(run)
            except NotCovered as error:
                run.outputs = None
                run.fail(str(error))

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
        for name, value in inputs.items():
            if self.pool or self.study.spec.inputs[name].discrete:
                inputs[name] = self.study.program.as_given(name, value)
        self._set_inputs(run, inputs)
        for point in self.task.points:
            named = inputs | self.task.held | point
            in_order = {name: named[name] for name in self.study.spec.inputs}
            run.parts.append(Run(kind=run.kind, purpose=self.task.purpose, inputs=in_order))

    def combine(self, run: Run) -> None:
        if self.pool and self.study.spec.simulator.prune:
            for call in (call for call in run.parts if call.id and call.status == "done"):
                prune(self.study.folder_of(call))
        if waiting := [call.status for call in run.parts if not call.ended]:
            run.status = "asked" if "asked" in waiting else "pending"
        elif failed := [call for call in run.parts if call.outputs is None]:
            run.fail(failed[0].error)
        else:
            try:
                rows = list(map(self.task.sample, run.parts))
            except NotCovered as error:
                run.fail(str(error))
                return
            if np.isfinite(y := np.asarray(self.task.combine(np.array(rows)))).all():
                run.succeed(y, self.task.jacobian(run.parts[0]) if self.task.jacobian else None)
            else:
                run.fail(f"returned {y}")

    def _set_inputs(self, run: Run, inputs: dict[str, float]) -> None:
        strategy = self.task.strategy
        values = np.array([inputs[name] for name in strategy.names])
        run.x, run.theta = np.split(values, [strategy.sizes[0]])


def default_budget(inputs: int) -> int:
    """The budget of a study that sets none, and has this many `inputs` that vary."""
    return max(_LEAST_BUDGET, _BUDGET_PER_INPUT * inputs)


def _budget(study: Study, task: Task) -> int:
    """In the loop's runs, each of which may take several simulator calls."""
    return (
        study.budget // len(task.points)
        if study.budget
        else default_budget(task.strategy.dimension)
    )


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


def add_start(study: Study, task: Task, loop: Loop) -> None:
    """Plan a run at the start values, unless there has been one. Others are at their medians."""
    parameters, log = study.spec.parameters, loop.log
    starts = {name: v.start for name, v in parameters.items() if v.start is not None}
    if not starts or task.purpose != "posterior" or len(log.runs) >= loop.budget:
        return
    values = problem.medians(study, "parameters") | starts
    theta = np.array([values[name] for name in study.varying("parameters")])
    as_given = [study.program.as_given(name, values[name]) for name in study.varying("parameters")]
    if not any(run.theta.tolist() in (as_given, theta.tolist()) for run in log.runs):
        x = np.array(list(problem.medians(study, "controls").values()))
        measured = len(x) and study.comparable
        log.add([Run(study.comparison.fitted.x[0] if measured else x, theta, "start")])


def failures(study: Study, task: Task) -> list[Run]:
    """The task's stored runs that have failed."""
    return [r for r in study.runs() if r.id and r.purpose in ("", task.purpose) and r.failed]


def _failures_to_retry(study: Study, task: Task) -> list[Run]:
    """Those that the machine caused; or all, if a loop gave up before any run had worked."""
    failed, stored = failures(study, task), [run for run in study.runs() if run.id]
    worked = any(run.status == "done" for run in stored)
    broken = not worked and len(failed) >= min(len(stored), MAX_INITIAL_FAILURES)
    return [run for run in failed if study.retry_failed or broken or is_machine_fault(run.error)]


@contextmanager
def _running(study: Study, task: Task) -> Iterator[Loop]:
    """The task's loop on the study's workers."""
    section = study.spec.simulator
    study.retry(_failures_to_retry(study, task))
    try:
        # The log closes after the workers have stopped, so it stores every result that they gave.
        with ExitStack() as after, start_workers(study.stop, section.workers, section.dask) as pool:
            loop = loop_for(study, task, pool)
            after.callback(loop.log.close)
            add_start(study, task, loop)
            yield loop
    except SimulatorDown as error:
        lost = {call.id for run in error.lost for call in run.calls}
        study.retry([run for run in failures(study, task) if run.id in lost])
        mend = "Once it works, run again: those runs are then made again." if lost else RETRY
        mend = f"Each run's files and logs are in {study.results / 'runs'}. {mend}"
        raise RuntimeError(f"{error}\n{mend}") from error
    finally:
        delete_spares(study.results)
        study.export_runs()


def _shows_series(study: Study, finished: int) -> bool:
    """Whether the runs so far are enough to match the measurements with, or to refuse them."""
    try:
        return finished > 0 and bool(study.compared()) and finished > 1
    except NotCovered:
        return finished >= WITNESSES  # One run may have stopped early by chance.


def _make_trial_runs(study: Study, lines: ProgressLines) -> None:
    """Make the first few space-filling runs, until their series are known."""
    if not study.axes or len(study.witnesses()) >= WITNESSES or not study.measured:
        return
    with _running(study, trial_task(study)) as loop:
        while not _shows_series(study, len(loop.log.finished)):
            loop.fill_space(lines)
    study.stop.unlink()
    study.retry_failed = False


def solve(study: Study, task_of: Callable[[Study], Task], run: bool = True) -> Any:
    """The task's result, after making the runs that the budget allows, if any may be `run`."""
    if not (run and study.spec.simulator.runnable):
        loop = loop_for(study, task_of(study))
        if (finished := len(loop.log.finished)) < 2:
            raise ValueError(
                f"{study.path} has {finished} finished run(s) to work from. List tables in [runs] "
                "files, give [simulator] a command, or use ask and tell."
            )
        loop.budget = finished
        return loop.conclude("given")
    study.program.check()
    _make_trial_runs(study, lines := ProgressLines())
    _check_budget(study, task := task_of(study))
    with _running(study, task) as loop:
        stopped = loop.run(lines)
        loop.check_enough()
    study.check_unchanged()
    short = [run for run in loop.log.failed if all(call.status == "done" for call in run.parts)]
    if short and study.axes:
        study.notes.append(f"{len(short)} run(s) count as failed: the last {short[-1].error}.")
    return loop.conclude(stopped)
