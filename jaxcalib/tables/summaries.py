"""Find a row that sums up the others, which is no measurement and no run."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import partial

import numpy as np

from jaxcalib.tables.numerals import is_number, last_place, parse

_WORDS = (
    r"(grand |sub-?)?totals?|sum|means?|averages?|avg|median|variance|stdevp?"
    r"|(st|std|standard) ?(dev|deviation|err|error)"
    r"|summe|gesamt|mittelwert|durchschnitt|standardabweichung|somme|moyenne|écart[ -]type"
    r"|suma|promedio|média|gemiddelde|totaal|totale|итого|среднее|平均值?|合[计計]"
)
_SUMMARY = re.compile(_WORDS)
_IN_A_LABEL = re.compile(rf"^({_WORDS})\b( ?\S+$| (of|over|for) | ?[(±+])|\b({_WORDS})$")
# These also name scenarios, places and units, so they take more evidence.
_DOUBTFUL = re.compile(
    r"min(imum)?|max(imum)?|std|s ?[de]|sem|cv|rsd|var|n|count|range|ave?|all|[σμ∑±]|\+/-"
)
_LETTERS = re.compile(r"[^\W\d]{2}")
_STATISTICS = (np.mean, np.sum, np.median, np.std, partial(np.std, ddof=1), np.min, np.max, np.ptp)
# A summary is sought among so many last rows; a statistic takes at least `_LEAST_ROWS`.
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


def _is_unlike(column: Column, row: int) -> bool:
    """Whether the labels above are all of one shape, such as `S1` or `B`, and this one is not."""

    def shape(cell: str) -> str:
        return "0" if re.search(r"\d", cell) else "a" * min(len(cell), 2)

    shapes = set(map(shape, set(column[:row])))
    return len(shapes) == 1 and shape(column[row]) not in shapes


@np.errstate(over="ignore", invalid="ignore")
def _is_statistic(data: Sequence[Column], row: int) -> bool:
    """Whether one statistic of the rows above gives every number of the row, as it is rounded."""
    agree = []
    for column in (own for own in data if is_number(own[row])):
        try:
            *above, value = (parse(cell, ".") for cell in column[: row + 1] if is_number(cell))
        except ValueError:  # Reading the column will say which cell is too large.
            return False
        if len(above) >= _LEAST_ROWS:
            figures = np.array([*(statistic(above) for statistic in _STATISTICS), len(above)])
            slack = 0.51 * last_place(column[row]) + 1e-12 * abs(value)
            agree.append(np.abs(figures - value) <= slack)
    return bool(agree) and bool(np.all(agree, axis=0).any())


def find_summary(columns: Sequence[Column], data: Sequence[int]) -> int | None:
    """The index of a row that sums up the others. `data` are the columns that the study reads."""
    texts = {i: own for i, own in enumerate(columns) if _LETTERS.search(" ".join(own))}
    if (row := _labelled(texts, columns)) is not None:
        return row
    count, values = len(columns[0]), [columns[index] for index in data]
    for row in range(max(count - _LAST_ROWS, 1), count):
        for index in {0, *texts} - set(data):
            doubtful = _DOUBTFUL.fullmatch(_words(columns[index][row]))
            unlike = (doubtful or not index) and _is_unlike(columns[index], row)
            if (doubtful and unlike) or ((doubtful or unlike) and _is_statistic(values, row)):
                return row
    return None
