"""Find a row that sums up the others, which is no measurement and no run."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import partial

import numpy as np

from jaxcalib.tables.numerals import is_number, last_place, parse, parse_simple

_WORDS = (
    r"(grand |sub-?)?totals?|sum|means?|averages?|avg|median|variance|stdevp?"
    r"|(st|std|standard) ?(dev|deviation|err|error)|summe|gesamt|mittelwert|moyenne|promedio"
)
_SUMMARY = re.compile(_WORDS)
_IN_A_LABEL = re.compile(rf"^({_WORDS})\b|\b({_WORDS})$")
# These also name scenarios, places and units, so the row's numbers must bear them out.
_DOUBTFUL = re.compile(r"min(imum)?|max(imum)?|std|s ?[de]|sem|var|n|count|range|ave?|all|[σμ∑]")
_STATISTICS = (np.mean, np.sum, np.median, np.std, partial(np.std, ddof=1), np.min, np.max, np.ptp)
# A summary is sought among so many last rows, if there are at least `_LEAST_ROWS` above it.
_LAST_ROWS, _LEAST_ROWS = 6, 3

Column = Sequence[str]


def _words(cell: str) -> str:
    return " ".join(re.sub(r"[._:=]", " ", cell.casefold()).split())


def _labelled(texts: dict[int, Column], columns: Sequence[Column]) -> int | None:
    """The first row with a label such as `Total`, or that starts with one such as `Mean of A`."""
    for index, column in texts.items():
        counts = Counter(column)
        labels = {cell for cell in counts if _SUMMARY.fullmatch(_words(cell))}
        if labels == set(counts):  # The column says what kind of figure each row has.
            continue
        phrases = {c for c, count in counts.items() if count == 1 and _IN_A_LABEL.search(_words(c))}
        for row, cell in enumerate(column):
            if cell in labels or (cell in phrases and not any(c[row] for c in columns[:index])):
                return row
    return None


def _stands_out(column: Column, row: int) -> bool:
    """Whether a label is a doubtful word, or is unlike those above it, which are all alike."""
    if column[row] in column[:row]:
        return False
    shapes = [re.sub(r"[^\W\d]+", "a", re.sub(r"\d+", "0", cell)) for cell in column[: row + 1]]
    unlike = len(set(shapes[:-1])) == 1 and shapes[-1] != shapes[0]
    return unlike or bool(_DOUBTFUL.fullmatch(_words(column[row])))


def _is_statistic(data: Sequence[Column], row: int) -> bool:
    """Whether one statistic of the rows above gives every number of the row, as it is rounded."""
    agree = []
    for column in (own for own in data if is_number(own[row])):
        *above, value = (parse(cell, ".") for cell in column[: row + 1] if is_number(cell))
        if len(above) >= _LEAST_ROWS:
            figures = np.array([*(statistic(above) for statistic in _STATISTICS), len(above)])
            slack = 0.51 * last_place(column[row]) + 1e-12 * abs(value)
            agree.append(np.abs(figures - value) <= slack)
    return bool(agree) and bool(np.all(agree, axis=0).any())


def find_summary(columns: Sequence[Column], data: Sequence[int]) -> int | None:
    """The index of a row that sums up the others. `data` are the columns that the study reads."""
    others = sorted(set(range(len(columns))) - set(data))
    texts = {i: column for i, column in enumerate(columns) if parse_simple(column) is None}
    if (row := _labelled(texts, columns)) is not None:
        return row
    count = len(columns[0])
    labels = [columns[index] for index in others[:1] if index < min(data)]
    for row in range(max(count - _LAST_ROWS, _LEAST_ROWS), count):
        if any(_stands_out(own, row) for own in labels) and _is_statistic(
            [columns[index] for index in data], row
        ):
            return row
    return None
