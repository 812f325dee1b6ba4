"""`ask`: write the next runs to a table, for a scheduler or a person to make."""

from pathlib import Path

from jaxcalib.loop.store import Run
from jaxcalib.study import tasks
from jaxcalib.study.commands import Answer
from jaxcalib.study.folder import unused
from jaxcalib.study.runner import add_start, failures, loop_for
from jaxcalib.study.study import Study
from jaxcalib.tables.text_files import write_csv


def ask(study: Study, count: int | None, path: Path | None, robust: bool) -> Answer:
    """Hand out `count` runs; by default all the space-filling ones, and later a worker's each."""
    if path and path.exists():
        raise ValueError(f"{path} exists, and may hold results. Name a new file.")
    if path and not path.parent.is_dir():
        raise ValueError(f"The folder {path.parent} does not exist. Create it, or name another.")
    if study.axes:
        raise ValueError(
            "Series cannot be told in a table. Run calibrate, with a command that hands each run "
            "to your scheduler and waits for it, or with [simulator] dask."
        )
    if robust or study.is_robust:
        task = tasks.robust_task(study)
    else:
        task = (tasks.posterior_task if study.measured else tasks.surrogate_task)(study)
    if study.retry_failed:
        study.retry(failures(study, task))
    loop, each = loop_for(study, task), len(task.points)
    log = loop.log

    def waiting() -> list[Run]:
        return [call for run in log.pending for call in run.calls if call.status == "pending"]

    wanted = count or (0 if waiting() else study.spec.simulator.workers or 1)
    if len(waiting()) < wanted:
        log.add(loop.plan(-(-(wanted - len(waiting())) // each)))
    add_start(study, task, loop)
    runs = waiting()[:count]
    figures = {
        "runs": [{"run": run.id} | study.spec.named(run.inputs) for run in runs],
        "file": None,
    }
    if not runs:
        why = "Go on with design, calibrate or robust."
        if log.pending:
            why = "Tell the results of the runs that are out first."
        spent = "The budget is spent. " if len(log.runs) >= loop.budget else ""
        return Answer(figures, f"No runs to make now. {spent}{why}")
    path = path or unused(study.results / f"ask-{runs[0].id:05}.csv")
    blanks = [None] * len(study.outputs)
    rows = ([run.id, *study.spec.named(run.inputs).values(), *blanks] for run in runs)
    write_csv(path, ["run", *runs[0].inputs, *study.outputs], rows)
    study.store.save([Run(id=run.id, status="asked") for run in runs])
    study.export_runs()
    text = (
        f"Wrote {len(runs)} run(s) to {path}. Fill in the outputs, or NaN for a failure, then tell."
    )
    return Answer(figures | {"file": str(path)}, text)
