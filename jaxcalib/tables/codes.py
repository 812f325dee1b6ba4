"""Find values that look like codes for a missing value, such as -9999."""

import numpy as np

_NINES = [float(f"{'9' * whole}.{'9' * part}") for whole in range(2, 13) for part in range(5)]
_FILLS = [999.25, 6999, 7777, 7999, 8888, 2**15 - 1, 2**15, 2**16 - 1, 2**31 - 1, 2**31, 2**32 - 1]
_HUGE = [float(f"{lead}e{power}") for lead in (1, 9.9, 9.99, 9.999) for power in range(9, 308)]
# The fill values of NetCDF and Surfer, and the largest floats. They come rounded in many ways.
_LARGEST = np.array([9.96921e36, 1.70141e38, 3.402823e38, 1.797693e308])
_CODES = np.array([*_NINES, *_FILLS, *_HUGE])
# These are usual codes too, but far more often they are data.
_SMALL_CODES = np.array([-1, -9, -9.9, -9.99])
# Values within this factor of each other are of one size.
_SAME_SIZE = 3
# A pile is a value that occurs at least so often, and so many times as often as is usual.
_PILE_COUNT, _PILE_RATIO = 3, 5
# Any pile is suspect beyond so many widths of the other values, if there are enough to tell.
_FAR, _ENOUGH_VALUES = 5, 8
# Outputs that saturate come within this share of their width of the pile at their end.
_NEAR = 0.2


def _is_large_code(values: np.ndarray) -> np.ndarray:
    size = np.abs(values)
    return np.isin(size, _CODES) | (np.abs(size[:, None] / _LARGEST - 1) < 0.005).any(axis=1)


def _is_suspect(value: float, count: int, large: bool, rest: np.ndarray, usual: float) -> bool:
    """Judge a value by the `rest`, which are sorted, distinct, and occur `usual` times each."""
    gap, width = max(rest[0] - value, value - rest[-1], 0), rest[-1] - rest[0]
    piled = count >= max(_PILE_COUNT, _PILE_RATIO * usual) and len(rest) >= _ENOUGH_VALUES
    if not large and value not in _SMALL_CODES:
        return piled and gap > _FAR * width
    only_negative = value < 0 <= rest[0]
    if piled and (only_negative or gap > _NEAR * width or (not gap and value < 0)):
        return True
    if large:
        ratios = rest / value
        return gap > 0 and not ((ratios > 1 / _SAME_SIZE) & (ratios < _SAME_SIZE)).any()
    if len(rest) < _PILE_COUNT or not only_negative:
        return False
    return gap > 2 * np.median(np.diff(rest))


def suspects(values: np.ndarray, context: np.ndarray) -> list[float]:
    """The values of a column that look like codes, and lie apart from the others.

    The values in `context` stand in for the others where the column has none.
    """
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    large = _is_large_code(distinct)
    tried = large | np.isin(distinct, _SMALL_CODES)
    if not len(distinct):
        return []
    tried[[0, -1]] |= counts[[0, -1]] >= _PILE_COUNT
    found = []
    for index in np.flatnonzero(tried):
        others = ~large & (distinct != distinct[index])
        value, rest = float(distinct[index]), distinct[others]
        usual = float(np.median(counts[others])) if len(rest) else np.inf
        if not len(rest) and large[index]:
            rest = np.unique(context[np.isfinite(context)])
            rest = rest[~_is_large_code(rest)]
        with np.errstate(over="ignore"):
            if (
                _is_suspect(value, counts[index], large[index], rest, usual)
                if len(rest)
                else large[index]
            ):
                found.append(value)
    return found
