"""Numbers as people, spreadsheets and programs spell them."""

import math
import re
from collections.abc import Sequence

import numpy as np

DASHES = {"-", "--", "–", "—"}
_BLANKS = {"", "na", "n/a", "n.a.", "#n/a", "<na>", "null", "none", "missing", "?", ".", *DASHES}
_NAN = re.compile(r"[+-]?(nan(\(\w*\))?|1\.#(ind|qnan)0*)")
_FAILURE = re.compile(
    r"fail(ed|ure)?|error|crash(ed)?|time(d[ _])?out|diverged|aborted|killed|cancell?ed"
    r"|(not[ _]|un)converged|out[ _]of[ _]memory"
    r"|[+-]?(inf(inity)?|1\.#inf0*)|\*{3,}"
)
_PLAIN = re.compile(r"[+-]?(\d+(\.\d*|,\d+)?|[.,]\d+)([ed][+-]?\d+)?")
# Fortran drops the E from an exponent of three digits.
_FORTRAN = re.compile(r"([+-]?\d?\.\d{2,})([+-][1-3]\d\d)")
_GROUPED = re.compile(r"([+-]?[1-9]\d{0,2}([.,' ’])\d{3}(?:\2\d{3})*)((?!\2)[.,]\d*)?")
# 1.450 and 1,450 may each be over a thousand, or a little over one.
_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")
_QUANTITY = re.compile(r"=.+|[<>≤≥~$€£] ?[\d.,]+|[+-]?\d+([.,]\d+ ?| )[^\d\s.,]\S*")
_SIMPLE = re.compile(r"[0-9eE+.\-]*")


def _tidy(cell: str) -> str:
    return " ".join(cell.lower().replace("−", "-").replace("–", "-").removeprefix("'").split())


def _spelling(cell: str) -> str | None:
    """The number without its grouping marks, if the cell is one."""
    if _PLAIN.fullmatch(cell) or _PLAIN.fullmatch(cell := _tidy(cell)):
        return cell
    if fortran := _FORTRAN.fullmatch(cell):
        return f"{fortran[1]}e{fortran[2]}"
    if grouped := _GROUPED.fullmatch(cell):
        return grouped[1].replace(grouped[2], "") + (grouped[3] or "")
    return None


def is_number(cell: str) -> bool:
    """Whether the cell spells a number."""
    return _spelling(cell) is not None


def is_blank(cell: str) -> bool:
    """Whether the cell is empty, or has a sign such as NA that stands for an empty cell."""
    return _tidy(cell) in _BLANKS


def is_missing(cell: str) -> bool:
    """Whether the cell is blank or NaN."""
    return is_blank(cell) or bool(_NAN.fullmatch(_tidy(cell)))


def is_failure(cell: str) -> bool:
    """Whether the cell says that a run failed."""
    return bool(_FAILURE.fullmatch(_tidy(cell)))


def is_quantity(cell: str) -> bool:
    """Whether the cell is meant as a number, though it may be a bound, a formula or have a unit."""
    return is_number(cell) or bool(_QUANTITY.fullmatch(cell))


def decimal_mark(cell: str) -> str | None:
    """The mark that the cell can only be using for decimals, if it has one."""
    if is_ambiguous(cell):
        return None
    return next((mark for mark in ".," if mark in (_spelling(cell) or "")), None)


def grouping_mark(cell: str) -> str | None:
    """The mark that the cell can only be using for thousands, if it has one."""
    grouped = _GROUPED.fullmatch(_tidy(cell))
    return grouped[2] if grouped and not is_ambiguous(cell) else None


def is_ambiguous(cell: str) -> bool:
    """Whether the cell's one mark could be for decimals or for thousands."""
    return cell[-4:-3] in (".", ",") and bool(_AMBIGUOUS.fullmatch(_tidy(cell)))


def spell(value: float) -> str:
    """The number as text that can be read in one way only."""
    text = repr(value)
    return f"{text}0" if _AMBIGUOUS.fullmatch(text) else text


def last_place(cell: str) -> float:
    """The worth of one unit in the last digit of a number: 0.01 for `3.14`."""
    digits, _, exponent = (_spelling(cell) or "").replace("d", "e").partition("e")
    decimals = len(digits.replace(",", ".").partition(".")[2])
    return float(f"0.{'0' * decimals}1e{exponent or 0}") * 10


def parse(cell: str, decimal: str | None = None) -> float:
    """The cell's value, or NaN if it has none. `decimal` is the decimal mark, if that is known."""
    if (spelling := _spelling(cell)) is None:
        if is_missing(cell):
            return math.nan
        if cell.startswith("="):
            raise ValueError(
                f"the formula {cell!r:.40} was never calculated. Recalculate and save the file in "
                "a spreadsheet program, or write values"
            )
        raise ValueError(f"{cell!r:.40} is not a number. Correct it, or leave the cell blank")
    if (ambiguous := _AMBIGUOUS.fullmatch(_tidy(cell))) and ambiguous[1] != decimal:
        if decimal is None:
            raise ValueError(
                f"in {cell!r}, {ambiguous[1]!r} could mark decimals or thousands. Save the file "
                'with one decimal mark and no grouping of digits, or set decimal = "." or ","'
            )
        spelling = spelling.replace(ambiguous[1], "")
    if math.isinf(value := float(spelling.replace(",", ".").replace("d", "e"))):
        raise ValueError(f"{cell!r:.40} is too large. Correct it")
    return value


def parse_simple(cells: Sequence[str]) -> np.ndarray | None:
    """The values, at speed, if every cell is empty or a finite number with a decimal point."""
    if not _SIMPLE.fullmatch("".join(cells)):
        return None
    try:
        values = np.array([float(cell or "nan") for cell in cells])
    except ValueError:
        return None
    return None if np.isinf(values).any() else values
