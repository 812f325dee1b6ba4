"""`report`: write the HTML report, as the commands that compute also do when they end."""

from pathlib import Path
from typing import Any

from jaxcalib.report import page
from jaxcalib.simulators.supervisor import write_whole
from jaxcalib.study import advice, kept, problem, tasks
from jaxcalib.study.commands import Answer
from jaxcalib.study.runner import solve
from jaxcalib.study.study import RETRY, Study

_TASKS = {"calibration": tasks.posterior_task, "robust": tasks.robust_task}


def solve_and_keep(study: Study, name: str, run: bool = True) -> Any:
    """The `"calibration"` or the `"robust"` result, which is saved for later reports."""
    kept.keep(study, name, result := solve(study, _TASKS[name], run))
    return result


def _current(study: Study, known: dict[str, Any]) -> dict[str, Any]:
    """The `known` results, and the kept ones that still hold."""
    results = {name: known.get(name) or kept.current(study, name) for name in ("design", *_TASKS)}
    return {name: result for name, result in results.items() if result is not None}


def _write(path: Path, study: Study, results: dict[str, Any]) -> None:
    sections = []
    if calibration := results.get("calibration"):
        outputs = [output.name for output in problem.measured_outputs(study)]
        sections += [page.parameters(calibration), page.fit(calibration, outputs)]
        sections.append(page.surrogate("The surrogate", calibration.surrogate, outputs))
    if robust := results.get("robust"):
        sections.append(page.robust(robust, tasks.robust_strategy(study)))
        sections.append(page.surrogate("The cost's surrogate", robust.surrogate, ["cost"]))
    if design := results.get("design"):
        if not calibration:
            outputs = [output.name for output in problem.measured_outputs(study)]
            sections.append(page.surrogate("The surrogate", design["surrogate"], outputs))
        sections.append(page.design(design["design"]))
    sections.append(page.runs(study.runs(), list(study.spec.inputs), study.spec.fixed))
    study.check_tables()
    if sentences := [reading.sentence for reading in study.readings]:
        sections.append(page.ReportSection("What was read", sentences, [], {}))
    verdict = [finding.text for finding in advice.findings(results)]
    headline, steps = advice.headline(results), advice.next_steps(study, results)
    write_whole(path, page.render(study.path, headline, verdict, sections, steps))


def with_report(
    study: Study, results: dict[str, Any], figures: dict[str, Any], text: str
) -> Answer:
    """A command's answer, after writing the report of its `results` and of the kept ones."""
    study.export_runs()
    results = _current(study, results)
    if "design" not in results and kept.was_kept(study, "design"):
        study.notes.append("The report leaves out the last design, which is outdated or damaged.")
    with study.files.writing("report.html") as path:
        _write(path, study, results)
    if failed := sum(run.failed for run in study.store.runs()):
        study.notes.append(f"{failed} run(s) failed, and jaxcalib status says why. {RETRY}")
    figures |= {"runs": study.counts(), "folder": str(study.results), "report": str(path)}
    return Answer(figures, f"{text}\n\nThe report is {path}".lstrip("\n"))


def report(study: Study) -> Answer:
    """Write the report of the runs so far, without making any."""
    results = _current(study, {})
    possible = {"robust": bool(study.varying("environment")), "calibration": study.comparable}
    for name in possible:
        outdated = name not in results and kept.was_kept(study, name)
        if outdated and possible[name] and kept.finished_runs(study, name) >= 2:
            results[name] = solve_and_keep(study, name, run=False)
    for name, usual in ("robust", study.is_robust), ("calibration", study.comparable):
        if usual and not results.keys() & _TASKS and kept.finished_runs(study, name) >= 2:
            results[name] = solve_and_keep(study, name, run=False)
    return with_report(study, results, {}, "")
