"""The look that all plots share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

MAIN, ACCENT, MUTED = "#1f6fb2", "#d9541e", "#666666"
# A log axis that spans less than these factors needs ticks between its decades, or even ones.
_FEW_DECADES, _NEARLY_LINEAR = 50, 3
_STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    # Users' names stay text, dollar signs included.
    "text.parse_math": False,
}


def _label_plainly(axis: Axis) -> None:
    """Label a log axis without the formulas that the style turns off."""
    low, high = sorted(axis.get_view_interval())
    if high < _FEW_DECADES * low:
        wide = high > _NEARLY_LINEAR * low
        axis.set_major_locator(
            LogLocator(subs=(1, 3) if high > 10 * low else (1, 2, 5)) if wide else MaxNLocator(3)
        )
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(NullFormatter())


@contextmanager
def canvas(
    rows: int = 1, columns: int = 1, size: tuple[float, float] = (5.5, 4.0), **options: Any
) -> Iterator[tuple[Figure, Any]]:
    """A figure and its grid of axes, each of about that `size` in inches."""
    # Outside the style: a notebook's first figure turns on its display, which the style would undo.
    figure = plt.figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    with plt.rc_context(_STYLE):
        yield figure, figure.subplots(rows, columns, squeeze=False, **options)
    for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)):
        if axis.get_scale() == "log":
            _label_plainly(axis)
