"""The look that all plots share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.figure import Figure

MAIN, ACCENT, MUTED = "#1f6fb2", "#d9541e", "#666666"
_STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    # Users' names stay text, dollar signs included.
    "text.parse_math": False,
}


@contextmanager
def canvas(
    rows: int = 1, columns: int = 1, size: tuple[float, float] = (5.5, 4.0), **options: Any
) -> Iterator[tuple[Figure, Any]]:
    """A figure and its grid of axes, each of about that `size` in inches."""
    # Outside the style: a notebook's first figure turns on its display, which the style would undo.
    figure = plt.figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    with plt.rc_context(_STYLE):
        yield figure, figure.subplots(rows, columns, squeeze=False, **options)
