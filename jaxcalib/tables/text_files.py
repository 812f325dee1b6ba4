"""Read users' text, and write files that are either whole or absent."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from bs4.dammit import UnicodeDammit

from jaxcalib.simulators.supervisor import write_whole


def is_workbook(file: str) -> bool:
    """Whether the file has sheets, and is not text."""
    return Path(file).suffix.lower() in (".xlsx", ".xlsm")


def check_size(path: Path, most: int) -> None:
    """Refuse a file that is absent or too large."""
    if not path.is_file():
        raise ValueError(f"{path} is not a file. Paths in a study start from the study's folder.")
    if (size := path.stat().st_size) > most:
        raise ValueError(f"{path} has {size:,} bytes, above the limit of {most >> 20} MB.")


def read_text(path: Path, most: int) -> str:
    """The text of a file in UTF-8, UTF-16 or the Windows encoding."""
    check_size(path, most)
    data = path.read_bytes() or b"\n"  # An empty file would be logged as undecodable.
    text = UnicodeDammit(data, user_encodings=["utf-8", "cp1252"]).unicode_markup or ""
    if "\0" in text:
        raise ValueError(f"{path} is not text. Save it as CSV in UTF-8, or as .xlsx.")
    return text


def _inert(cell: Any) -> Any:
    """A spreadsheet would take text that starts like a formula for one, unless it is quoted."""
    risky = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if risky else cell


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Write a table with every digit of its numbers; `None` is a blank cell."""
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerow(map(_inert, header))
    csv.writer(text).writerows(map(_inert, row) for row in rows)
    # The mark tells Excel that the text is UTF-8. Other readers are better off without it.
    whole = text.getvalue()
    write_whole(path, whole if whole.isascii() else f"\ufeff{whole}")
