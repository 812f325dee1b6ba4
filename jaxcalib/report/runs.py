"""The report's section on the simulator's runs."""

from collections import Counter

import numpy as np
from matplotlib.figure import Figure

from jaxcalib.loop.store import Run
from jaxcalib.plot.canvas import ACCENT, MAIN, MUTED, canvas
from jaxcalib.report.page import ReportSection, embedded
from jaxcalib.study.spec import Spec

# This many inputs are drawn, and this many failed runs listed. runs.csv holds them all.
_INPUTS, _FAILURES = 10, 50
_MARKS = {
    "given": (".", MUTED),
    "start": ("D", MUTED),
    "space-filling": (".", "black"),
    "targeted": (".", MAIN),
    "exploring": ("+", MAIN),
    "check": ("*", MAIN),
    "repeat": ("o", MUTED),
    "restored": ("s", MUTED),
    "failed": ("x", ACCENT),
}


def _layout(ended: list[Run], names: list[str], spec: Spec) -> Figure:
    """Each named input against the run's place in the order."""
    groups = np.array(["failed" if run.failed else run.kind for run in ended])
    with canvas(len(names), 1, (6.5, min(1.5, 1 + 1 / len(names))), sharex=True) as (figure, grid):
        for [axes], name in zip(grid, names, strict=True):
            values = np.array([run.inputs[name] for run in ended])
            for group, (mark, colour) in _MARKS.items():
                if len(rows := np.flatnonzero(groups == group)):
                    axes.plot(rows + 1, values[rows], mark, color=colour, label=group)
            axes.set_ylabel(name)
            if levels := spec.levels.get(name):
                axes.set_yticks(range(len(levels)), levels)
            elif spec.inputs[name].prior.startswith("log"):
                axes.set_yscale("log")
        grid[-1, 0].set_xlabel("run")
        figure.legend(
            handles=grid[0, 0].lines, loc="outside upper center", ncols=min(len(_MARKS), 5)
        )
    return figure


def runs(made: list[Run], spec: Spec) -> ReportSection:
    """How many runs there are of each kind, where they lie, and why any failed."""
    kinds = Counter(run.kind for run in made if run.status == "done")
    failed, ended = [run for run in made if run.failed], [run for run in made if run.ended]
    by_kind = f" ({', '.join(f'{count} {kind}' for kind, count in kinds.items())})" if kinds else ""
    text = [f"{kinds.total()} runs finished{by_kind}, and {len(failed)} failed."]
    if len(failed) > _FAILURES:
        text.append(f"These are the last {_FAILURES} to fail.")
    rows, inputs = [], [name for name in spec.inputs if name not in spec.fixed][:_INPUTS]
    for run in failed[-_FAILURES:]:
        values = map(spec.named(run.inputs).get, inputs)
        cells = (value if isinstance(value, str) else f"{value:.5g}" for value in values)
        rows.append([str(run.id or "given"), *cells, run.error or ""])
    figures = {"The design of the runs": embedded(_layout(ended, inputs, spec))} if ended else {}
    table = rows and [["failed run", *inputs, "reason"], *rows]
    return ReportSection("Simulator runs", text, table, figures)
