"""A whole calibration of the motor example, beside the answer that unlimited runs would give."""

import textwrap
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.stats import gaussian_kde

from jaxcalib._util.text import columns, to_precision
from jaxcalib.examples.dc_motor import CHANNELS, MILLISECONDS, UNITS, motor
from jaxcalib.examples.problems import Example
from jaxcalib.inference.posterior import Posterior
from jaxcalib.inference.prediction import Predictive
from jaxcalib.inference.sample import sample_posterior
from jaxcalib.loop.calibrate import calibrate
from jaxcalib.loop.calibration import Calibration
from jaxcalib.plot.canvas import ACCENT, MAIN, canvas

# 25 runs a parameter leave the loop room to stop by itself.
BUDGET = 125
# Each parameter's panel spans this many exact sds either way, which shows both tails.
_SPAN = 4.5
# The text fits a plain terminal.
_WIDTH = 80


class Demo(NamedTuple):
    """A calibration, the new measurements that it predicts, and the exact posterior."""

    example: Example
    result: Calibration
    fit: Predictive
    exact: Posterior


def run(seed: int, say: Callable[[str], None]) -> Demo:
    """Measure the motor, calibrate it as a black box, and then sample its exact posterior."""
    example, keys = motor(), jax.random.split(jax.random.key(seed), 4)
    code, domain, prior, noise_sd, _ = example
    data = example.measure(keys[0], np.zeros((1, 0)))
    say("1/2 Calibrating a DC motor, with its simulator treated as expensive")
    result = calibrate(keys[1], code, domain, prior, data, noise_sd, budget=BUDGET)
    fit = result.posterior.predict(keys[2], data.x, noise=True)
    say("2/2 Finding the exact answer, with no limit on runs, to compare")
    return Demo(example, result, fit, sample_posterior(keys[3], example.problem, data))


def _spread(draws: Any) -> dict[str, float]:
    return {"mean": float(np.mean(draws)), "sd": float(np.std(draws))}


def figures(demo: Demo) -> dict[str, Any]:
    """The numbers and the verdict that the text shows."""
    ours = demo.result.posterior
    parameters = {
        name: {
            "unit": UNITS[name],
            "truth": truth,
            "jaxcalib": _spread(ours.pooled[:, index]),
            "exact": _spread(demo.exact.pooled[:, index]),
        }
        for index, (name, truth) in enumerate(zip(ours.names, demo.example.truth, strict=True))
    }
    return {
        "parameters": parameters,
        "measurements": ours.data.y.size,
        "runs": len(demo.result.history),
        "budget": BUDGET,
        "stopped": demo.result.stopped,
        "reliable": ours.reliable,
        "verdict": ours.verdict,
    }


def _label(name: str) -> str:
    return f"{name.replace('_', ' ')} ({UNITS[name]})"


def _estimate(spread: dict[str, float]) -> str:
    mean = to_precision(spread["mean"], spread["sd"])
    return f"{mean} ± {spread['sd']:.{len(mean.partition('.')[2])}f}"


def _verdict(demo: Demo) -> str:
    posterior = demo.result.posterior
    if not posterior.reliable:
        faults = " ".join(finding.text for finding in posterior.findings if finding.grave)
        return f"Verdict: NOT reliable. {faults}"
    return (
        "Verdict: reliable. The fit matches the measurements, and jaxcalib checked its own "
        "predictions against its last simulator runs."
    )


def text(demo: Demo) -> str:
    """Both answers beside the truth, and the verdict, in words that need no statistics."""
    report = figures(demo)
    rows = [["", "truth", "jaxcalib", "exact"]]
    for name, row in report["parameters"].items():
        estimates = _estimate(row["jaxcalib"]), _estimate(row["exact"])
        rows.append([_label(name), f"{row['truth']:g}", *estimates])
    effort = f"jaxcalib used {report['runs']} simulator runs of the {BUDGET} allowed"
    if demo.result.stopped == "converged":
        effort += ", and stopped because more would not change the answer"
    paragraphs = (
        f"{effort}. The exact answer is the one that unlimited runs give. Both miss the truth a "
        "little because the measurements are noisy: usually by less than twice the ±.",
        _verdict(demo),
    )
    title = f"A DC motor, from {report['measurements']} measurements of its current and speed:"
    return "\n\n".join([title, columns(rows), *(textwrap.fill(p, _WIDTH) for p in paragraphs)])


def _draw_fit(axes: Axes, demo: Demo, channel: int) -> None:
    def series(outputs: Any) -> np.ndarray:
        return np.asarray(outputs).reshape(-1, len(CHANNELS), len(MILLISECONDS))[:, channel]

    first = series([run.y for run in demo.result.history if run.kind == "space-filling"])
    lines = axes.plot(MILLISECONDS, first.T, color="0.85", linewidth=0.8, zorder=0)
    lines[0].set_label(f"the first {len(first)} runs")
    measured = series(demo.result.posterior.data.y)[0]
    axes.plot(MILLISECONDS, measured, ".", color="black", markersize=4, zorder=3, label="measured")
    axes.plot(MILLISECONDS, series(demo.fit.mean)[0], color=MAIN, label="fit")
    low, high = series(demo.fit.band())
    band = "95% band for a measurement"
    axes.fill_between(MILLISECONDS, low, high, color=MAIN, alpha=0.3, linewidth=0, label=band)
    name, (unit, _) = list(CHANNELS.items())[channel]
    margin = 0.15 * np.ptp(measured)
    axes.set(xlabel="time (ms)", ylabel=f"{name} ({unit})", xlim=(0, MILLISECONDS[-1]))
    axes.set_ylim(measured.min() - margin, measured.max() + margin)


def _draw_posterior(axes: Axes, demo: Demo, index: int) -> None:
    ours, exact = demo.result.posterior.pooled[:, index], demo.exact.pooled[:, index]
    line = exact.mean() + exact.std() * np.linspace(-_SPAN, _SPAN, 200)
    label = f"jaxcalib, {len(demo.result.history)} runs"
    axes.fill_between(line, gaussian_kde(ours)(line), color=MAIN, alpha=0.45, lw=0, label=label)
    axes.plot(line, gaussian_kde(exact)(line), color="black", lw=1.2, label="exact, unlimited runs")
    axes.axvline(demo.example.truth[index], color=ACCENT, linestyle="--", label="truth")
    box = demo.example.prior.box()
    known = f"prior: {box.low[index]:g} to {box.high[index]:g}"
    axes.set(xlabel=f"{_label(box.names[index])}\n{known}", yticks=[], ylim=(0, None))
    axes.locator_params(axis="x", nbins=4)
    axes.spines["left"].set_visible(False)


def figure(demo: Demo) -> Figure:
    """The fit over the data, and below it each parameter's posterior beside the exact one."""
    with canvas(size=(10.5, 6.6)) as (drawn, [[unused]]):
        unused.remove()
        drawn.set_layout_engine("constrained", h_pad=0.1, w_pad=0.08)
        rows = drawn.add_gridspec(2, 1, height_ratios=[4, 3])
        above, below = drawn.add_subfigure(rows[0]), drawn.add_subfigure(rows[1])
        above.suptitle("A DC motor starts and brakes: the fit", x=0.01, ha="left", weight="bold")
        for channel, axes in enumerate(above.subplots(1, len(CHANNELS))):
            _draw_fit(axes, demo, channel)
        below.suptitle("Its parameters: the posterior", x=0.01, ha="left", weight="bold")
        for index, axes in enumerate(below.subplots(1, len(UNITS))):
            _draw_posterior(axes, demo, index)
        for part in above, below:
            handles, labels = part.axes[0].get_legend_handles_labels()
            part.legend(handles, labels, loc="upper right", ncols=len(labels), borderaxespad=0.3)
    return drawn
