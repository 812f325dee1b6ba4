"""The report's sections on predictions: the scores, a panel for each series, and the effects."""

import matplotlib.dates
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxcalib._util.text import to_precision
from jaxcalib.loop.series import spell_places
from jaxcalib.plot.canvas import ACCENT, MAIN, MUTED, canvas
from jaxcalib.report.page import ReportSection, embedded
from jaxcalib.study.forecast import Effect, OutputForecast, StudyForecast

# This many series get a panel, and this many single values a row. forecast.csv holds them all.
_PANELS, _ROWS = 48, 40
# The effects along the axis are drawn for this many series, and this many parameters in each.
_EFFECT_PANELS, _EFFECT_LINES = 4, 6
# An output is named for a parameter if it moves by this share of the one that moves most.
_NOTABLE, _NAMED = 0.1, 4
_HELD_OUT = "#2e7d4f"
# An axis whose measured places span this factor, and crowd at its start, is drawn in logs.
_LOG_SPAN, _CROWDED = 100.0, 0.1


def _number(value: float, form: str) -> str:
    return "–" if np.isnan(value) else format(value, form)


def scores(forecast: StudyForecast) -> list[list[str]]:
    """The table of RMSE, NSE and KGE."""
    rows = [["output", "window", "values", "RMSE", "NSE", "KGE", "in the 95% band"]]
    for name, window, (count, rmse, nse, kge), inside in forecast.scores:
        figures = (_number(*each) for each in [(nse, ".3f"), (kge, ".3f"), (inside, ".0%")])
        rows.append([name, window, f"{count:,}", f"{rmse:.3g}", *figures])
    if not forecast.series:
        rows = [[row[0], *row[2:-1]] for row in rows]
    return rows if len(rows) > 1 else []


def _label_axis(axes: Axes, each: OutputForecast) -> None:
    at = each.fitted.at
    if each.axis.kind != "numbers":
        axes.xaxis.set_major_locator(locator := matplotlib.dates.AutoDateLocator())
        axes.xaxis.set_major_formatter(matplotlib.dates.ConciseDateFormatter(locator))
    elif len(at) and 0 < _LOG_SPAN * at.min() < at.max() and np.median(at) < _CROWDED * at.max():
        axes.set_xscale("log")
        axes.set_xlim(at.min() / 2, 1.2 * each.axis.values[-1])
    axes.set_xlabel(each.heading + " (UTC)" * (each.axis.kind in ("UTC", "zoned dates")))


def _panel(each: OutputForecast) -> Figure:
    """The bands and the measurements, above their residuals if there are any."""
    count, steps = len(each.fitted.y) + len(each.held_out.y), each.axis.values
    heights = [3, 1.2] if count else [1]
    size, dots = (6.5, 3.7 / len(heights) if count else 2.6), 3.5 if count < 200 else 1.5
    with canvas(len(heights), 1, size, sharex=True, height_ratios=heights) as (figure, grid):
        top, bottom = grid[0, 0], grid[-1, 0]
        bands = (each.measured, "a measurement, 95%", 0.16), (each.model, "the model, 95%", 0.45)
        for band, label, alpha in bands:
            if band is not None:
                top.fill_between(steps, *band[::2], color=MAIN, alpha=alpha, lw=0, label=label)
        top.plot(steps, each.model[1], color=MAIN, linewidth=0.8)
        kinds = (each.fitted, "fitted", ACCENT), (each.held_out, "validation", _HELD_OUT)
        for records, label, colour in kinds:
            residuals = records.y - (predicted := each.at(each.model, records)[1])
            if each.logs:
                with np.errstate(all="ignore"):
                    residuals = np.log(records.y / predicted)
            for side, mark in (0, "o"), (-1, "v"), (1, "^"):
                if (own := np.sign(records.side) == side).any():
                    style = {"color": colour, "markersize": dots + 2 * abs(side), "zorder": 1.5}
                    name = "a detection limit" if side else label
                    top.plot(records.at[own], records.y[own], mark, label=name, **style)
                    bottom.plot(records.at[own], residuals[own], mark, **style)
        if count:
            bottom.axhline(0, color=MUTED, linewidth=0.8)
            bottom.set_ylabel("log ratio" if each.logs else "residual")
        top.set_ylabel(each.name)
        if each.logs and each.model[1].min() > 0:
            top.set_yscale("log")
        _label_axis(bottom, each)
        figure.legend(loc="outside upper center", ncols=4, columnspacing=1.0, markerscale=1.5)
    return figure


def panels(series: list[OutputForecast]) -> dict[str, str]:
    """A figure for each series, by its caption."""
    return {each.title: embedded(_panel(each)) for each in series[:_PANELS]}


def unmeasured(forecast: StudyForecast) -> list[ReportSection]:
    """The series and the single values that were not measured, if there are any."""
    series = [each for each in forecast.series if not len(each.fitted.y) + len(each.held_out.y)]
    rows = [["output", "2.5%", "median", "97.5%"]]
    for each in forecast.singles[:_ROWS]:
        width = np.ptp(each.model) / 4
        rows.append([each.title, *(to_precision(value, width) for value in each.model[:, 0])])
    text = (
        "These outputs were not measured. Their bands hold the uncertainty of the parameters and "
        "of the surrogate, and take the model itself to be right."
    )
    if len(series) > _PANELS or len(forecast.singles) > _ROWS:
        text += " forecast.csv has the others."
    table = rows if forecast.singles else []
    return [ReportSection("Forecasts", [text], table, panels(series))] if series or table else []


def _affected(effects: list[Effect], index: int, peaks: dict[str, str]) -> str:
    """The outputs that a parameter moves most, for their own spread."""
    shares = np.array([each.change[index] / (each.spread or np.inf) for each in effects])
    order = [i for i in np.argsort(-shares)[:_NAMED] if shares[i] > _NOTABLE * shares.max()]
    named = (effects[i] for i in order)
    texts = (f"{e.name} by {e.change[index]:.2g}{peaks.get(e.name, '')}" for e in named)
    return "; ".join(texts) or "nothing"


def _effect_lines(each: OutputForecast, names: list[str]) -> Figure:
    with canvas(1, 1, (6.5, 2.6)) as (figure, [[axes]]):
        for index in sorted(np.argsort(-(each.effects**2).sum(axis=1))[:_EFFECT_LINES]):
            axes.plot(each.axis.values, each.effects[index], linewidth=0.9)
            axes.lines[-1].set_label(f" {names[index]}")  # A leading underscore would hide it.
        axes.set_ylabel(f"change in {each.name}")
        _label_axis(axes, each)
        figure.legend(loc="outside upper center", ncols=_EFFECT_LINES, columnspacing=1.0)
    return figure


def effects(forecast: StudyForecast) -> ReportSection:
    """What each parameter affects."""
    rows = [["parameter", "moves"]]
    for index, name in enumerate(forecast.parameters):
        peaks = {}
        for each in forecast.series:
            peak = each.axis.values[each.effects[index].argmax()]
            place = (
                f"{peak:.4g}"
                if each.axis.kind == "numbers"
                else spell_places([peak], each.axis.kind)[0]
            )
            peaks[each.title] = f", most at {place}"
        rows.append([name, _affected(forecast.effects, index, peaks)])
    text = (
        "Each parameter is moved by one posterior sd, with the others held. The change in an "
        "output is a root mean square, in its own unit. Those that change most come first."
    )
    figures = {
        f"Where each parameter moves {each.title}": embedded(
            _effect_lines(each, forecast.parameters)
        )
        for each in forecast.series[:_EFFECT_PANELS]
    }
    return ReportSection("What each parameter affects", [text], rows, figures)
