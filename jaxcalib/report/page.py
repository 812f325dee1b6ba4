"""The HTML report: one file, with its figures inside it."""

import base64
import io
from collections import Counter
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jinja2
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.figure import Figure

from jaxcalib import plot
from jaxcalib.design.optimize import Design
from jaxcalib.loop.calibration import Calibration
from jaxcalib.loop.robust import RobustCalibration
from jaxcalib.plot.canvas import ACCENT, MAIN, MUTED, canvas
from jaxcalib.robust.verbs import survey
from jaxcalib.simulators.supervisor import write_whole
from jaxcalib.study import questions
from jaxcalib.study.advice import findings, headline, next_steps
from jaxcalib.study.store import Record
from jaxcalib.study.study import Study
from jaxcalib.surrogate.surrogate import Surrogate

# So many outputs, parameters and failed runs are drawn or listed. The CSV files hold them all.
_OUTPUTS, _PARAMETERS, _FAILURES = 4, 5, 50
_MARKS = {
    "given": (".", MUTED),
    "space-filling": (".", "black"),
    "targeted": (".", MAIN),
    "exploring": ("+", MAIN),
    "check": ("*", MAIN),
    "repeat": ("o", MUTED),
    "restored": ("s", MUTED),
    "failed": ("x", ACCENT),
}


class Section(NamedTuple):
    """Sentences, then a table whose first row is its header, then figures by their captions."""

    title: str
    text: list[str]
    table: list[list[str]]
    figures: dict[str, str]


def _embedded(figure: Figure) -> str:
    figure.savefig(picture := io.BytesIO(), format="png", dpi=120)
    plt.close(figure)
    return base64.b64encode(picture.getvalue()).decode()


def _worst(scores: np.ndarray) -> list[int]:
    """The few outputs of the highest `scores`, in their own order."""
    return sorted(np.argsort(-np.nan_to_num(scores), kind="stable")[:_OUTPUTS].tolist())


def _parameters(result: Calibration) -> Section:
    posterior, summary = result.posterior, result.posterior.summary()
    free = posterior.problem.prior.free
    shown = sorted(free, key=lambda name: summary[name]["sd_over_prior"])[:_PARAMETERS]
    caption = "The posterior" + " of the best known parameters" * (len(shown) < len(free))
    text = "Each value lies between the 5% and 95% columns with a probability of 90%. Where "
    text += "sd/prior is near 1, the measurements say little about it."
    figure = plot.pairs(posterior, [name for name in free if name in shown])
    return Section("Parameters", [text], summary.rows, {caption: _embedded(figure)})


def _fit(result: Calibration, outputs: list[str]) -> Section:
    posterior, figures = result.posterior, {}
    residuals = posterior.examination.residuals.reshape(-1, len(outputs))
    squares = np.nansum(residuals**2, axis=0) / np.maximum(np.isfinite(residuals).sum(axis=0), 1)
    for index in _worst(squares) if posterior.data.x.shape[1] else [0]:
        name = outputs[index] if posterior.data.x.shape[1] or len(outputs) == 1 else "all outputs"
        figure = plot.predictive(jax.random.key(0), posterior, index)
        figure.axes[0].set_ylabel(name, parse_math=False)
        figures[f"Measured and predicted: {name}"] = _embedded(figure)
    seen, noise = posterior.examination, posterior.problem.noise
    text = (
        f"The {np.isfinite(residuals).sum()} measurements miss the best fit by "
        f"{seen.misfit_size:.2f} sd, as a root mean square. "
    )
    if seen.correlated:
        text += f"Their errors are correlated along {seen.pattern.along}, as noise would not be."
    elif noise is not None and noise.prior.free:
        text += "The sd was estimated from them, so this figure does not test the model."
    else:
        text += "About 1 is right."
    return Section("Fit to the measurements", [text], [], figures)


def _surrogate(title: str, surrogate: Surrogate, outputs: list[str]) -> Section:
    found = surrogate.validate()
    q2, coverage = np.ravel(found.q2), np.ravel(found.coverage)
    rows = [[outputs[i], f"{q2[i]:.4f}", f"{coverage[i]:.0%}"] for i in _worst(-q2)]
    text = (
        f"A statistical model of {len(found.y)} runs stands in for the simulator. Here it predicts "
        "each run from the others. Q² is 1 if it does so perfectly, and 0 if it is useless."
    ) + " These are the outputs that it predicts worst." * (len(rows) < len(outputs))
    figures = {
        f"Each run predicted from the others: {outputs[i]}": _embedded(
            plot.validation(surrogate, i)
        )
        for i in _worst(-q2)[:2]
    }
    return Section(title, [text], [["output", "Q²", "inside the 95% band"], *rows], figures)


def _robust(study: Study, result: RobustCalibration) -> Section:
    found = result.estimate
    goal = questions.robust_goal(study)
    surveyed = survey(jax.random.key(0), result.surrogate, goal.box, goal.source)
    draw = plot.cost if len(goal.box) == len(surveyed.names) == 1 else plot.minimizers
    figures = {"The estimate, beside each environment's best": _embedded(draw(surveyed, found))}
    return Section(
        "Robust parameters", [f"The objective is {found.objective!r}."], found.rows, figures
    )


def _design(found: Design) -> Section:
    rows = [[str(i), *(f"{v:.5g}" for v in row)] for i, row in enumerate(found.x.tolist(), 1)]
    text = (
        f"Measure at these settings, which jaxcalib design also wrote to a table. {found.score!r}."
    )
    return Section("Where to measure", [text], [["", *found.names], *rows], {})


def _layout(study: Study, records: list[Record]) -> Figure:
    """Each varying input against the run's place in the order."""
    names = [name for name in study.spec.inputs if name not in study.spec.fixed][: 2 * _PARAMETERS]
    groups = np.array(["failed" if own.failed else own.kind for own in records])
    with canvas(len(names), 1, (6.5, 1.5), sharex=True) as (figure, grid):
        for [axes], name in zip(grid, names, strict=True):
            values = np.array([own.inputs[name] for own in records])
            for group, (mark, colour) in _MARKS.items():
                if len(rows := np.flatnonzero(groups == group)):
                    axes.plot(rows + 1, values[rows], mark, color=colour, label=group)
            axes.set_ylabel(name)
        grid[-1, 0].set_xlabel("run")
        figure.legend(handles=grid[0, 0].lines, loc="outside upper center", ncols=len(_MARKS))
    return figure


def _runs(study: Study) -> Section:
    records, inputs = study.records(), list(study.spec.inputs)
    kinds = Counter(record.kind for record in records if record.status == "done")
    failed = [record for record in records if record.failed]
    done = ", ".join(f"{count} {kind}" for kind, count in kinds.items())
    text = [f"{kinds.total()} runs finished{f' ({done})' * bool(done)}, and {len(failed)} failed."]
    text += [f"These are the last {_FAILURES} to fail."] * (len(failed) > _FAILURES)
    rows = [
        [str(own.id or "given"), *(f"{own.inputs[name]:.5g}" for name in inputs), own.reason]
        for own in failed[-_FAILURES:]
    ]
    ended = [own for own in records if own.failed or own.status == "done"]
    figures = {"The design of the runs": _embedded(_layout(study, ended))} if ended else {}
    table = rows and [["failed run", *inputs, "reason"], *rows]
    return Section("Simulator runs", text, table, figures)


def _readings(study: Study) -> list[Section]:
    study.check_tables()
    text = [reading.sentence for reading in study.readings]
    return [Section("What was read", text, [], {})] if text else []


def write_report(study: Study, results: dict[str, Any]) -> Path:
    """Write `report.html` on whichever of a calibration, a robust one and a design there are."""
    sections = []
    if calibration := results.get("calibration"):
        outputs = questions.measured_outputs(study)
        sections += [_parameters(calibration), _fit(calibration, outputs)]
        sections.append(_surrogate("The surrogate", calibration.surrogate, outputs))
    if robust := results.get("robust"):
        sections.append(_robust(study, robust))
        sections.append(_surrogate("The cost's surrogate", robust.surrogate, ["cost"]))
    if design := results.get("design"):
        if not calibration:
            outputs = questions.measured_outputs(study)
            sections.append(_surrogate("The surrogate", design["surrogate"], outputs))
        sections.append(_design(design["design"]))
    loader = jinja2.PackageLoader("jaxcalib.report", ".")
    page = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True).get_template(
        "page.html"
    )
    text = page.render(
        study=study,
        headline=headline(results),
        verdict=[finding.text for finding in findings(results)],
        sections=[*sections, _runs(study), *_readings(study)],
        steps=next_steps(study, results),
        version=version("jaxcalib"),
    )
    write_whole(path := study.results / "report.html", text)
    return path
