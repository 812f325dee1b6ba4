"""Read the sheets of an Excel workbook as grids of cells."""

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

from jaxcalib.tables.grids import MAX_UNPACKED_BYTES, MAX_WORKBOOK_BYTES, Grid, MergedRange, Row
from jaxcalib.tables.numerals import spell
from jaxcalib.tables.text_files import check_size

_EXCEL_MAX_ROWS = 2**20
_XML_TRUE, _XML_FALSE = ("1", "true"), ("0", "false")
# A merged range, a hidden row or a formula. Most sheets have none, and need no second pass.
_HAS_MARKUP = re.compile(rb"mergeCell | hidden=.[1t] | [<:]f[\s>/]", re.VERBOSE)
# A range within one column, such as B2:B9 or $B$2:$B$9. The group is the column's letters.
_COLUMN_RANGE = re.compile(r"\$?\b([A-Z]{1,3}) \$?\d+ : \$?\1 \$?\d+\b", re.VERBOSE)


def workbook_grids(path: Path, file: str) -> list[Grid]:
    """One grid for each sheet, hidden ones too. `file` is the workbook's name in messages."""
    check_size(path, MAX_WORKBOOK_BYTES)
    data = io.BytesIO(path.read_bytes())
    with _refusing_damage(file):
        reader = ExcelReader(data, read_only=True, data_only=True, keep_links=False)
    if (size := sum(part.file_size for part in reader.archive.infolist())) > MAX_UNPACKED_BYTES:
        raise ValueError(
            f"{file} unpacks to {size >> 20} MB, above the limit of {MAX_UNPACKED_BYTES >> 20} MB. "
            "Save the table as CSV."
        )
    with _refusing_damage(file):
        reader.read()
        uncalculated = _is_uncalculated(reader.archive.read(reader.parser.workbook_part_name))
        parts = {sheet.name: link.target for sheet, link in reader.parser.find_sheets()}
    grids = []
    for sheet in reader.wb.worksheets:
        grid = Grid(file, sheet.title, hidden=sheet.sheet_state != "visible")
        grid.rows = _rows(grid, sheet, reader.archive, parts[sheet.title], uncalculated)
        grids.append(grid)
    return grids


@contextmanager
def _refusing_damage(file: str) -> Iterator[None]:
    """Turn openpyxl's errors, which can be of any type, into a refusal."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(
            f"{file} cannot be read as a workbook ({error!s:.100}). Save it again as .xlsx, "
            "without a password, or as CSV."
        ) from error


def _is_uncalculated(workbook_xml: bytes) -> bool:
    """Whether the writer left the formulas to be calculated on opening, and stored 0 for each.

    openpyxl cannot tell: it reports `fullCalcOnLoad` even for a workbook that does not set it.
    """
    return any(
        settings.get("fullCalcOnLoad") in _XML_TRUE or settings.get("calcOnSave") in _XML_FALSE
        for settings in ElementTree.fromstring(workbook_xml).findall("{*}calcPr")
    )


def _rows(grid: Grid, sheet: Any, archive: ZipFile, part: str, uncalculated: bool) -> Iterator[Row]:
    """The rows as text, with merged cells filled in and uncalculated formulas as `=...`."""
    with _refusing_damage(grid.file):
        formulas, merges = _read_markup(grid, archive.read(part), uncalculated)
        sheet.reset_dimensions()  # Some writers state too few rows.
        spanning: dict[MergedRange, str] = {}  # The ranges that reach this row, and their text.
        for number, values in enumerate(islice(sheet.values, _EXCEL_MAX_ROWS), 1):
            cells = list(map(_as_text, values))
            for column, formula in formulas.get(number, {}).items():
                cells[column] = formula
            spanning = {merge: text for merge, text in spanning.items() if merge.bottom >= number}
            for merge in merges.get(number, []):
                if merge.columns.start < len(cells) and cells[merge.columns.start]:
                    spanning[merge] = cells[merge.columns.start]
                    grid.merged.append(merge)
            if not any(cells):
                continue
            for (_, _, columns), text in spanning.items():
                cells += [""] * (columns.stop - len(cells))
                cells[columns.start : columns.stop] = [text] * len(columns)
            while not cells[-1]:
                cells.pop()
            yield Row(number, cells)


def _as_text(value: Any) -> str:
    if value is None:
        return ""
    return spell(value) if isinstance(value, float) else str(value).strip()


def _read_markup(
    grid: Grid, xml: bytes, uncalculated: bool
) -> tuple[dict[int, dict[int, str]], dict[int, list[MergedRange]]]:
    """Read from a sheet's XML what openpyxl omits when it streams.

    Returns the formulas without a value, by row and column, and the merged ranges, by top row.
    Hidden rows and totals are recorded in `grid`.
    """
    formulas: dict[int, dict[int, str]] = {}
    merges: dict[int, list[MergedRange]] = {}
    if not _HAS_MARKUP.search(xml):
        return formulas, merges
    for _, element in ElementTree.iterparse(io.BytesIO(xml)):
        tag = element.tag.rpartition("}")[2]
        if tag == "c" and any(child.tag.endswith("}f") for child in element):
            address, formula = element.attrib["r"], element.findtext("{*}f", "")
            row, column = coordinate_to_tuple(address)
            value = element.findtext("{*}v")
            has_value = value or element.get("t") == "str"
            if not has_value or (uncalculated and value in ("0", "0.0")):
                formulas.setdefault(row, {})[column - 1] = f"={formula}"
            elif _refers_to_own_column(formula, address):
                grid.totals.add((row, column - 1))
        elif tag == "mergeCell":
            left, top, right, bottom = range_boundaries(element.attrib["ref"])
            merges.setdefault(top, []).append(MergedRange(top, bottom, range(left - 1, right)))
        elif tag == "row":
            if element.get("hidden") in _XML_TRUE:
                grid.hidden_rows.add(int(element.attrib["r"]))
            element.clear()
    return formulas, merges


def _refers_to_own_column(formula: str, address: str) -> bool:
    other_sheet = "!" in formula
    return not other_sheet and address.rstrip("0123456789") in _COLUMN_RANGE.findall(formula)
