"""Detect numbers that are not data: summary rows, and codes for missing values such as -9999."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import partial

import numpy as np

from jaxcalib.tables.numerals import is_number, last_place, parse

Column = Sequence[str]

_SUMMARY_WORD = (
    r"(grand |sub-?)?totals?|sum|means?|averages?|avg|median|variance|stdevp?"
    r"|(st|std|standard) ?(dev|deviation|err|error)"
    r"|summe|gesamt|mittelwert|durchschnitt|standardabweichung|somme|moyenne|écart[ -]type"
    r"|suma|promedio|média|gemiddelde|totaal|totale|итого|среднее|平均值?|合[计計]"
)
_QUALIFIER = r" ?\S+$| (of|over|for) | ?[(±+]"  # As in `Mean A`, `Mean of A` and `Mean (n=3)`.
_SUMMARY_LABEL = re.compile(_SUMMARY_WORD)
_SUMMARY_PHRASE = re.compile(rf"^({_SUMMARY_WORD})\b({_QUALIFIER})|\b({_SUMMARY_WORD})$")
# These also name scenarios, places and units, so they need more evidence.
_AMBIGUOUS_LABEL = re.compile(
    r"min(imum)?|max(imum)?|std|s ?[de]|sem|cv|rsd|var|n|count|range|ave?|all|[σμ∑±]|\+/-"
)
_TWO_LETTERS = re.compile(r"[^\W\d]{2}")
_STATISTICS = np.mean, np.sum, np.median, np.std, partial(np.std, ddof=1), np.min, np.max, np.ptp
# Summaries stand at the bottom, so those without a clear label are sought in this many last rows.
_LAST_ROWS = 6
# Fewer values than this have no statistics, size or spacing to compare with.
_MIN_VALUES = 3
# Half a unit in the last digit, with a margin; and the relative error of summing floats.
_ROUNDING, _FLOAT_ERROR = 0.51, 1e-12

# Conventional codes, of either sign.
_NINES = [float(f"{'9' * whole}.{'9' * part}") for whole in range(2, 13) for part in range(5)]
_FILLS = [777, 888, 999.25, 5555, 6666, 6999, 7777, 7999, 8888, 9997, 9998, 77777, 88888]
_INTEGER_LIMITS = [2**15 - 1, 2**15, 2**16 - 1, 2**31 - 1, 2**31, 2**32 - 1]
_HUGE = [float(f"{lead}e{power}") for lead in (1, 9.9, 9.99, 9.999) for power in range(9, 308)]
_LARGE_CODES = np.sort([*_NINES, *_FILLS, *_INTEGER_LIMITS, *_HUGE])
# The fill values of NetCDF and Surfer, and the largest floats. Files round them in many ways.
_FLOAT_FILLS, _FILL_RTOL = np.array([9.96921e36, 1.70141e38, 3.402823e38, 1.797693e308]), 0.005
# These are conventional too, but far more often they are data.
_SMALL_CODES = np.array([-1, -9, -9.9, -9.99])
# A large code within this factor of another value is of the data's size, and so taken for data.
_SAME_SIZE = 3
# A power of ten is suspect if it is this many times as large as every other value.
_POWERS_OF_TEN, _POWER_RATIO = 10.0 ** np.arange(3, 9), 100
# So is any value beyond this size, at this ratio: it is a fill value or a numerical blow-up.
_EXTREME, _EXTREME_RATIO = 1e15, 1e9
# A spike is a value that occurs at least this often, and this many times as often as is typical,
# among enough distinct values to tell what is typical.
_SPIKE_COUNT, _SPIKE_RATIO, _SPIKE_MIN_DISTINCT = 3, 5, 8
# A spike at a conventional code is suspect beyond this share of the others' span from them;
# saturating outputs come closer. A spike at any other value must be this many spans away.
_SATURATION_GAP, _DISTANT_GAP = 0.2, 5


def find_summary_row(columns: Sequence[Column], data_columns: Sequence[int]) -> int | None:
    """The index of a row that summarises the others, if there is one."""
    texts = {i: column for i, column in enumerate(columns) if _TWO_LETTERS.search(" ".join(column))}
    if (row := _labelled_summary(texts, columns)) is not None:
        return row
    # Without a clear label, it takes two of three signs: an ambiguous label, a label unlike those
    # above, and values that are a statistic of those above.
    count, data = len(columns[0]), [columns[index] for index in data_columns]
    for row in range(max(count - _LAST_ROWS, 1), count):
        for index in {0, *texts} - set(data_columns):
            ambiguous = _AMBIGUOUS_LABEL.fullmatch(_normalise(columns[index][row]))
            unlike = (ambiguous or index == 0) and _is_unlike_above(columns[index], row)
            if (ambiguous and unlike) or ((ambiguous or unlike) and _is_statistic(data, row)):
                return row
    return None


def _normalise(label: str) -> str:
    return " ".join(re.sub(r"[._:=]", " ", label.casefold()).split())


def _labelled_summary(texts: dict[int, Column], columns: Sequence[Column]) -> int | None:
    """The first row that has a label such as `Total`, or starts with one such as `Mean of A`."""
    for index, column in texts.items():
        counts = Counter(column)
        labels = {cell for cell in counts if _SUMMARY_LABEL.fullmatch(_normalise(cell))}
        if labels == set(counts):  # If every row is a mean, the means are the data.
            continue
        unique = (cell for cell, count in counts.items() if count == 1)
        phrases = {cell for cell in unique if _SUMMARY_PHRASE.search(_normalise(cell))}
        for row, cell in enumerate(column):
            if cell in labels or (cell in phrases and not any(c[row] for c in columns[:index])):
                return row
    return None


def _is_unlike_above(column: Column, row: int) -> bool:
    """Whether the labels above are all of one kind, such as `S1` or `B`, and this one is not."""

    def kind(cell: str) -> str:
        if re.search(r"\d", cell):
            return "numbered"
        return {0: "empty", 1: "letter"}.get(len(cell), "word")

    kinds = set(map(kind, set(column[:row])))
    return len(kinds) == 1 and kind(column[row]) not in kinds


@np.errstate(over="ignore", invalid="ignore")
def _is_statistic(columns: Sequence[Column], row: int) -> bool:
    """Whether one statistic of the rows above gives every number in the row, to its rounding."""
    agreements = []
    for column in columns:
        if not is_number(column[row]):
            continue
        try:
            *above, value = (parse(cell, ".") for cell in column[: row + 1] if is_number(cell))
        except ValueError:  # A number is too large. Reading the column will say which.
            return False
        if len(above) >= _MIN_VALUES:
            statistics = np.array([*(statistic(above) for statistic in _STATISTICS), len(above)])
            tolerance = _ROUNDING * last_place(column[row]) + _FLOAT_ERROR * abs(value)
            agreements.append(np.abs(statistics - value) <= tolerance)
    return bool(agreements) and bool(np.all(agreements, axis=0).any())


def suspected_codes(values: np.ndarray, context: np.ndarray) -> list[float]:
    """The values of a column that look like codes for a missing value.

    Each is compared with the column's other values, or if there are none, with the `context`.
    """
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    if not len(distinct):
        return []
    large = _is_large_code(distinct)
    candidate = large | np.isin(distinct, _SMALL_CODES) | np.isin(np.abs(distinct), _POWERS_OF_TEN)
    ends = [0, -1]
    candidate[ends] |= (counts[ends] >= _SPIKE_COUNT) | (np.abs(distinct[ends]) > _EXTREME)
    codes = []
    for index in np.flatnonzero(candidate):
        value = float(distinct[index])
        is_other = ~large & (distinct != value)
        others, other_counts = distinct[is_other], counts[is_other]
        if large[index] and not len(others):
            usable = np.isfinite(context) & ~_is_large_code(context)
            others, other_counts = np.unique(context[usable], return_counts=True)
        if len(others):
            suspect = _looks_like_code(value, int(counts[index]), others, other_counts)
        else:
            suspect = large[index]
        if suspect:
            codes.append(value)
    return codes


def _is_large_code(values: np.ndarray) -> np.ndarray:
    size = np.abs(values)
    nearest = _LARGE_CODES[np.searchsorted(_LARGE_CODES, size).clip(max=len(_LARGE_CODES) - 1)]
    return (nearest == size) | (np.abs(size[:, None] / _FLOAT_FILLS - 1) < _FILL_RTOL).any(axis=1)


@np.errstate(over="ignore")
def _looks_like_code(value: float, count: int, others: np.ndarray, counts: np.ndarray) -> bool:
    """Judge a value by the `others`, which are sorted and distinct, and occur `counts` times."""
    gap, span = max(others[0] - value, value - others[-1], 0), others[-1] - others[0]
    typical_count = np.median(counts)
    if gap == 0:  # Rounded data repeat most in their middle, so compare with the neighbours too.
        position = np.searchsorted(others, value)
        typical_count = max(np.quantile(counts, 0.9), *counts[position - 1 : position + 1])
    frequent = count >= max(_SPIKE_COUNT, _SPIKE_RATIO * typical_count)
    spike = frequent and len(others) >= _SPIKE_MIN_DISTINCT
    large = _is_large_code(np.array([value]))[0]
    if not large and value not in _SMALL_CODES:
        return (spike and gap > _DISTANT_GAP * span) or _dwarfs(value, gap, others)

    only_negative = value < 0 <= others[0]
    if spike and (only_negative or gap > _SATURATION_GAP * span or (gap == 0 and value < 0)):
        return True
    if large:
        ratios = others / value
        return gap > 0 and not ((ratios > 1 / _SAME_SIZE) & (ratios < _SAME_SIZE)).any()
    # A small code, such as -1. It is data if the values are symmetric, as correlations are.
    if not only_negative or len(others) < _MIN_VALUES or others[-1] == -value:
        return False
    # A round value is unlikely where most have more decimals; a repeated one is more so.
    decimals = 1 if count == 1 else 0
    rounder_than_most = np.mean(others != others.round(decimals)) > 0.5
    return bool(rounder_than_most or gap > 2 * np.median(np.diff(others)))


def _dwarfs(value: float, gap: float, others: np.ndarray) -> bool:
    """Whether a power of ten or an extreme value, `gap` from the others, is too large for data."""
    largest = np.abs(others).max()
    if largest == 0 or len(others) < _MIN_VALUES:
        return False
    if abs(value) in _POWERS_OF_TEN:
        return gap / largest > _POWER_RATIO
    return abs(value) > _EXTREME and gap / largest > _EXTREME_RATIO
