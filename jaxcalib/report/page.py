"""The HTML report: one file, with its figures inside it."""

import base64
import io
from collections import Counter
from collections.abc import Collection
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jinja2
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.figure import Figure

from jaxcalib import plot
from jaxcalib.design.results import Design
from jaxcalib.loop.calibration import Calibration
from jaxcalib.loop.robust import RobustCalibration, RobustStrategy
from jaxcalib.loop.store import Run
from jaxcalib.plot.canvas import ACCENT, MAIN, MUTED, canvas
from jaxcalib.robust.verbs import survey
from jaxcalib.surrogate.surrogate import Surrogate

# This many outputs, parameters and failed runs are drawn or listed. The CSV files hold them all.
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


class ReportSection(NamedTuple):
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


def parameters(result: Calibration) -> ReportSection:
    """The posterior's summary and its pairs plot."""
    posterior, summary = result.posterior, result.posterior.summary()
    free = posterior.problem.prior.free
    shown = sorted(free, key=lambda name: summary[name]["sd_over_prior"])[:_PARAMETERS]
    caption = (
        "The posterior of the best known parameters" if len(shown) < len(free) else "The posterior"
    )
    text = "Each value lies between the 5% and 95% columns with a probability of 90%. Where "
    text += "sd/prior is near 1, the measurements say little about it."
    figure = plot.pairs(posterior, [name for name in free if name in shown])
    return ReportSection("Parameters", [text], summary.rows, {caption: _embedded(figure)})


def fit(result: Calibration, outputs: list[str]) -> ReportSection:
    """The predictions beside the measurements, for the outputs that fit worst."""
    posterior, figures = result.posterior, {}
    residuals = posterior.examination.residuals.reshape(-1, len(outputs))
    squares = np.nansum(residuals**2, axis=0) / np.maximum(np.isfinite(residuals).sum(axis=0), 1)
    for index in _worst(squares) if posterior.data.x.shape[1] else [0]:
        name = outputs[index] if posterior.data.x.shape[1] or len(outputs) == 1 else "all outputs"
        figure = plot.predictive(jax.random.key(0), posterior, index)
        figure.axes[0].set_ylabel(name, parse_math=False)
        figures[f"Measured and predicted: {name}"] = _embedded(figure)
    checks, noise = posterior.examination, posterior.problem.noise
    text = (
        f"The {np.isfinite(residuals).sum()} measurements miss the best fit by "
        f"{checks.misfit_size:.2f} sd, as a root mean square. "
    )
    if checks.correlated:
        text += f"Their errors are correlated along {checks.pattern.along}, as noise would not be."
    elif checks.misshapen:
        text += "They do not scatter as the stated errors would."
    elif noise is not None and noise.prior.free:
        text += "The sd was estimated from them, so this figure does not test the model."
    else:
        text += "About 1 is right."
    return ReportSection("Fit to the measurements", [text], [], figures)


def surrogate(title: str, fitted: Surrogate, outputs: list[str]) -> ReportSection:
    """A surrogate's leave-one-out validation."""
    validation = fitted.validate()
    q2, coverage = np.ravel(validation.q2), np.ravel(validation.coverage)
    rows = [[outputs[i], f"{q2[i]:.4f}", f"{coverage[i]:.0%}"] for i in _worst(-q2)]
    text = (
        f"A statistical model of {len(validation.y)} runs stands in for the simulator. Here it "
        "predicts each run from the others. Q² is 1 if it is perfect, and 0 if it is useless."
    )
    if len(rows) < len(outputs):
        text += " These are the outputs that it predicts worst."
    figures = {
        f"Each run predicted from the others: {outputs[i]}": _embedded(plot.validation(fitted, i))
        for i in _worst(-q2)[:2]
    }
    return ReportSection(title, [text], [["output", "Q²", "inside the 95% band"], *rows], figures)


def robust(result: RobustCalibration, strategy: RobustStrategy) -> ReportSection:
    """The robust estimate, beside the conditional minimisers."""
    estimate = result.estimate
    surveyed = survey(jax.random.key(0), result.surrogate, strategy.box, strategy.source)
    draw = plot.cost if len(strategy.box) == len(surveyed.names) == 1 else plot.minimizers
    figures = {"The estimate, beside each environment's best": _embedded(draw(surveyed, estimate))}
    return ReportSection(
        "Robust parameters", [f"The objective is {estimate.objective!r}."], estimate.rows, figures
    )


def design(result: Design) -> ReportSection:
    """The planned measurements."""
    text = "Measure at these settings, which jaxcalib design also wrote to a table."
    return ReportSection("Where to measure", [f"{text} {result.score!r}."], result.rows, {})


def _layout(ended: list[Run], names: list[str]) -> Figure:
    """Each named input against the run's place in the order."""
    groups = np.array(["failed" if run.failed else run.kind for run in ended])
    with canvas(len(names), 1, (6.5, 1.5), sharex=True) as (figure, grid):
        for [axes], name in zip(grid, names, strict=True):
            values = np.array([run.inputs[name] for run in ended])
            for group, (mark, colour) in _MARKS.items():
                if len(rows := np.flatnonzero(groups == group)):
                    axes.plot(rows + 1, values[rows], mark, color=colour, label=group)
            axes.set_ylabel(name)
        grid[-1, 0].set_xlabel("run")
        figure.legend(handles=grid[0, 0].lines, loc="outside upper center", ncols=len(_MARKS))
    return figure


def runs(made: list[Run], inputs: list[str], fixed: Collection[str]) -> ReportSection:
    """How many runs there are of each kind, where they lie, and why any failed."""
    kinds = Counter(run.kind for run in made if run.status == "done")
    failed, ended = [run for run in made if run.failed], [run for run in made if run.ended]
    by_kind = f" ({', '.join(f'{count} {kind}' for kind, count in kinds.items())})" if kinds else ""
    text = [f"{kinds.total()} runs finished{by_kind}, and {len(failed)} failed."]
    if len(failed) > _FAILURES:
        text.append(f"These are the last {_FAILURES} to fail.")
    rows = [
        [str(run.id or "given"), *(f"{run.inputs[name]:.5g}" for name in inputs), run.error or ""]
        for run in failed[-_FAILURES:]
    ]
    varying = [name for name in inputs if name not in fixed][: 2 * _PARAMETERS]
    figures = {"The design of the runs": _embedded(_layout(ended, varying))} if ended else {}
    table = rows and [["failed run", *inputs, "reason"], *rows]
    return ReportSection("Simulator runs", text, table, figures)


def render(
    study: Path, headline: Any, verdict: list[str], sections: list[ReportSection], steps: list[str]
) -> str:
    """The page's HTML. The `headline` has a `tone` and a `text`."""
    loader = jinja2.PackageLoader("jaxcalib.report", ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    contents = {"headline": headline, "verdict": verdict, "sections": sections, "steps": steps}
    template = environment.get_template("page.html")
    return template.render(contents, study=study, version=version("jaxcalib"))
