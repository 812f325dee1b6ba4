"""Find the row of column names."""

from collections.abc import Collection
from typing import NamedTuple

from jaxcalib.tables.grids import Grid, Row
from jaxcalib.tables.headings import heading
from jaxcalib.tables.numerals import is_number

# The header must lie within so many rows; an instrument may write hundreds above it.
HEAD_ROWS = 1000
# In a wide table, fewer rows are searched, but never fewer than `_LEAST_ROWS`.
_HEAD_CELLS, _LEAST_ROWS = 50_000, 12
# So many rows of numbers below a header, and so many of their cells, show whether it fits them.
_SAMPLE_ROWS, _SAMPLE_CELLS = 5, 100


class Rank(NamedTuple):
    """How like a header a row is. The fields are in the order of their weight."""

    is_named_and_fits: bool
    known_names: int
    numbers_under_names: int
    numbers_beside_row_names: int
    is_no_title: bool = False


class Header(NamedTuple):
    """The likeliest header of a grid, with the rows that were read in finding it.

    `error` is what stopped that reading early, if anything did.
    """

    grid: Grid
    rank: Rank
    number: int
    cells: list[str]
    above: list[Row]
    below: list[Row]
    error: ValueError | None

    @property
    def has_numbers(self) -> bool:
        """Whether there are rows of numbers that fit it."""
        return bool(self.rank.numbers_under_names or self.rank.numbers_beside_row_names)


def as_headings(cells: list[str], separator: str) -> list[str]:
    """A row's cells as headings. Between spaces, `# t (s), y (m)` has two of them."""
    if separator != " ":
        return cells
    headings: list[list[str]] = []
    depth = 0
    for word in cells[1:] if cells[0] in ("#", "%", "!") else cells:
        if headings and (depth > 0 or word.startswith(("(", "["))):
            headings[-1].append(word)
        else:
            headings.append([word])
        depth += word.count("(") + word.count("[") - word.count(")") - word.count("]")
    return [" ".join(words).removesuffix(",") for words in headings]


def _head(grid: Grid) -> tuple[list[Row], ValueError | None]:
    rows, cells = list[Row](), 0
    try:
        for row in grid.rows:
            rows.append(row)
            cells += len(row.cells)
            if len(rows) >= HEAD_ROWS or (cells > _HEAD_CELLS and len(rows) >= _LEAST_ROWS):
                break
    except ValueError as error:
        return rows, error
    return rows, None


def _rank(cells: list[str], known: int, sample: list[Row], separator: str, is_title: bool) -> Rank:
    under = beside = 0
    for _, own in sample:
        numbers = list(map(is_number, own[:_SAMPLE_CELLS]))
        if len(own) == len(cells) or (separator != " " and not any(own[len(cells) :])):
            under += sum(number for number, name in zip(numbers, cells, strict=False) if name)
        elif len(own) == len(cells) + 1:
            beside += sum(numbers)
    return Rank(bool(known and under + beside), known, under, beside, not is_title)


def find_header(grid: Grid, names: Collection[str]) -> Header:
    """The row with most of the `names`; or failing that, the row of words that best fits."""
    (rows, error), wanted = _head(grid), {heading(name).loose for name in names}
    headings = [as_headings(row.cells, grid.separator) for row in rows]
    known = [len({heading(cell).loose for cell in own if cell} & wanted) for own in headings]
    numeric = [any(map(is_number, row.cells)) for row in rows]

    def sample(index: int) -> list[Row]:
        """The first rows of numbers below a row, unless a better header comes first."""
        found: list[Row] = []
        for below in range(index + 1, len(rows)):
            # One name beside numbers may be a row's label; several make a header.
            may_head = known[index] > 1 or not numeric[below]
            is_better = may_head and known[below] >= max(known[index], 1)
            if len(found) == _SAMPLE_ROWS or is_better:
                break
            if numeric[below]:
                found.append(rows[below])
        return found

    def is_title(index: int) -> bool:
        """Whether the row is a comment, or has an empty row below it."""
        spaced = any(row.number > rows[index].number + 1 for row in rows[index + 1 : index + 2])
        return spaced or rows[index].cells[0].startswith("#")

    ranks = {
        index: _rank(headings[index], known[index], sample(index), grid.separator, is_title(index))
        for index in range(len(rows))
        if known[index] or not numeric[index]
    }
    if not ranks:
        return Header(grid, Rank(False, 0, 0, 0), 0, [], rows, [], error)
    best = max(ranks, key=ranks.__getitem__)
    first = headings.index(headings[best])
    above, below = rows[:first], rows[first + 1 :]
    return Header(grid, ranks[best], rows[first].number, headings[best], above, below, error)
