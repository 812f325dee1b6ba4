"""Run the library's loop on a study's stored runs."""

import math
from contextlib import ExitStack
from typing import Any

import jax

from jaxcalib.loop.loop import Loop, check_size
from jaxcalib.loop.outages import PATIENCE, RunsFail, is_outside
from jaxcalib.loop.progress import progress_bar
from jaxcalib.study.store import Record
from jaxcalib.study.study import RETRY, Study
from jaxcalib.study.views import StoredLedger, View
from jaxcalib.study.workers import Workers, workers_for


def _budget(study: Study, view: View) -> int:
    """In the loop's runs, each of which may take several of the simulator's."""
    return study.budget // len(view.points) if study.budget else max(30, 15 * view.goal.inputs)


def _check_budget(study: Study, view: View) -> None:
    each, least = len(view.points), view.goal.inputs + 2
    check_size(_budget(study, view), view.goal)
    if each > 1 and _budget(study, view) < least:
        raise ValueError(
            f"One cost takes {each} runs, one for each field point, so a budget of {study.budget} "
            f"is too small. Give at least {least * each}, and better {10 * least * each}."
        )


def _at_once(workers: int, view: View) -> int:
    """How many of the loop's runs keep the workers busy, also while a group waits for its last."""
    groups = math.ceil(workers / len(view.points))
    return groups + 1 if workers > 1 and len(view.points) > 1 else groups


def loop_for(study: Study, view: View, workers: Workers | None = None) -> Loop:
    """The loop over the study's runs so far. Without `workers` it can plan, but not run."""
    ledger, budget = StoredLedger(study, view, workers and workers.submit), _budget(study, view)
    at_once = (lambda: _at_once(workers.size(), view)) if workers else (lambda: 1)
    return Loop(
        jax.random.key(study.seed), view.goal, ledger, budget, view.goal.initial(budget), at_once
    )


def failures(study: Study, view: View) -> list[Record]:
    """The stored runs of the view that have failed."""
    stored = (own for own in study.records() if own.id and own.purpose in ("", view.purpose))
    return [own for own in stored if own.failed]


def _blameless(study: Study, view: View) -> list[Record]:
    """The failures that do not count: all of them, if a loop gave up before any run had worked."""
    failed, stored = failures(study, view), [own for own in study.records() if own.id]
    worked = any(own.status == "done" for own in stored)
    broken = not worked and len(failed) >= min(len(stored), PATIENCE)
    return [own for own in failed if broken or is_outside(own.reason)]


def _run(study: Study, view: View) -> tuple[Loop, str]:
    try:
        with ExitStack() as stack:
            loop = loop_for(study, view, stack.enter_context(workers_for(study)))
            done = len(loop.ledger.entries) - len(loop.ledger.open)
            loop.callbacks.append(stack.enter_context(progress_bar(loop.budget, done, None)))
            stopped = loop.run()
        loop.check_enough()
        return loop, stopped
    except RunsFail as error:
        assert isinstance(loop.ledger, StoredLedger)
        lost = {own.id for run in error.blameless for own in loop.ledger.records[run]}
        study.retry(own for own in failures(study, view) if own.id in lost)
        mend = "Once it works, run again: those runs are then made again." if lost else RETRY
        raise RuntimeError(f"{error}\n{mend}") from error
    finally:
        study.export_runs()


def drive(study: Study, view: View, run: bool = True) -> Any:
    """The view's result, after making the runs that the budget allows, if any may be `run`."""
    if not (run and study.spec.simulator.runnable):
        loop = loop_for(study, view)
        if len(loop.ledger.finished) < 2:
            raise ValueError(
                f"{study.path} has {len(loop.ledger.finished)} finished run(s) to work from. List "
                "tables in [runs] files, give [simulator] a command, or use ask and tell."
            )
        loop.budget = len(loop.ledger.finished)
        return loop.conclude("given")
    study.program.check()
    _check_budget(study, view)
    study.retry(failures(study, view) if study.retry_failed else _blameless(study, view))
    loop, stopped = _run(study, view)
    study.check_unchanged()
    return loop.conclude(stopped)
