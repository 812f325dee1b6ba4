"""Find the one table that a study means in a text file or a workbook."""

import warnings
from collections.abc import Collection
from pathlib import Path

from jaxcalib._util.text import suggestion
from jaxcalib.tables.body import Body
from jaxcalib.tables.delimited import split_text
from jaxcalib.tables.grids import Grid, Request
from jaxcalib.tables.header import Header, find_header
from jaxcalib.tables.headings import match
from jaxcalib.tables.table import Table
from jaxcalib.tables.text_files import is_workbook

_UNREAD = (".xls", ".xlsb", ".ods", ".numbers")


def _titles(grids: list[Grid]) -> str:
    return ", ".join(repr(grid.sheet) for grid in grids)


def _named_sheet(grids: list[Grid], sheet: str) -> Grid:
    for grid in grids:
        if str(grid.sheet).strip().casefold() == sheet.strip().casefold():
            return grid
    mend = suggestion(sheet, (str(grid.sheet) for grid in grids))
    raise ValueError(f"{grids[0].file} has no sheet {sheet!r}; {mend}")


def _only_sheet(grids: list[Grid], request: Request, taken: Collection[str | None]) -> Header:
    """The visible sheet that has the table. A sheet that is `taken` has another of the tables."""
    file, visible = grids[0].file, [grid for grid in grids if not grid.hidden]
    free = [grid for grid in visible if grid.sheet not in taken] or visible
    headers = [find_header(grid, request.names) for grid in free]
    for header in headers:
        if header.error:
            raise header.error

    def standing(header: Header) -> tuple[bool, bool, bool]:
        found = match(header.cells, request.names)
        outputs = not request.outputs or any(name in found for name in request.outputs)
        return (
            outputs and all(name in found for name in request.inputs),
            bool(found),
            header.has_numbers,
        )

    best = max(map(standing, headers), default=(False, False, False))
    rivals = [header for header in headers if standing(header) == best]
    if len(rivals) == 1 and (best[0] or len(visible) == len(grids)):
        return rivals[0]
    mend = f'Name it with sheet = "..." in {request.section}.'
    if request.role == "tell":
        mend = "Save the results as a file of their own."
    if best[0]:
        sheets = _titles([header.grid for header in rivals])
        raise ValueError(f"{file}: the sheets {sheets} could each be the table. {mend}")
    names = ", ".join([*request.inputs, *request.outputs][:8])
    raise ValueError(
        f"{file}: no visible sheet has the columns {names}; its sheets are {_titles(grids)}. {mend}"
    )


def _fit(header: Header) -> tuple:
    """How well a separator fits. The words of a heading may be names without being columns."""
    splits_numbers = header.has_numbers and len(header.cells) > 1
    return header.rank.is_named_and_fits, splits_numbers, header.rank, not header.error


def _table(header: Header, request: Request) -> Table:
    if header.error:
        raise header.error
    if not header.cells and not header.above:
        raise ValueError(f"{header.grid.label} is empty.")
    if not (header.rank.known_names or header.has_numbers):
        names = ", ".join([*request.inputs, *request.outputs][:8])
        raise ValueError(f"{header.grid.label} needs a row of column names, such as {names}.")
    return Table(Body(header, request))


def read_table(
    path: Path,
    file: str,
    request: Request,
    sheet: str | None = None,
    taken: Collection[str | None] = (),
) -> Table:
    """The table at `path`, which the user calls `file`."""
    if path.suffix.lower() in _UNREAD:
        raise ValueError(f"{path} is in a format that is not read. Save it as .xlsx or as CSV.")
    if not is_workbook(file):
        headers = [find_header(grid, request.names) for grid in split_text(path, file)]
        return _table(max(headers, key=_fit), request)

    from jaxcalib.tables.workbooks import open_sheets  # Slow to import; most studies need none.

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # Of styles and extensions.
        if not (grids := open_sheets(path, file)):
            raise ValueError(f"{file} is empty.")
        if sheet:
            return _table(find_header(_named_sheet(grids, sheet), request.names), request)
        table = _table(_only_sheet(grids, request, taken), request)
    if others := [grid for grid in grids if grid is not table.grid]:
        table.notes.append(f"its other sheets are {_titles(others)}")
    return table
