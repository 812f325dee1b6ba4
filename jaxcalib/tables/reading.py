"""The account of what was read from a table, which every command gives."""

from collections.abc import Sequence
from typing import Any, NamedTuple

# A sentence names so many rows or columns of one kind; the JSON form has them all.
_NAMED = 6


def _listed(items: Sequence[Any]) -> str:
    named = ", ".join(map(str, items[:_NAMED]))
    return f"{named} and {len(items) - _NAMED:,} more" if len(items) > _NAMED else named


class Reading(NamedTuple):
    """What was read from one table.

    Attributes:
        role: `"field"`, `"runs"`, `"environment"`, `"candidates"` or `"tell"`.
        columns: The heading of the column that was read for each of the study's names.
        other_columns: The headings of those that were not read.
        left_out: The numbers in the file of the rows that were not used, by the reason.
        notes: How it was joined, how many runs failed, and the like.
    """

    role: str
    file: str
    sheet: str | None
    rows_used: int
    columns: dict[str, str]
    other_columns: list[str]
    left_out: dict[str, list[int]]
    notes: list[str]

    @property
    def rows_left_out(self) -> int:
        """How many rows were not used, not counting empty ones and the header."""
        return sum(map(len, self.left_out.values()))

    @property
    def sentence(self) -> str:
        """The account in plain text."""
        place = f"{self.file}, sheet {self.sheet!r}" if self.sheet else self.file
        counts = f"{self.rows_used:,} row(s) used, {self.rows_left_out:,} left out"
        if reasons := [f"row {_listed(rows)}: {why}" for why, rows in self.left_out.items()]:
            counts += f" ({'; '.join(reasons)})"
        columns = [
            repr(cell) if cell == name else f"{cell!r} as {name}"
            for name, cell in self.columns.items()
        ]
        parts = [counts, f"columns {_listed(columns) or 'none'}"]
        if self.other_columns:
            parts.append(f"not read: {_listed(list(map(repr, self.other_columns)))}")
        return f"Read {place} ({self.role}): {'; '.join(parts + self.notes)}."

    @property
    def figures(self) -> dict[str, Any]:
        """The account for `--json`."""
        left_out = [{"reason": why, "rows": rows} for why, rows in self.left_out.items()]
        return self._asdict() | {"rows_left_out": self.rows_left_out, "left_out": left_out}
