"""`status`: where a study stands. It changes nothing, and works while runs are being made."""

from jaxcalib.study.answer import Answer
from jaxcalib.study.study import Study


def status(study: Study) -> Answer:
    """The runs by status, the latest failures, and the results that there are."""
    counts, changes = study.counts(), study.store.changes()
    failed = [record for record in study.records() if record.failed]
    files = sorted(path.name for path in study.results.glob("[!.]*.*"))
    lines = [
        f"{counts['done']} runs done, {counts['failed']} failed ({counts['timed_out']} of them "
        f"timed out), {counts['pending']} pending and {counts['asked']} asked for."
        + f" The budget of each question is {study.budget}."
        * bool(study.budget)
    ]
    lines += [f"Run {record.id or 'in a table'} {record.reason}" for record in failed[-5:]]
    if changes:
        lines.append(
            f"The stored runs are not counted, as the simulator has changed: {', '.join(changes)}."
        )
    lines += [f"{study.results} holds {', '.join(files)}."] * bool(files)
    figures = {
        "runs": counts,
        "budget": study.budget,
        "failures": [{"run": r.id, "status": r.status, "reason": r.reason} for r in failed],
        "simulator_changes": changes,
        "folder": str(study.results),
        "files": files,
    }
    return Answer(figures, "\n".join(lines))
