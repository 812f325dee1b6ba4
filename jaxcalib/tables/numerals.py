"""Numbers as people and spreadsheets spell them."""

import math
import re
from collections.abc import Iterable

MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "–", "—", "?", "."}
_PLAIN = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([ed][+-]?\d+)?")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(?P<group>[.,' ’])\d{3}((?P=group)\d{3})*([.,]\d*)?")
# A thousand and more, or a little over one?
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")


def _tidy(cell: str) -> str:
    return " ".join(cell.lower().replace("−", "-").removeprefix("'").split())


def _spelling(cell: str) -> str | None:
    """The number without its grouping marks, if it is one."""
    cell = _tidy(cell)
    if not _PLAIN.fullmatch(cell) and (grouped := _GROUPED.fullmatch(cell)):
        whole, fraction = cell[: grouped.start(3)] if grouped[3] else cell, grouped[3] or ""
        if fraction[:1] != grouped["group"]:
            cell = whole.replace(grouped["group"], "") + fraction
    return cell if _PLAIN.fullmatch(cell) else None


def is_number(cell: str) -> bool:
    """Whether the cell spells a number."""
    return _spelling(cell) is not None


def is_missing(cell: str) -> bool:
    """Whether the cell is blank, or says that there is no value."""
    return _tidy(cell) in MISSING


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """The marks that some of the cells can only be using as decimal ones."""
    sure = (_spelling(cell) or "" for cell in cells if not _EITHER.fullmatch(_tidy(cell)))
    return {mark for cell in sure for mark in ".," if mark in cell}


def parse(cell: str, marks: set[str]) -> float:
    """The cell's value, or NaN if it has none, in a file that uses these decimal `marks`."""
    if is_missing(cell):
        return math.nan
    if (spelling := _spelling(cell)) is None:
        raise ValueError(f"{cell!r:.40} is not a number. Correct it, or leave the cell blank")
    if (either := _EITHER.fullmatch(_tidy(cell))) and (marks or {"."}) != {either[1]}:
        raise ValueError(
            f"in {cell!r}, {either[1]!r} could mark decimals or thousands. Save the file with one "
            "decimal mark and no grouping of digits"
        )
    if math.isinf(value := float(spelling.replace(",", ".").replace("d", "e"))):
        raise ValueError(f"{cell!r} is too large. Correct it")
    return value
