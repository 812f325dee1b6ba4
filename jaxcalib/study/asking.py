"""`ask`: write the next runs to a table, for a scheduler or a person to make."""

from pathlib import Path

from jaxcalib.simulators.jobs import Result
from jaxcalib.study import questions
from jaxcalib.study.answer import Answer
from jaxcalib.study.driver import failures, loop_for
from jaxcalib.study.results import unused
from jaxcalib.study.store import Record
from jaxcalib.study.study import Study
from jaxcalib.study.views import StoredLedger
from jaxcalib.tables.text_files import write_csv


def ask(study: Study, count: int | None, path: Path | None, robust: bool) -> Answer:
    """Hand out `count` runs; by default all the space-filling ones, and later a worker's each."""
    if path and path.exists():
        raise ValueError(f"{path} exists, and may hold results. Name a new file.")
    if path and not path.parent.is_dir():
        raise ValueError(f"The folder {path.parent} does not exist. Create it, or name another.")
    if robust or study.is_robust:
        view = questions.robust_view(study)
    else:
        view = (questions.posterior_view if study.measured else questions.surrogate_view)(study)
    if study.retry_failed:
        study.retry(failures(study, view))
    loop, each = loop_for(study, view), len(view.points)
    ledger = loop.ledger
    assert isinstance(ledger, StoredLedger)

    def waiting() -> list[Record]:
        return [r for run in ledger.open for r in ledger.records[run] if r.status == "pending"]

    wanted = count or (0 if waiting() else study.spec.simulator.workers or 1)
    if len(waiting()) < wanted:
        ledger.start(loop.plan(-(-(wanted - len(waiting())) // each)))
    runs = waiting()[:count]
    figures = {"runs": [{"run": record.id} | record.inputs for record in runs], "file": None}
    if not runs:
        why = (
            "Tell the results of the runs that are out first."
            if ledger.open
            else "Go on with design, calibrate or robust."
        )
        spent = "The budget is spent. " if len(ledger.entries) >= loop.budget else ""
        return Answer(figures, f"No runs to make now. {spent}{why}")
    path = path or unused(study.results / f"ask-{runs[0].id:05}.csv")
    rows = ([record.id, *record.inputs.values(), *[None] * len(study.outputs)] for record in runs)
    write_csv(path, ["run", *runs[0].inputs, *study.outputs], rows)
    study.store.update({record.id: Result("asked") for record in runs})
    study.export_runs()
    text = (
        f"Wrote {len(runs)} run(s) to {path}. Fill in the outputs, or NaN for a failure, then tell."
    )
    return Answer(figures | {"file": str(path)}, text)
