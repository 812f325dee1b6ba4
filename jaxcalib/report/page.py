"""The HTML report: one file, with its figures inside it."""

import base64
import io
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.figure import Figure

# This many outputs are drawn or listed, of those that fit worst.
_OUTPUTS = 4


class ReportSection(NamedTuple):
    """Sentences, then a table whose first row is its header, then figures by their captions."""

    title: str
    text: list[str]
    table: list[list[str]]
    figures: dict[str, str]


def embedded(figure: Figure) -> str:
    """The figure as a page holds it. It is closed."""
    figure.savefig(picture := io.BytesIO(), format="png", dpi=120)
    plt.close(figure)
    return base64.b64encode(picture.getvalue()).decode()


def worst(scores: np.ndarray) -> list[int]:
    """The few outputs of the highest `scores`, in their own order."""
    return sorted(np.argsort(-np.nan_to_num(scores), kind="stable")[:_OUTPUTS].tolist())


def render(
    study: Path, headline: Any, verdict: list[str], sections: list[ReportSection], steps: list[str]
) -> str:
    """The page's HTML. The `headline` has a `tone` and a `text`."""
    loader = jinja2.PackageLoader("jaxcalib.report", ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    contents = {"headline": headline, "verdict": verdict, "sections": sections, "steps": steps}
    template = environment.get_template("page.html")
    return template.render(contents, study=study, version=version("jaxcalib"))
