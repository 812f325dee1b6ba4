"""Find the names in users' tables, and match them to the declared ones.

DataFrames, Series and the like are known by their attributes, so no such library is imported.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

Names = tuple[str, ...]

# What pandas, NumPy and Polars call the columns of a table that has no names.
_UNNAMED = "{}", "f{}", "column_{}"
# Whole numbers that count up from beyond this are years or the like, not the numbers of columns.
_LAST_COLUMN = 1000
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def is_series(value: Any) -> bool:
    """Whether `value` is a pandas Series, which may stand for a row or for a column."""
    return hasattr(value, "iloc") and value.ndim == 1


def columns_of(value: Any, series_is_row: bool = True) -> tuple[Names | None, list[Any]] | None:
    """The names and the columns of a table or of one row; `None` if `value` is a plain array."""
    if hasattr(value, "dims") and getattr(value, "ndim", None) in (1, 2):  # An xarray.DataArray.
        value = value.to_pandas()
    if is_series(value):
        if not series_is_row or all(isinstance(label, Integral) for label in value.index):
            return None
        items = list(value.items())
    elif isinstance(value, Mapping) or hasattr(value, "iloc"):
        items = list(value.items())
    elif isinstance(value, tuple):
        items = list(zip(getattr(value, "_fields", ()), value, strict=False))
    else:
        labels = getattr(getattr(value, "dtype", None), "names", None)
        labels = labels or getattr(value, "column_names", None) or getattr(value, "columns", ())
        items = [(label, value[label]) for label in labels]
    if not items:
        return None
    return _as_names(label for label, _ in items), [column for _, column in items]


def _as_names(labels: Any) -> Names | None:
    """`labels` as text, with one spelling for each number; `None` if they are 0, 1, 2, …."""
    names = tuple(f"{float(n):.12g}" if _NUMBER.fullmatch(n) else n for n in map(str, labels))
    return None if names == tuple(map(str, range(len(names)))) else names


def element_names(name: str, size: int) -> Names:
    """The names of a vector's elements."""
    return tuple(f"{name}[{index}]" for index in range(size))


def grouped(names: Names) -> dict[str, int | slice]:
    """The place of each name among the `names`, with `k[0]`, `k[1]`, ... as one vector `k`."""
    places: dict[str, int | slice] = {}
    start = 0
    while start < len(names):
        stem, end = names[start].removesuffix("[0]"), start
        while end < len(names) and names[end] == f"{stem}[{end - start}]":
            end += 1
        is_vector = end - start > 1 and stem not in names
        places |= {stem: slice(start, end)} if is_vector else {names[start]: start}
        start = end if is_vector else start + 1
    return places


def positions(given: Names | None, wanted: Names | None, what: str) -> list[int] | None:
    """Where each `wanted` name lies among those `given`; `None` if the order needs no change.

    Names that do not match are refused. Labels that merely number the columns are not.
    """
    if given is None or wanted is None or given == wanted:
        return None
    if sorted(given) == sorted(wanted) and not repeated(given):
        place = {name: index for index, name in enumerate(given)}
        return [place[name] for name in wanted]
    numbered = [all(map(_NUMBER.fullmatch, names)) for names in (given, wanted)]
    if all(numbered):
        unnamed = _are_default_labels(given) and _are_default_labels(wanted)
    else:
        unnamed = any(numbered) or _are_default_labels(given)
    if unnamed:
        return None
    faults = {
        "lacks": sorted(set(wanted) - set(given)),
        "has the unknown": sorted(set(given) - set(wanted)),
        "repeats": repeated(given),
    }
    fault = " and ".join(f"{verb} {listed(names)}" for verb, names in faults.items() if names)
    raise ValueError(
        f"{what} is read by name, and {fault or 'is ambiguous'}. Give it exactly "
        f"{listed(wanted)}, in any order, or give a plain array in that order."
    )


def without_affix(given: Names, wanted: Names) -> Names:
    """Names such as `p_sd, q_sd` as `p, q`, if that makes them the `wanted` ones."""
    for name in wanted:
        for match in re.finditer(re.escape(name), given[0]):
            before, after = given[0][: match.start()], given[0][match.end() :]
            bare = {before + each + after: each for each in wanted}
            if bare.keys() == set(given):
                return tuple(bare[each] for each in given)
    return given


def _are_default_labels(names: Names) -> bool:
    """Whether `names` are a library's default labels, or a slice of them."""
    first = int(names[0]) if names and names[0].isdecimal() else 0
    numbers = range(first, first + len(names))
    return first < _LAST_COLUMN and any(names == tuple(map(p.format, numbers)) for p in _UNNAMED)


def repeated(names: Sequence[str]) -> list[str]:
    """The names that occur more than once."""
    return [name for name, count in Counter(names).items() if count > 1]


def listed(names: Sequence[str]) -> str:
    """The first few `names`, quoted."""
    return ", ".join([*map(repr, names[:8]), *(["…"] if len(names) > 8 else [])])


def check_row_labels(**tables: Any) -> None:
    """Refuse pandas objects that label the same rows in different orders."""
    earlier: list[tuple[str, Any]] = []
    for name, index in ((n, t.index) for n, t in tables.items() if hasattr(t, "iloc")):
        if any(index.equals(known) for _, known in earlier):
            continue
        others = (
            n for n, known in earlier if len(known) == len(index) and set(known) == set(index)
        )
        if first := next(others, None):
            raise ValueError(
                f"{first} and {name} label the same rows in different orders. Pair them by label, "
                f"with {name}.loc[{first}.index], or by position, with .reset_index(drop=True) on "
                "both."
            )
        earlier.append((name, index))
