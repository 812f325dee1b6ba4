"""Decide whether `1.450` is over a thousand, or a little over one."""

import re
from collections.abc import Sequence
from functools import cached_property
from itertools import chain

from jaxcalib.tables.numerals import decimal_mark, grouping_mark, is_ambiguous, parse

_HUNDREDS = re.compile(r"[+-]?[1-9]\d\d")
# Thousands do not continue a column's hundreds if all are so many times as large.
_LEAP = 100


def _shown(columns: Sequence[Sequence[str]]) -> set[str]:
    """The marks that some cell can only be using for decimals."""
    return {
        mark
        for mark in ".,"
        if any(
            decimal_mark(cell) == mark
            for cell in chain.from_iterable(own for own in columns if mark in "".join(own))
            if mark in cell
        )
    }


def _may_continue_hundreds(cells: Sequence[str], ambiguous: Sequence[str]) -> bool:
    """Whether the cells may be thousands, as 1.450 beside 950 may, and 98.512 beside 100 not."""
    hundreds = [abs(int(cell)) for cell in cells if _HUNDREDS.fullmatch(cell)]
    thousands = (abs(parse(cell.replace(",", "").replace(".", ""))) for cell in ambiguous)
    return bool(hundreds) and min(thousands) < _LEAP * max(hundreds)


class Decimals:
    """What a table shows of its decimal mark. `stated` is the mark that its user has given."""

    def __init__(
        self, columns: Sequence[Sequence[str]], separator: str, stated: str | None
    ) -> None:
        self.columns, self.stated = columns, stated
        self.separator = separator if len(columns) > 1 else ""

    @cached_property
    def _in_table(self) -> set[str]:
        return _shown(self.columns)

    def mark(self, cells: Sequence[str]) -> str | None:
        """The mark by which to read a column; `None` if the table leaves that in doubt."""
        if not (ambiguous := list(filter(is_ambiguous, cells))):
            return "."
        in_column = _shown([cells])
        shown = in_column or self._in_table or ({"."} if self.separator == "," else set())
        if self.stated and (self.stated in shown or not shown):
            return self.stated
        mark, *others = shown or {"," if self.separator == ";" else "."}
        if others or self.stated:
            return None
        if any(mark not in cell for cell in ambiguous):
            return mark if any(grouping_mark(cell) in (".", ",") for cell in cells) else None
        # Whoever writes 950 without decimals does not write 1.450 with a needless zero.
        unsure = not shown or self.separator == ";" or any(own[-1] == "0" for own in ambiguous)
        return (
            None if unsure and not in_column and _may_continue_hundreds(cells, ambiguous) else mark
        )
