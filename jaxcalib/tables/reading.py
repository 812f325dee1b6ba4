"""The account of what was read from a table, which every command gives."""

from typing import Any, NamedTuple

# A sentence names so many of the rows that were left out for one reason; the JSON form has all.
_NAMED_ROWS = 5


def _listed(rows: list[int]) -> str:
    named = ", ".join(map(str, rows[:_NAMED_ROWS]))
    if len(rows) > _NAMED_ROWS:
        named += f" and {len(rows) - _NAMED_ROWS:,} more"
    return f"row {named}" if len(rows) == 1 else f"rows {named}"


class Reading(NamedTuple):
    """What was read from one table.

    Attributes:
        role: `"field"`, `"runs"`, `"environment"`, `"candidates"` or `"tell"`.
        columns: The heading of the column that was read for each of the study's names.
        left_out: The numbers in the file of the rows that were not used, by the reason.
    """

    role: str
    file: str
    sheet: str | None
    rows_used: int
    columns: dict[str, str]
    left_out: dict[str, list[int]]

    @property
    def sentence(self) -> str:
        """The account in plain text."""
        place = f"{self.file}, sheet {self.sheet!r}" if self.sheet else self.file
        reasons = "; ".join(f"{_listed(rows)} ({why})" for why, rows in self.left_out.items())
        used = f"{self.rows_used:,} row(s) used"
        return f"Read {place} ({self.role}): {used}; left out {reasons or 'none'}."

    @property
    def figures(self) -> dict[str, Any]:
        """The account for `--json`."""
        left_out = [{"reason": why, "rows": rows} for why, rows in self.left_out.items()]
        count = sum(map(len, self.left_out.values()))
        return self._asdict() | {"rows_left_out": count, "left_out": left_out}
