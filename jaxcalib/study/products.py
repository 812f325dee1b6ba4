"""The files that a calibration leaves for its user: its forecast, and the best input files."""

from pathlib import Path
from typing import Any

from jaxcalib.simulators.supervisor import write_whole
from jaxcalib.study.forecast import StudyForecast
from jaxcalib.tables.text_files import write_csv


def write_forecast(forecast: StudyForecast) -> Path | None:
    """Write `forecast.csv`, if there are series or unmeasured outputs."""
    if not (forecast.series or forecast.singles):
        return None
    with forecast.study.files.writing("forecast.csv") as path:
        write_csv(path, *forecast.table())
    return path


def write_best(forecast: StudyForecast) -> list[str]:
    """Write the simulator's input files for the best parameters, and give their names.

    They go in `best`; or with several settings of the controls, in a folder there for each.
    """
    study, run, names = forecast.study, forecast.best_run, []
    if not study.spec.simulator.runnable:
        return []
    for number, x in enumerate(forecast.settings, 1):
        folder = Path("best", str(number)) if len(forecast.settings) > 1 else Path("best")
        inputs = run.inputs | dict(zip(forecast.controls, x.tolist(), strict=True))
        for name, text in study.program.input_files(inputs, study.results / folder, 1).items():
            with study.files.writing(str(folder / name)) as path:
                write_whole(path, text)
            names.append(str(path.relative_to(study.results)))
    return names


def figures(forecast: StudyForecast) -> dict[str, Any]:
    """The scores, for `--json`."""
    scores = [
        {"output": name, "window": window, **each._asdict(), "inside_band": inside}
        for name, window, each, inside in forecast.scores
    ]
    return {"scores": scores}
