"""The sheets of an Excel workbook as rows of cells."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from zipfile import ZipFile

from openpyxl.reader.excel import ExcelReader
from openpyxl.utils.cell import coordinate_to_tuple, range_boundaries

from jaxcalib.tables.grids import MAX_UNPACKED_BYTES, MAX_WORKBOOK_BYTES, Grid, Merge, Row
from jaxcalib.tables.numerals import spell
from jaxcalib.tables.text_files import check_size

_SHEET_ROWS = 2**20
_TRUE = ("1", "true")
# Most sheets have no formula, merged cell or hidden row, and need no second pass.
_SPECIAL = re.compile(rb"mergeCell|hidden=.[1t]|[<:]f[\s>/]")
_TOTAL = re.compile(r"\$?\b([A-Z]{1,3})\$?\d+:\$?\1\$?\d+\b")


@contextmanager
def _opening(file: str) -> Iterator[None]:
    """A damaged workbook makes openpyxl raise errors of every type."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(
            f"{file} cannot be read as a workbook ({error!s:.100}). Save it again as .xlsx, "
            "without a password, or as CSV."
        ) from error


def _awaits_calculation(workbook_xml: bytes) -> bool:
    """Whether the writer left the formulas to be calculated, and so stored 0 for each.

    openpyxl cannot say: it reports `fullCalcOnLoad` for a workbook that does not set it.
    """
    return any(
        own.get("fullCalcOnLoad") in _TRUE or own.get("calcOnSave") in ("0", "false")
        for own in ElementTree.fromstring(workbook_xml).findall("{*}calcPr")
    )


class _Structure:
    """What openpyxl does not give when it streams a sheet: formulas, merges and hidden rows."""

    def __init__(self, grid: Grid, xml: bytes, uncalculated: bool) -> None:
        self.grid, self.uncalculated = grid, uncalculated
        self.formulas: dict[int, dict[int, str]] = {}
        self.merges: dict[int, list[Merge]] = {}
        if _SPECIAL.search(xml):
            for _, element in ElementTree.iterparse(io.BytesIO(xml)):
                self._note(element)

    def _note(self, element: ElementTree.Element) -> None:
        tag = element.tag.rpartition("}")[2]
        if tag == "c" and any(child.tag.endswith("}f") for child in element):
            self._note_formula(element)
        elif tag == "mergeCell":
            left, top, right, bottom = range_boundaries(element.attrib["ref"])
            self.merges.setdefault(top, []).append(Merge(top, bottom, range(left - 1, right)))
        elif tag == "row":
            if element.get("hidden") in _TRUE:
                self.grid.hidden_rows.add(int(element.attrib["r"]))
            element.clear()

    def _note_formula(self, cell: ElementTree.Element) -> None:
        place, formula, value = cell.attrib["r"], cell.findtext("{*}f", ""), cell.findtext("{*}v")
        row, column = coordinate_to_tuple(place)
        if (self.uncalculated and value in ("0", "0.0")) or not (value or cell.get("t") == "str"):
            self.formulas.setdefault(row, {})[column - 1] = f"={formula}"
        elif "!" not in formula and place.rstrip("0123456789") in _TOTAL.findall(formula):
            self.grid.totals.add((row, column - 1))


def _text(value: Any) -> str:
    if value is None:
        return ""
    return spell(value) if isinstance(value, float) else str(value).strip()


def _rows(grid: Grid, sheet: Any, archive: ZipFile, part: str, uncalculated: bool) -> Iterator[Row]:
    with _opening(grid.file):
        structure = _Structure(grid, archive.read(part), uncalculated)
        sheet.reset_dimensions()  # Some writers state too few rows.
        spans: dict[Merge, str] = {}
        for number, values in enumerate(islice(sheet.values, _SHEET_ROWS), 1):
            cells = list(map(_text, values))
            for column, formula in structure.formulas.get(number, {}).items():
                cells[column] = formula
            spans = {merge: text for merge, text in spans.items() if merge.bottom >= number}
            for merge in structure.merges.get(number, []):
                if merge.columns.start < len(cells) and cells[merge.columns.start]:
                    spans[merge] = cells[merge.columns.start]
                    grid.merged.append(merge)
            if not any(cells):
                continue
            for (_, _, columns), text in spans.items():
                cells += [""] * (columns.stop - len(cells))
                cells[columns.start : columns.stop] = [text] * len(columns)
            while not cells[-1]:
                cells.pop()
            yield Row(number, cells)


def open_sheets(path: Path, file: str) -> list[Grid]:
    """Every sheet of cells, hidden ones too. `file` is the workbook's name in messages."""
    check_size(path, MAX_WORKBOOK_BYTES)
    data = io.BytesIO(path.read_bytes())
    with _opening(file):
        reader = ExcelReader(data, read_only=True, data_only=True, keep_links=False)
    if (size := sum(part.file_size for part in reader.archive.infolist())) > MAX_UNPACKED_BYTES:
        raise ValueError(
            f"{file} unpacks to {size >> 20} MB, above the limit of {MAX_UNPACKED_BYTES >> 20} MB. "
            "Save the table as CSV."
        )
    with _opening(file):
        reader.read()
        uncalculated = _awaits_calculation(reader.archive.read(reader.parser.workbook_part_name))
        parts = {sheet.name: link.target for sheet, link in reader.parser.find_sheets()}
    grids = []
    for sheet in reader.wb.worksheets:
        grids.append(grid := Grid(file, sheet.title, hidden=sheet.sheet_state != "visible"))
        grid.rows = _rows(grid, sheet, reader.archive, parts[sheet.title], uncalculated)
    return grids
