"""`status`: where a study stands. It changes nothing, and works while runs are being made."""

from jaxcalib.study.commands import Answer
from jaxcalib.study.study import RETRY, Study

# The text lists this many of the latest failures, and the JSON form all.
_FAILURES = 5


def status(study: Study) -> Answer:
    """The runs by status, the latest failures, and the results that there are."""
    study.check_store()
    counts, changes = study.counts(), study.store.changes()
    failed = [run for run in study.runs() if run.failed]
    files = sorted(path.name for path in study.results.glob("[!.]*.*"))
    lines = [
        f"{counts['done']} runs done, {counts['failed']} failed ({counts['timed_out']} of them "
        f"timed out), {counts['pending']} pending and {counts['asked']} asked for."
    ]
    if study.budget:
        lines[0] += f" The budget of each question is {study.budget}."
    lines += [f"Run {run.id or 'in a table'} {run.error}" for run in failed[-_FAILURES:]]
    if any(run.id for run in failed):
        lines.append(RETRY)
    if changes:
        lines.append(
            f"The stored runs are not counted, as the simulator has changed: {', '.join(changes)}."
        )
    if files:
        lines.append(f"{study.results} holds {', '.join(files)}.")
    try:
        study.check_tables()
        if study.comparable:
            study.comparison  # noqa: B018
    except ValueError as error:
        study.notes.append(f"A table cannot be read. {error}")
    figures = {
        "runs": counts,
        "budget": study.budget,
        "failures": [{"run": r.id, "status": r.status, "reason": r.error} for r in failed],
        "simulator_changes": changes,
        "folder": str(study.results),
        "files": files,
    }
    return Answer(figures, "\n".join(lines))
