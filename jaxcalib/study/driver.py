"""Run the library's loop on a study's stored runs."""

from contextlib import ExitStack
from typing import Any

from jaxcalib.keys import seeded
from jaxcalib.loop.loop import Loop
from jaxcalib.loop.progress import progress_bar
from jaxcalib.study.study import Study
from jaxcalib.study.views import StoredLedger, View
from jaxcalib.study.workers import Workers, workers_for


def loop_for(study: Study, view: View, workers: Workers | None = None) -> Loop:
    """The loop over the study's runs so far. Without `workers` it can plan, but not run."""
    each, least = len(view.points), view.goal.inputs + 2
    budget = study.budget // each if study.budget else max(30, 15 * view.goal.inputs)
    if workers and budget < min(least, 2 if each == 1 else least):
        raise ValueError(
            f"One cost takes {each} runs, one for each field point, so a budget of {study.budget} "
            f"is too small. Give at least {least * each}, and better {10 * least * each}."
        )
    ledger = StoredLedger(study, view, workers and workers.submit)
    count = -(-workers.size // each) if workers else 1
    return Loop(seeded(study.seed), view.goal, ledger, budget, view.goal.initial(budget), count)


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
    with ExitStack() as stack:
        stack.callback(study.export_runs)
        loop = loop_for(study, view, stack.enter_context(workers_for(study)))
        done = len(loop.ledger.entries) - len(loop.ledger.open)
        loop.callbacks.append(stack.enter_context(progress_bar(loop.budget, done, None)))
        stopped = loop.run()
    return loop.conclude(stopped)
