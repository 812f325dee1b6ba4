"""Find values that look like codes for a missing value, such as -9999."""

import numpy as np

_NINES = [float(f"{'9' * whole}.{'9' * part}") for whole in range(2, 13) for part in range(5)]
_FILLS = [777, 888, 999.25, 5555, 6666, 6999, 7777, 7999, 8888, 9997, 9998, 77777, 88888]
_INTEGER_ENDS = [2**15 - 1, 2**15, 2**16 - 1, 2**31 - 1, 2**31, 2**32 - 1]
_HUGE = [float(f"{lead}e{power}") for lead in (1, 9.9, 9.99, 9.999) for power in range(9, 308)]
# The fill values of NetCDF and Surfer, and the largest floats. They come rounded in many ways.
_LARGEST = np.array([9.96921e36, 1.70141e38, 3.402823e38, 1.797693e308])
_CODES = np.sort([*_NINES, *_FILLS, *_INTEGER_ENDS, *_HUGE])
# These are usual codes too, but far more often they are data.
_SMALL_CODES = np.array([-1, -9, -9.9, -9.99])
# A power of ten is suspect if it is so many times as large as every other value.
_ROUND, _DWARFS = 10.0 ** np.arange(3, 9), 100
# So is any value beyond this size, if it is so many times as large as every other.
_VAST, _VASTLY = 1e15, 1e9
# Values within this factor of each other are of one size.
_SAME_SIZE = 3
# Fewer other values than these show no size or spacing to compare with.
_FEW_VALUES = 3
# A pile is a value that occurs at least so often, and so many times as often as is usual.
_PILE_COUNT, _PILE_RATIO = 3, 5
# Any pile is suspect beyond so many widths of the other values, if there are enough to tell.
_FAR, _ENOUGH_VALUES = 5, 8
# Outputs that saturate come within this share of their width of the pile at their end.
_NEAR = 0.2


def _is_large_code(values: np.ndarray) -> np.ndarray:
    size = np.abs(values)
    listed = _CODES[np.searchsorted(_CODES, size).clip(max=len(_CODES) - 1)] == size
    return listed | (np.abs(size[:, None] / _LARGEST - 1) < 0.005).any(axis=1)


def _is_suspect(value: float, count: int, rest: np.ndarray, counts: np.ndarray) -> bool:
    """Judge a value by the `rest`, which are sorted and distinct, and occur `counts` times."""
    gap, width = max(rest[0] - value, value - rest[-1], 0), rest[-1] - rest[0]
    place = np.searchsorted(rest, value)
    usual = np.median(counts)
    if not gap:  # Among rounded values, the middle ones repeat most.
        usual = max(np.quantile(counts, 0.9), *counts[place - 1 : place + 1])
    piled = count >= max(_PILE_COUNT, _PILE_RATIO * usual) and len(rest) >= _ENOUGH_VALUES
    large, only_negative = _is_large_code(np.array([value]))[0], value < 0 <= rest[0]
    if not large and value not in _SMALL_CODES:
        ratio = gap / size if (size := np.abs(rest).max()) else 0
        dwarfs = (abs(value) in _ROUND and ratio > _DWARFS) or (
            abs(value) > _VAST and ratio > _VASTLY
        )
        return (piled and gap > _FAR * width) or (dwarfs and len(rest) >= _FEW_VALUES)
    if piled and (only_negative or gap > _NEAR * width or (not gap and value < 0)):
        return True
    if large:
        ratios = rest / value
        return gap > 0 and not ((ratios > 1 / _SAME_SIZE) & (ratios < _SAME_SIZE)).any()
    if not only_negative or len(rest) < _FEW_VALUES or rest[-1] == -value:
        return False
    # Among values with more decimals, a round one is unlikely; and more so if it is repeated.
    rounder = np.mean(rest != rest.round(1 if count == 1 else 0)) > 0.5
    return rounder or gap > 2 * np.median(np.diff(rest))


def suspects(values: np.ndarray, context: np.ndarray) -> list[float]:
    """The values of a column that look like codes, and lie apart from the others.

    The values in `context` stand in for the others where the column has none.
    """
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    if not len(distinct):
        return []
    large = _is_large_code(distinct)
    tried = large | np.isin(distinct, _SMALL_CODES) | np.isin(np.abs(distinct), _ROUND)
    tried[[0, -1]] |= (counts[[0, -1]] >= _PILE_COUNT) | (np.abs(distinct[[0, -1]]) > _VAST)
    found = []
    for index in np.flatnonzero(tried):
        others = ~large & (distinct != distinct[index])
        value, rest, own = float(distinct[index]), distinct[others], counts[others]
        if large[index] and not len(rest):
            usable = np.isfinite(context) & ~_is_large_code(context)
            rest, own = np.unique(context[usable], return_counts=True)
        with np.errstate(over="ignore"):
            suspect = _is_suspect(value, counts[index], rest, own) if len(rest) else large[index]
        if suspect:
            found.append(value)
    return found
