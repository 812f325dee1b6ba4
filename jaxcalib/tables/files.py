"""Find the table in a file: its separator or sheet, and its header row."""

import warnings
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from jaxcalib._util.text import suggestion
from jaxcalib.tables.grids import MAX_HEADER_ROW, MAX_TABLE_BYTES, Grid, Request, Row
from jaxcalib.tables.headings import as_headings, heading, match
from jaxcalib.tables.numerals import is_number
from jaxcalib.tables.rows import Body
from jaxcalib.tables.table import Table
from jaxcalib.tables.text_files import is_workbook, read_text, text_grids
lazy from jaxcalib.tables.workbooks import workbook_grids

_UNSUPPORTED = (".xls", ".xlsb", ".ods", ".numbers")
# To save time in a wide table, the search for the header stops after this many cells,
# provided that it has covered this many rows.
_SEARCH_CELLS, _MIN_SEARCH_ROWS = 50_000, 12
# This many rows of numbers, and cells in each, are enough to show whether a header fits them.
_SAMPLE_ROWS, _SAMPLE_CELLS = 5, 100


class HeaderScore(NamedTuple):
    """How much a row looks like the header. Scores compare as tuples, so earlier fields prevail."""

    has_names_and_numbers: bool = False
    known_names: int = 0
    numbers_under_names: int = 0
    numbers_after_row_names: int = 0
    is_not_title: bool = False


class Header(NamedTuple):
    """A grid's best candidate for the header, and the rows that were consumed to find it.

    An `error` in reading those rows is raised only if this grid is chosen: under the wrong
    separator, a valid file can seem to have unclosed quotes.
    """

    grid: Grid
    score: HeaderScore
    cells: list[str]
    above: list[Row]
    below: list[Row]
    error: ValueError | None

    @property
    def has_numbers(self) -> bool:
        """Whether there are rows of numbers that fit it."""
        return bool(self.score.numbers_under_names or self.score.numbers_after_row_names)


def read_table(
    path: Path,
    file: str,
    request: Request,
    sheet: str | None = None,
    taken: Collection[str | None] = (),
) -> Table:
    """The table at `path`. `file` is its name in messages.

    Without `sheet`, a workbook's sheet is chosen by its columns. Sheets in `taken` hold the
    study's other tables, and are chosen only if there is no other.
    """
    if path.suffix.lower() in _UNSUPPORTED:
        raise ValueError(f"{path} is in a format that is not read. Save it as .xlsx or as CSV.")
    if not is_workbook(file):
        return table_in_text(read_text(path, MAX_TABLE_BYTES), file, request)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # It warns of unsupported styles.
        if not (grids := workbook_grids(path, file)):
            raise ValueError(f"{file} is empty.")
        if sheet:
            return _table_under(_find_header(_named_sheet(grids, sheet), request.names), request)
        table = _table_under(_choose_sheet(grids, request, taken), request)
    if others := [grid for grid in grids if grid is not table.grid]:
        table.notes.append(f"its other sheets are {_sheet_names(others)}")
    return table


def table_in_text(text: str, file: str, request: Request) -> Table:
    """The table in the text of a `file`, under the separator that fits it best."""
    headers = [_find_header(grid, request.names) for grid in text_grids(text, file)]
    return _table_under(max(headers, key=_separator_score), request)


def _table_under(header: Header, request: Request) -> Table:
    if header.error:
        raise header.error
    if not header.cells and not header.above:
        raise ValueError(f"{header.grid.label} is empty.")
    if not (header.score.known_names or header.has_numbers):
        names = _expected_names(request)
        raise ValueError(f"{header.grid.label} needs a row of column names, such as {names}.")
    return Table(Body(header.grid, header.cells, header.above, header.below, request))


def _expected_names(request: Request) -> str:
    return ", ".join([*request.inputs, *request.outputs][:8])


def _separator_score(header: Header) -> tuple[bool, bool, HeaderScore, bool]:
    """How well a separator fits the file.

    Splitting the numbers into columns outweighs the count of known names, since splitting
    `t in s,y in g` at spaces also yields a known name.
    """
    splits_numbers = header.has_numbers and len(header.cells) > 1
    return header.score.has_names_and_numbers, splits_numbers, header.score, not header.error


def _sheet_names(grids: list[Grid]) -> str:
    return ", ".join(repr(grid.sheet) for grid in grids)


def _named_sheet(grids: list[Grid], sheet: str) -> Grid:
    for grid in grids:
        if str(grid.sheet).strip().casefold() == sheet.strip().casefold():
            return grid
    advice = suggestion(sheet, (str(grid.sheet) for grid in grids))
    raise ValueError(f"{grids[0].file} has no sheet {sheet!r}; {advice}")


def _choose_sheet(grids: list[Grid], request: Request, taken: Collection[str | None]) -> Header:
    """The header of the one visible sheet that fits the request best. A tie is refused."""
    file, visible = grids[0].file, [grid for grid in grids if not grid.hidden]
    candidates = [grid for grid in visible if grid.sheet not in taken] or visible
    headers = [_find_header(grid, request.names) for grid in candidates]
    for header in headers:
        if header.error:
            raise header.error

    def score(header: Header) -> tuple[bool, bool, bool]:
        columns = match(header.cells, request.names)
        has_inputs = all(name in columns for name in request.inputs)
        has_output = not request.outputs or any(name in columns for name in request.outputs)
        return has_inputs and has_output, bool(columns), header.has_numbers

    best_score = max(map(score, headers), default=(False, False, False))
    best, is_complete = [header for header in headers if score(header) == best_score], best_score[0]
    # An incomplete sheet may be one side of a join, unless the table could be on a hidden sheet.
    if len(best) == 1 and (is_complete or len(visible) == len(grids)):
        return best[0]
    advice = f'Name it with sheet = "..." in {request.section}.'
    if request.role == "tell":
        advice = "Save the results as a file of their own."
    if is_complete:
        sheets = _sheet_names([header.grid for header in best])
        raise ValueError(f"{file}: the sheets {sheets} could each be the table. {advice}")
    raise ValueError(
        f"{file}: no visible sheet has the columns {_expected_names(request)}; its sheets are "
        f"{_sheet_names(grids)}. {advice}"
    )


def _find_header(grid: Grid, names: Collection[str]) -> Header:
    """The row with most of the `names`, or else the row of words that best fits the numbers."""
    rows, error = _first_rows(grid)
    wanted = {heading(name).loose for name in names}
    headings = [as_headings(row.cells, grid.separator) for row in rows]
    known = [len({heading(cell).loose for cell in cells if cell} & wanted) for cells in headings]
    numeric = [any(map(is_number, row.cells)) for row in rows]

    def sample_below(index: int) -> list[Row]:
        """The first rows of numbers below a row, up to any header that is at least as good."""
        sample: list[Row] = []
        for below in range(index + 1, len(rows)):
            # One name beside numbers may be a row's label; several names make a header.
            may_be_header = known[index] > 1 or not numeric[below]
            is_rival = may_be_header and known[below] >= max(known[index], 1)
            if len(sample) == _SAMPLE_ROWS or is_rival:
                break
            if numeric[below]:
                sample.append(rows[below])
        return sample

    def score(index: int) -> HeaderScore:
        under, after = _count_numbers(headings[index], sample_below(index), grid.separator)
        gap_below = index + 1 < len(rows) and rows[index + 1].number > rows[index].number + 1
        is_title = gap_below or rows[index].cells[0].startswith("#")
        fits = bool(known[index] and under + after)
        return HeaderScore(fits, known[index], under, after, not is_title)

    candidates = [index for index in range(len(rows)) if known[index] or not numeric[index]]
    if not candidates:
        return Header(grid, HeaderScore(), [], rows, [], error)
    best = max(candidates, key=score)
    first = headings.index(headings[best])  # A repeated header counts from its first occurrence.
    return Header(grid, score(best), headings[best], rows[:first], rows[first + 1 :], error)


def _first_rows(grid: Grid) -> tuple[list[Row], ValueError | None]:
    """The rows in which to seek the header, and any error that cut their reading short."""
    rows: list[Row] = []
    cell_count = 0
    try:
        for row in grid.rows:
            rows.append(row)
            cell_count += len(row.cells)
            enough_cells = cell_count > _SEARCH_CELLS and len(rows) >= _MIN_SEARCH_ROWS
            if len(rows) >= MAX_HEADER_ROW or enough_cells:
                break
    except ValueError as error:
        return rows, error
    return rows, None


def _count_numbers(header: list[str], rows: list[Row], separator: str) -> tuple[int, int]:
    """Count the numbers in rows that fit the header, and in rows that are one cell longer."""
    under_names = after_row_names = 0
    for _, cells in rows:
        numeric = list(map(is_number, cells[:_SAMPLE_CELLS]))
        if len(cells) == len(header) or (separator != " " and not any(cells[len(header) :])):
            under_names += sum(flag for flag, name in zip(numeric, header, strict=False) if name)
        elif len(cells) == len(header) + 1:
            after_row_names += sum(numeric)
    return under_names, after_row_names
