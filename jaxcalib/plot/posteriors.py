"""Plots of a posterior and of what it predicts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray
from matplotlib.figure import Figure

from jaxcalib._util.arrays import labelled, leaf
from jaxcalib.inference.posterior import Posterior
from jaxcalib.inference.prediction import Predictive
from jaxcalib.plot.canvas import ACCENT, MAIN, MUTED, canvas

# Points along a curve, enough to look smooth; and the most bars that can be told apart.
_CURVE, _BARS = 120, 300
# A band thins the draws to fit this many operations, a few seconds' worth.
_OPERATIONS = 2e11
# With fewer draws than this, the 2.5% quantile would rest on under five of them.
_FEWEST_DRAWS = 200
# Drawing and sorting one predicted number takes about as long as this many operations.
_PER_NUMBER = 5000
# The predicted numbers that are held at once: 64 MB.
_AT_ONCE = 2**23
# A discrepancy that takes more operations for each draw is left out, and the legend says so.
_MOST_CONDITIONING = 4e9
# A surrogate's error adds up to about this rank to the covariance at each point.
_SURROGATE_RANK = 128
# A prior is drawn as steps between these of its quantiles.
_PRIOR_LEVELS = np.linspace(0.001, 0.999, 24)
_DOTS = {"color": MAIN, "markersize": 2, "alpha": 0.25, "rasterized": True}

_MARKERS = (0, "o", "measured"), (-1, "v", "below this limit"), (1, "^", "above this limit")


def pairs(
    posterior: Posterior,
    names: Sequence[str] | None = None,
    truth: Mapping[str, float] | Sequence[float] | None = None,
) -> Figure:
    """Each value's histogram and each pair's draws, with `truth` (a theta, or by name) marked."""
    if truth is not None:
        values, given = labelled(truth, "truth")
        truth = dict(zip(given or posterior.problem.prior.names, values, strict=True))
    names, truth = names or posterior.names, truth or {}
    draws = [np.asarray(posterior.samples[name]).ravel() for name in names]
    side = max(4.0 / len(names), 2.2)
    with canvas(len(names), len(names), (side, side), sharex="col") as (figure, grid):
        for (row, column), axes in np.ndenumerate(grid):
            if column > row:
                axes.remove()
                continue
            if row == column:
                axes.hist(draws[row], 40, color=MAIN)
                axes.set_yticks([])
                axes.spines["left"].set_visible(False)
            else:
                axes.plot(draws[column], draws[row], ".", **_DOTS)
                axes.set_ylabel(names[row] if column == 0 else "")
                axes.tick_params(labelleft=column == 0)
                if names[row] in truth:
                    axes.axhline(truth[names[row]], color=ACCENT, linewidth=1)
            if names[column] in truth:
                axes.axvline(truth[names[column]], color=ACCENT, linewidth=1)
            axes.set_xlabel(names[column] if row == len(names) - 1 else "")
    return figure


def marginals(posterior: Posterior, names: Sequence[str] | None = None) -> Figure:
    """Each parameter's posterior beside its prior, over the prior's range and at one height."""
    prior = posterior.problem.prior
    names, box, spread = names or prior.free, prior.box(), np.asarray(prior.spread())
    columns = min(len(names), 3)
    with canvas(-(-len(names) // columns), columns, (6.5 / max(columns, 2), 1.7)) as (figure, grid):
        for axes in grid.flat[len(names) :]:
            axes.remove()
        for axes, name in zip(grid.flat, names, strict=False):
            log = box.log[box.names.index(name)]
            before = np.quantile(spread[:, prior.free.index(name)], _PRIOR_LEVELS)
            draws = np.asarray(posterior.samples[name]).ravel()
            counts, edges = np.histogram(np.log(draws) if log else draws, 20)
            density = np.diff(_PRIOR_LEVELS) / np.diff(np.log(before) if log else before)
            axes.stairs(density / density.max(), before, fill=True, color="0.85", label="prior")
            # The outline keeps a narrow posterior visible.
            style = {"facecolor": (MAIN, 0.6), "edgecolor": MAIN, "lw": 1, "label": "posterior"}
            axes.stairs(counts / counts.max(), np.exp(edges) if log else edges, fill=True, **style)
            axes.set(xscale="log" if log else "linear", yticks=[], xlabel=name)
            axes.spines["left"].set_visible(False)
        figure.legend(handles=grid[0, 0].patches, loc="outside upper center", ncols=2)
    return figure


def trace(posterior: Posterior) -> Figure:
    """Each chain's draws in order, and its own histogram: chains that agree look alike."""
    rows = len(posterior.names)
    with canvas(rows, 2, (4.0, 2.0), sharey="row", width_ratios=[4, 1]) as (figure, grid):
        for (line, histogram), name in zip(grid, posterior.names, strict=True):
            chains = posterior.samples[name]
            line.plot(np.asarray(chains).T, linewidth=0.4, alpha=0.7)
            line.set_ylabel(name)
            for chain in np.asarray(chains):
                histogram.hist(chain, 25, histtype="step", orientation="horizontal")
            histogram.set_xticks([])
        grid[-1, 0].set_xlabel("draw")
    return figure


def _conditioning(posterior: Posterior, points: int) -> float:
    """The operations, roughly, to predict the discrepancy at this many `points` for one draw."""
    data, bias = posterior.data, posterior.problem.discrepancy
    measured, outputs = len(np.unique(data.x, axis=0)), data.y.size // len(data)
    if bias is None:
        return 0.0
    group = min(points, max(measured, 8))
    rank = outputs if bias.coordinates is None else min(outputs, len(bias.knots) + _SURROGATE_RANK)
    return points / group * (measured + group) ** 3 * outputs * rank**2 / 3


def _band(
    key: PRNGKeyArray,
    posterior: Posterior,
    x: np.ndarray,
    columns: np.ndarray,
    noise: bool,
    bias: bool,
) -> np.ndarray:
    """The two ends of the 95% band, for those `columns` of the outputs at each point."""
    data, values = posterior.data, posterior.pooled
    outputs = data.y.size // len(data)
    each = len(x) * (posterior.problem.model.covariance_operations + _PER_NUMBER * outputs)
    each += int(_conditioning(posterior, len(x))) if bias else 0
    values = values[:: max(len(values) // max(int(_OPERATIONS / each), _FEWEST_DRAWS), 1)]
    thinned, ends = replace(posterior, values=leaf(values[None])), []
    for some in np.array_split(x, min(len(x), -(-len(values) * len(x) * outputs // _AT_ONCE))):
        samples = np.asarray(thinned.predict(key, some, noise=noise, discrepancy=bias).samples)
        chosen = samples.reshape(len(values), len(some), -1)[..., columns]
        ends.append(Predictive(leaf(chosen)).band())
    return np.concatenate(ends, axis=1).reshape(2, -1)


def _trials(posterior: Posterior) -> np.ndarray:
    """For each measurement, its binomial trials, so that it is drawn as a share; or else 1."""
    problem, data = posterior.problem, posterior.data
    if problem.plain():
        return np.ones(data.y.shape)
    each = problem.distributions(data.x, leaf(np.full(data.y.shape, 0.5)), posterior.pooled[0])
    return np.asarray(each.map(lambda family: getattr(family, "trials", 1 + 0 * family.mean)))


def predictive(key: PRNGKeyArray, posterior: Posterior, output: int = 0) -> Figure:
    """Measurements of one `output` against the 95% bands, and their standardised residuals.

    With one control the bands are curves along it. Otherwise the measurements are numbered, and
    at most 300 of them, evenly spaced, get a band. Binomial counts are drawn as shares.
    """
    x, domain = np.asarray(posterior.data.x), posterior.problem.domain
    curve, outputs = x.shape[1] == 1 and np.ptp(x) > 0, posterior.data.y[0].size

    def chosen(values: ArrayLike) -> np.ndarray:
        values = np.asarray(values).reshape(len(x), -1)
        return values[:, output] if x.shape[1] else values[0]

    y, residuals = chosen(posterior.data.y), chosen(posterior.examination.residuals)
    trials = chosen(_trials(posterior))
    # New measurements at the same points have the same trials, and at others their median.
    typical = np.quantile(trials, 0.5, method="lower") if curve else trials[:: -(-len(y) // _BARS)]
    y, side = y / trials, chosen(posterior.data.side)
    at = x[:, 0] if curve else np.arange(1, len(y) + 1)
    shown, columns = np.arange(0, len(y), -(-len(y) // _BARS)), np.array([output])
    if curve:
        points = np.linspace(x.min(), x.max(), _CURVE)[:, None]
    else:
        points, columns = (x[shown], columns) if x.shape[1] else (x[:1], shown)
    bands = {"the model, 95%": (False, 0.45)}
    errors = posterior.problem.noise
    if errors is not None:
        bands = {"a new measurement, 95%": (True, 0.15)} | bands
    bias = _conditioning(posterior, len(points)) <= _MOST_CONDITIONING
    if not bias:
        bands = {f"{label}, without the discrepancy": style for label, style in bands.items()}
    with canvas(2, 1, (6.5, 2.5), sharex=True, height_ratios=[3, 1]) as (figure, [[top], [bottom]]):
        for label, (noise, alpha) in bands.items():
            low, high = _band(key, posterior, points, columns, noise, bias) / typical**noise
            if curve:
                top.fill_between(
                    points[:, 0], low, high, color=MAIN, alpha=alpha, linewidth=0, label=label
                )
            else:
                width = 0.5 * len(y) / len(shown)
                top.bar(at[shown], high - low, width, low, color=MAIN, alpha=alpha, label=label)
        for which, marker, label in _MARKERS:
            if (own := side == which).any():
                top.plot(at[own], y[own], marker, color=ACCENT, markersize=4, label=label)
        if errors is not None and chosen(np.tile(errors.logs(outputs), (len(x), 1))).all():
            top.set_yscale("log")
        top.use_sticky_edges = False
        top.set_ylabel("output")
        top.legend()
        bottom.axhspan(-2, 2, color=MUTED, alpha=0.12, linewidth=0)
        bottom.plot(at, residuals, "o", color=ACCENT, markersize=4)
        name = "measurement" if not curve else "x" if domain is None else domain.names[0]
        bottom.set(xlabel=name, ylabel="residual (sd)")
    return figure
