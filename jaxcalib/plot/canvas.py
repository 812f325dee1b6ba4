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
    with plt.rc_context(_STYLE):
        inches = size[0] * columns, size[1] * rows
        yield plt.subplots(
            rows, columns, figsize=inches, squeeze=False, layout="constrained", **options
        )
