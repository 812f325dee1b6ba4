"""The report's sections on a design, a robust estimate, and their global surrogates."""

import jax
import numpy as np

from jaxcalib import plot
from jaxcalib.design.results import Design
from jaxcalib.loop.robust import RobustCalibration, RobustStrategy
from jaxcalib.report.page import ReportSection, embedded, worst
from jaxcalib.robust.verbs import survey
from jaxcalib.surrogate.surrogate import Surrogate


def surrogate(title: str, fitted: Surrogate, outputs: list[str]) -> ReportSection:
    """A surrogate's leave-one-out validation."""
    validation = fitted.validate()
    q2, coverage = np.ravel(validation.q2), np.ravel(validation.coverage)
    rows = [[outputs[i], f"{q2[i]:.4f}", f"{coverage[i]:.0%}"] for i in worst(-q2)]
    text = (
        f"A statistical model of {len(validation.y)} runs stands in for the simulator. Here it "
        "predicts each run from the others. Q² is 1 if it is perfect, and 0 if it is useless."
    )
    if len(rows) < len(outputs):
        text += " These are the outputs that it predicts worst."
    figures = {
        f"Each run predicted from the others: {outputs[i]}": embedded(plot.validation(fitted, i))
        for i in worst(-q2)[:2]
    }
    return ReportSection(title, [text], [["output", "Q²", "inside the 95% band"], *rows], figures)


def robust(result: RobustCalibration, strategy: RobustStrategy) -> ReportSection:
    """The robust estimate, beside the conditional minimisers."""
    estimate = result.estimate
    surveyed = survey(jax.random.key(0), result.surrogate, strategy.box, strategy.source)
    draw = plot.cost if len(strategy.box) == len(surveyed.names) == 1 else plot.minimizers
    figures = {"The estimate, beside each environment's best": embedded(draw(surveyed, estimate))}
    return ReportSection(
        "Robust parameters", [f"The objective is {estimate.objective!r}."], estimate.rows, figures
    )


def design(result: Design) -> ReportSection:
    """The planned measurements."""
    text = "Measure at these settings, which jaxcalib design also wrote to a table."
    return ReportSection("Where to measure", [f"{text} {result.score!r}."], result.rows, {})
