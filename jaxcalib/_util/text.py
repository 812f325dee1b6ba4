"""Plain text for tables and messages, which reads the same in a terminal and in a notebook."""

import difflib
import math
from collections.abc import Iterable, Sequence
from typing import Any

# A sentence lists at most this many things of one kind.
_MAX_LISTED = 6


def columns(rows: Sequence[Sequence[str]]) -> str:
    """Align `rows`: the first column to the left, the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:], strict=True)])
        for row in rows
    )
    return "\n".join(line.rstrip() for line in lines)


def to_precision(value: float, error: float) -> str:
    """`value` with the digits that matter beside an uncertainty of `error`."""
    if not (0 < abs(error) < math.inf and 0 < abs(value) < math.inf):
        return f"{value:.6g}"
    digits = math.floor(math.log10(abs(value))) - math.floor(math.log10(abs(error))) + 2
    return f"{value:#.{min(max(digits, 3), 12)}g}".rstrip(".")


def listed(items: Sequence[Any]) -> str:
    """The first few items, and how many more there are."""
    text = ", ".join(map(str, items[:_MAX_LISTED]))
    return f"{text} and {len(items) - _MAX_LISTED:,} more" if len(items) > _MAX_LISTED else text


def suggestion(word: str, options: Iterable[str]) -> str:
    """The end of a sentence that offers the nearest of the `options`, or else all of them."""
    known = {option.lower(): option for option in options}
    if close := difflib.get_close_matches(word.lower(), known, 1):
        return f"did you mean {known[close[0]]!r}?"
    return f"the choices are {', '.join(list(known.values())[:30])}."
