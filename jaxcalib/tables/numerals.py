"""Read a cell as a number, as people and spreadsheets write it, and choose the decimal mark."""

import math
import re
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from jaxcalib.simulators.numerals import EXPONENT, INFINITY, to_float

DASHES = {"-", "--", "–", "—"}
_BLANKS = {"", "na", "n/a", "n.a.", "#n/a", "<na>", "null", "none", "missing", "?", ".", *DASHES}
# Windows' C library prints 1.#IND, 1.#QNAN and 1.#INF. Fortran fills an overflowed field with *.
_NAN = re.compile(r"[+-]? ( nan(\(\w*\))? | 1\.\#(ind|qnan)0* )", re.VERBOSE)
_OVERFLOW = rf"[+-]?({INFINITY}|1\.#inf0*)|\*{{3,}}"
_FAILURE = re.compile(
    r"fail(ed|ure)?|error|crash(ed)?|time(d[ _])?out|diverged|aborted|killed|cancell?ed"
    rf"|(not[ _]|un)converged|out[ _]of[ _]memory|{_OVERFLOW}"
)
# A number with a decimal point or comma, and no grouping of digits.
_UNGROUPED = re.compile(rf"[+-]? ( \d+(\.\d*|,\d+)? | [.,]\d+ ) {EXPONENT}?", re.VERBOSE)
# Fortran's 0.4321-104. This is stricter than in a log, since a cell may hold a range: 1.5-200.
_FORTRAN = re.compile(r"(?P<digits> [+-]?\d?\.\d{2,} ) (?P<power> [+-][1-3]\d\d )", re.VERBOSE)
_FIRST_GROUP = r"[+-]?[1-9]\d{0,2}"
_GROUPED = re.compile(
    rf"""(?P<whole> {_FIRST_GROUP} (?P<mark>[.,' ’]) \d{{3}} (?: (?P=mark) \d{{3}} )* )
         (?P<fraction> (?!(?P=mark)) [.,]\d* )?""",
    re.VERBOSE,
)
# 1.450 and 1,450 may each be over a thousand, or a little over one.
_AMBIGUOUS = re.compile(rf"{_FIRST_GROUP}(?P<mark>[.,])\d{{3}}")
_HUNDREDS = re.compile(r"[+-]?[1-9]\d\d")
_QUANTITY = re.compile(
    r"""=.+                                           # a formula
      | [<>≤≥~$€£] [ ]? [\d.,]+                       # a bound or a price
      | [+-]?\d+ ( [.,]\d+[ ]? | [ ] ) [^\d\s.,]\S*   # a number and a unit""",
    re.VERBOSE,
)
# The sign before a detection limit, and its side: negative if the value lies below the limit.
_LIMIT = re.compile(r"'?([<>]=?|[≤≥]) *(?=[-+−.,\d])")
INCLUSIVE = 2
_SIDES = {"<": -1, ">": 1, "<=": -INCLUSIVE, "≤": -INCLUSIVE, ">=": INCLUSIVE, "≥": INCLUSIVE}
_UNDETECTED = re.compile(r"[<>≤≥].*|n\.?d\.?|b\.?d\.?l\.?|b?lo[dq]|blq|not detected")
_FLOAT_CHARACTERS = re.compile(r"[0-9eE+.\-]*")
# Ambiguous cells are not thousands if that would make them this many times the column's others.
_IMPLAUSIBLE_RATIO = 100


def _normalise(cell: str) -> str:
    return " ".join(cell.lower().replace("−", "-").replace("–", "-").removeprefix("'").split())


def _numeral(cell: str) -> str | None:
    """The cell's number without grouping marks, or `None` if it is not a number."""
    if _UNGROUPED.fullmatch(cell):
        return cell
    cell = _normalise(cell)
    if _UNGROUPED.fullmatch(cell):
        return cell
    if fortran := _FORTRAN.fullmatch(cell):
        return f"{fortran['digits']}e{fortran['power']}"
    if grouped := _GROUPED.fullmatch(cell):
        return grouped["whole"].replace(grouped["mark"], "") + (grouped["fraction"] or "")
    return None


def is_number(cell: str) -> bool:
    """Whether the cell spells a number."""
    return _numeral(cell) is not None


def is_blank(cell: str) -> bool:
    """Whether the cell is empty, or has a placeholder such as NA."""
    return _normalise(cell) in _BLANKS


def is_missing(cell: str) -> bool:
    """Whether the cell is blank or NaN."""
    return is_blank(cell) or bool(_NAN.fullmatch(_normalise(cell)))


def is_failure(cell: str) -> bool:
    """Whether the cell says that a run failed."""
    return bool(_FAILURE.fullmatch(_normalise(cell)))


def is_quantity(cell: str) -> bool:
    """Whether the cell is meant as a number, though it may be a bound, a formula or have a unit."""
    return is_number(split_limit(cell)[1]) or bool(_QUANTITY.fullmatch(cell))


def has_limits(cells: list[str]) -> bool:
    """Whether any cell may be a limit. One pass over a column is far quicker than one a cell."""
    return not set("<>≤≥").isdisjoint("".join(cells))


def split_limit(cell: str) -> tuple[int, str]:
    """The side of a cell such as `<0.01` and its number; or 0 and the cell."""
    sign = _LIMIT.match(cell)
    return (_SIDES[sign[1]], cell[sign.end() :]) if sign else (0, cell)


def is_undetected(cell: str) -> bool:
    """Whether the cell says in words that a value lay beyond a detection limit."""
    return bool(_UNDETECTED.fullmatch(_normalise(cell)))


def spell(value: float) -> str:
    """The number as unambiguous text: 1.455 becomes `1.4550`."""
    text = repr(value)
    return f"{text}0" if _AMBIGUOUS.fullmatch(text) else text


def last_place(cell: str) -> float:
    """The value of one unit in a number's last digit: 0.01 for `3.14`."""
    digits, _, exponent = (_numeral(cell) or "").replace("d", "e").partition("e")
    decimals = len(digits.replace(",", ".").partition(".")[2])
    return float(f"0.{'0' * decimals}1e{exponent or 0}") * 10


def parse(cell: str, decimal: str | None = None) -> float:
    """The cell's value, or NaN if it is missing. `decimal` is the decimal mark, if known."""
    if (numeral := _numeral(cell)) is None:
        if is_missing(cell):
            return math.nan
        if cell.startswith("="):
            raise ValueError(
                f"the formula {cell!r:.40} was never calculated. Recalculate and save the file in "
                "a spreadsheet program, or write values"
            )
        raise ValueError(f"{cell!r:.40} is not a number. Correct it, or leave the cell blank")
    ambiguous = _AMBIGUOUS.fullmatch(_normalise(cell))
    if ambiguous and (mark := ambiguous["mark"]) != decimal:
        if decimal is None:
            raise ValueError(
                f"in {cell!r}, {mark!r} could mark decimals or thousands. Save the file "
                'with one decimal mark and no grouping of digits, or set decimal = "." or ","'
            )
        numeral = numeral.replace(mark, "")
    if math.isinf(value := to_float(numeral.replace(",", "."))):
        raise ValueError(f"{cell!r:.40} is too large. Correct it")
    return value


def parse_floats(cells: Sequence[str]) -> np.ndarray | None:
    """A fast path for a column of finite Python floats and empty cells; `None` for any other."""
    if not _FLOAT_CHARACTERS.fullmatch("".join(cells)):
        return None
    try:
        values = np.array([float(cell or "nan") for cell in cells])
    except ValueError:
        return None
    return None if np.isinf(values).any() else values


class DecimalMarks:
    """Decides, column by column, whether `1.450` is over a thousand or a little over one."""

    def __init__(
        self, columns: Sequence[Sequence[str]], separator: str, declared: str | None
    ) -> None:
        self.columns, self.declared = columns, declared
        self.separator = separator if len(columns) > 1 else ""

    @cached_property
    def _in_table(self) -> set[str]:
        return _evident_marks(self.columns)

    def for_column(self, cells: Sequence[str]) -> str | None:
        """The decimal mark by which to read these cells, or `None` if it is in doubt."""
        if not (ambiguous := list(filter(_is_ambiguous, cells))):
            return "."  # Either mark gives the same values.
        in_column = _evident_marks([cells])
        evident = in_column or self._in_table or ({"."} if self.separator == "," else set())
        if self.declared:
            return self.declared if self.declared in evident or not evident else None
        if len(evident) > 1:
            return None
        (mark,) = evident or {"," if self.separator == ";" else "."}
        if any(mark not in cell for cell in ambiguous):
            # The other mark is accepted for thousands only if a cell such as 1.234,5 confirms it.
            return mark if any(map(_groups_thousands, cells)) else None
        # Someone who writes 950 without decimals would not write 1.450 with a trailing zero.
        trailing_zero = any(cell.endswith("0") for cell in ambiguous)
        weak_evidence = not in_column and (not evident or self.separator == ";" or trailing_zero)
        return None if weak_evidence and _may_be_thousands(ambiguous, cells) else mark


def _is_ambiguous(cell: str) -> bool:
    return cell[-4:-3] in (".", ",") and bool(_AMBIGUOUS.fullmatch(_normalise(cell)))


def _evident_marks(columns: Sequence[Sequence[str]]) -> set[str]:
    """The marks that some cell can only be using for decimals."""
    marks = set()
    for mark in ".,":
        with_mark = (column for column in columns if mark in "".join(column))
        cells = (cell for column in with_mark for cell in column if mark in cell)
        if any(not _is_ambiguous(cell) and mark in (_numeral(cell) or "") for cell in cells):
            marks.add(mark)
    return marks


def _groups_thousands(cell: str) -> bool:
    """Whether the cell has a point or comma that can only be grouping its digits."""
    grouped = _GROUPED.fullmatch(_normalise(cell))
    return grouped is not None and grouped["mark"] in ".," and not _is_ambiguous(cell)


def _may_be_thousands(ambiguous: Sequence[str], column: Sequence[str]) -> bool:
    """Whether thousands would fit the column: 1.450 beside 950 would, 98.512 beside 100 not."""
    hundreds = [abs(int(cell)) for cell in column if _HUNDREDS.fullmatch(cell)]
    thousands = (abs(parse(cell.replace(",", "").replace(".", ""))) for cell in ambiguous)
    return bool(hundreds) and min(thousands) < _IMPLAUSIBLE_RATIO * max(hundreds)
