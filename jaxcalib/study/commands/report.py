"""`report`: write the HTML report, as the commands that compute also do when they end."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxcalib._util.compiling import one_blas_thread
from jaxcalib._util.text import columns, listed
from jaxcalib.loop.series import spell_places
from jaxcalib.report import calibration, methods, page, runs, series
from jaxcalib.simulators.supervisor import write_whole
from jaxcalib.study import advice, kept, problem, products, tasks
from jaxcalib.study.commands import Answer
from jaxcalib.study.forecast import StudyForecast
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


def _calibration_sections(forecast: StudyForecast, best: list[str]) -> list[page.ReportSection]:
    return [
        calibration.parameters(forecast),
        calibration.fit(forecast),
        *series.unmeasured(forecast),
        calibration.best_run(forecast, best),
        series.effects(forecast),
        calibration.surrogate(forecast),
    ]


def _simulator_read(study: Study) -> Iterator[str]:
    """What each run's files give."""
    if not study.spec.simulator.runnable:
        return
    files, tables = study.program.result_files, next(iter(study.witnesses()), [])
    usual = "the function's result" if files.function else "the printed output"
    main = files.output_file if files.required and not files.function else usual
    for source, table in zip(files.series, tables, strict=False):
        first, last = spell_places(table.axis.values[[0, -1]], table.axis.kind)
        yield (
            f"Read {source.file or main} (each run): series {listed(table.names)}; in the first "
            f"run {len(table.axis.values):,} steps of {table.heading!r}, from {first} to {last}."
        )
    names = defaultdict(list, {main: list(files.outputs)})
    for name, marker in files.markers.items():
        names[marker.file or ("the printed output" if files.function else main)].append(name)
    for instructions in files.instructions:
        names[instructions.file] += instructions.names
    yield from (f"Read {file} (each run): {listed(own)}." for file, own in names.items() if own)


def _write(
    path: Path, study: Study, results: dict[str, Any], sections: list[page.ReportSection]
) -> None:
    """Write the page, which starts with the calibration's `sections`."""
    if robust := results.get("robust"):
        sections.append(methods.robust(robust, tasks.robust_strategy(study)))
        sections.append(methods.surrogate("The cost's surrogate", robust.surrogate, ["cost"]))
    if design := results.get("design"):
        if "calibration" not in results and "surrogate" in design:
            outputs = [output.name for output in problem.measured_outputs(study)]
            sections.append(methods.surrogate("The surrogate", design["surrogate"], outputs))
        sections.append(methods.design(design["design"]))
    sections.append(runs.runs(study.runs(), study.spec))
    study.check_tables()
    if sentences := [*(reading.sentence for reading in study.readings), *_simulator_read(study)]:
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
    sections = []
    if "calibration" in results:
        forecast = StudyForecast(study, results["calibration"])
        with one_blas_thread():
            table, best = products.write_forecast(forecast), products.write_best(forecast)
            sections = _calibration_sections(forecast, best)
        figures |= products.figures(forecast) | {"forecast": table and str(table)}
        figures["best_files"] = [str(study.results / name) for name in best]
        if "parameters" in figures and forecast.series:
            text += f"\n\n{columns(series.scores(forecast))}"
    with study.files.writing("report.html") as path:
        _write(path, study, results, sections)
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
