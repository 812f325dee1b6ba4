"""The names that runs and observations came with, kept until the declared ones are known."""

from typing import Any, NamedTuple

from jaxcalib._util.arrays import labelled, leaf, reordered
from jaxcalib._util.modules import with_fields
from jaxcalib._util.names import Names, check_row_labels, is_series, positions


class Columns(NamedTuple):
    """The names that the columns of some data came with.

    Attributes:
        titles: The `name` of `x` and of `theta`, if they came as Series. These only reveal a swap.
        pinned: Whether unnamed runs were joined to named ones, which forbids reordering columns.
    """

    x: Names | None = None
    theta: Names | None = None
    y: Names | None = None
    titles: tuple[str | None, str | None] = (None, None)
    pinned: bool = False


def read_columns(**parts: Any) -> tuple[dict[str, Any], Columns]:
    """Each part as floats, and their names. A Series is a column, unless there is one row."""
    read = {name: labelled(part, name, series_is_row=False) for name, part in parts.items()}
    if any(_is_one_row(*part) for part in read.values()):
        read = {name: labelled(part, name, _has_labels(part)) for name, part in parts.items()}
    else:
        check_row_labels(**parts)
    arrays = {name: a[None] if names and a.ndim == 1 else a for name, (a, names) in read.items()}
    x, theta = (_title(parts.get(name)) for name in ("x", "theta"))
    labels = {name: names for name, (_, names) in read.items()}
    return arrays, Columns(labels.get("x"), labels.get("theta"), labels["y"], (x, theta))


def _is_one_row(array: Any, names: Names | None) -> bool:
    return array.shape[:1] == (1,) or (names is not None and array.ndim == 1)


def _title(part: Any) -> str | None:
    return part.name if is_series(part) and isinstance(part.name, str) else None


def _has_labels(part: Any) -> bool:
    """Whether a Series that makes up one row of data has the names in its index."""
    return is_series(part) and (len(part) > 1 or _title(part) is None)


def with_columns[Data](data: Data, columns: Columns, **parts: Any) -> Data:
    """`data` with these names for its columns, and some of its `parts` replaced."""
    return with_fields(data, columns=columns, **parts)


def arranged(data: Any, what: str, wanted: Columns) -> Any:
    """`data` with each part that has names in the `wanted` order."""
    columns, parts = data.columns, {}
    for part in "x", "theta", "y":
        names = getattr(wanted, part)
        if (order := positions(getattr(columns, part), names, f"{what}.{part}")) is None:
            continue
        if columns.pinned:
            raise ValueError(
                f"Runs without names were joined to runs whose {part} is not in the order "
                f"{names}. Put the named columns in that order before you join them."
            )
        parts[part] = leaf(reordered(getattr(data, part), order))
        columns = columns._replace(**{part: tuple(getattr(columns, part)[i] for i in order)})
    return with_columns(data, columns, **parts) if parts else data
