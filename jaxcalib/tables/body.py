"""Tell a table's rows of data from its titles, comments, units and notes."""

import re
from itertools import chain

from jaxcalib.tables.grids import MAX_CELLS, MAX_ROWS, Request, Row
from jaxcalib.tables.header import HEAD_ROWS, Header, as_headings
from jaxcalib.tables.headings import are_units, heading, match
from jaxcalib.tables.numerals import DASHES, is_failure, is_missing, is_number
from jaxcalib.tables.widths import fit_widths, has_row_names

# A logger may write units, and then how each column was sampled.
_MOST_UNIT_ROWS = 2
# So many first rows show which columns hold numbers.
_SAMPLE_ROWS = 10
_RULE = re.compile(r"[-=_+:| ]{3,}")
_DIGIT = re.compile(r"\d")
_SPREADSHEET_ERROR = re.compile(r"#(N/A|DIV/0!|NAME\?|[A-Z]+!|#{2,})")
# What is meant as a value and is no unit, though it is not a number: `<0.01`, `5 mm`, `n.d.`.
_VALUE = re.compile(
    r"^[<>≤≥~≈±=#]|^[+−-]?(?!1 ?/|10 ?[\^*⁻²³⁶⁹])\d|\d[.,]\d"
    r"|^(n\.?d\.?|bdl|b?lo[dq]|trace|true|false)$",
    re.IGNORECASE,
)


class Body:
    """The rows of data under a header, each as wide as the header; and the rows left out.

    A row that holds numbers is left out only if it is a comment, or is above the header and
    unlike the data. Any other row that does not fit is refused.
    """

    def __init__(self, header: Header, request: Request) -> None:
        self.grid, self.request, self.header = header.grid, request, header.cells
        self.left_out: dict[str, list[int]] = {}
        self.rows = self._all_rows(header)
        if has_row_names(self.grid, self.header, self.rows, request):
            self.header = ["", *self.header]
        self.units = [""] * len(self.header)
        self.columns = self._data_columns()
        self.names = {heading(self.header[index]).loose for index in self.columns} - {""}
        self._check_above(header.above)
        self._sift_rows()
        self._drop_notes()
        if len(self.rows) > MAX_ROWS:
            raise self._too_many("rows", MAX_ROWS)
        fit_widths(self.grid, self.header, self.rows, self.columns, request)

    def _refusal(self, row: Row, text: str) -> ValueError:
        return ValueError(f"{self.grid.label}, row {row.number} {text}")

    def _leave_out(self, row: Row, reason: str) -> None:
        self.left_out.setdefault(reason, []).append(row.number)

    def _too_many(self, what: str, most: int) -> ValueError:
        return ValueError(
            f"{self.grid.label} has more {what} than the limit of {most:,}. Thin the table out, "
            "or average its repeats."
        )

    def _all_rows(self, header: Header) -> list[Row]:
        """The rows below the header. Some of them may yet prove to be units or notes."""
        rows, cells = list[Row](), 0
        for row in chain(header.below, self.grid.rows):
            rows.append(row)
            cells += max(len(row.cells), len(self.header))
            if len(rows) > MAX_ROWS + HEAD_ROWS:
                raise self._too_many("rows", MAX_ROWS)
            if cells > MAX_CELLS:
                raise self._too_many("cells", MAX_CELLS)
        return rows

    def _data_columns(self) -> list[int]:
        """The columns of the study's names; and where outputs are not named, those of numbers."""
        known = {index for own in match(self.header, self.request.names).values() for index in own}
        if not known or (self.request.role in ("field", "runs") and not self.request.outputs):
            for _, cells in self.rows[:_SAMPLE_ROWS]:
                pairs = enumerate(zip(self.header, cells, strict=False))
                known |= {i for i, (a, b) in pairs if is_number(b) and not heading(a).is_label}
        return sorted(known) or [len(self.header) - 1]

    def _data(self, row: Row) -> list[str]:
        return [row.cells[index] for index in self.columns if index < len(row.cells)]

    def _check_above(self, rows: list[Row]) -> None:
        """Refuse rows above the header that fit it, or fit an earlier header."""
        earlier: list[int] = []
        for row in rows:
            data, filled = [cell for cell in self._data(row) if cell], list(filter(None, row.cells))
            fits = len(data) > 1 and all(map(is_number, data))
            bare = all(map(is_number, filled)) and 2 * len(filled) > len(self.header)
            under = sum(is_number(row.cells[index]) for index in earlier if index < len(row.cells))
            if (fits or bare or 2 * under > len(earlier)) and not row.cells[0].startswith("#"):
                raise self._refusal(
                    row,
                    "looks like data, but is above the column names. Keep one table in a file, "
                    "with the names on top; or start the row with # if it is no data.",
                )
            cells = enumerate(as_headings(row.cells, self.grid.separator))
            if named := [index for index, cell in cells if heading(cell).loose in self.names]:
                earlier = named
            self._leave_out(row, "above the header")

    def _sift_rows(self) -> None:
        """Keep the rows that may be data, and leave out those that are certainly not."""
        rows, self.rows, first = self.rows, [], self.columns[0]
        numbered = any(is_number(row.cells[0]) for row in rows)
        all_hashed = all(row.cells[0].startswith("#") for row in rows if self._holds_data(row))
        since_header = 0
        for row in rows:
            since_header += 1
            hashed = row.cells[0].startswith("#")
            if not hashed and first < len(row.cells) and is_number(row.cells[first]):
                self.rows.append(row)
                since_header = _MOST_UNIT_ROWS
            elif self._repeats_header(row):
                self._leave_out(row, "the header again")
                since_header = 0
            elif hashed and self._is_comment(row, numbered, all_hashed):
                self._leave_out(row, "a comment")
                if since_header <= _MOST_UNIT_ROWS:
                    self._take_usual_units(row)
                since_header -= 1
            elif all(map(_RULE.fullmatch, filter(None, row.cells))):
                self._leave_out(row, "a rule")
                since_header -= 1
            elif self._has_other_separator(row):
                raise self._refusal(row, "has another separator than the header. Make them alike.")
            elif since_header <= _MOST_UNIT_ROWS and self._is_units(row):
                self._leave_out(row, "units")
                if since_header == 1:
                    self._take_units(row)
                else:
                    self._take_usual_units(row)
            else:
                self.rows.append(row)
                since_header = _MOST_UNIT_ROWS

    def _holds_data(self, row: Row) -> bool:
        return any(map(is_number, self._data(row)))

    def _repeats_header(self, row: Row) -> bool:
        """Whether the row is the header again. Another header is refused."""
        if self._holds_data(row) and heading(row.cells[0]) != heading(self.header[0]):
            return False
        own, first = (
            [heading(cell).text.casefold() for cell in cells]
            for cells in (as_headings(row.cells, self.grid.separator), self.header)
        )
        if "\t".join(own).rstrip() == "\t".join(first).rstrip():
            return True
        names, before = ([heading(cell).loose for cell in cells] for cells in (own, first))
        if self.grid.separator == " ":  # Any sentence may mention the names among its words.
            is_header = set(names) <= set(before) and len(names) >= min(2, len(before))
        else:
            is_header = len(self.names.intersection(names)) >= min(2, len(self.columns))
        # A file whose header is a comment may go on with another, as in `# t z` after `# t y`.
        if self.rows and row.cells[0].startswith("#") and len(names) == len(before):
            is_header |= names[0] == before[0] and not any(map(is_number, row.cells))
        # Before the data, a name in its own place is the lower half of a merged heading.
        moved = any(a != b and a in self.names for a, b in zip(names, before, strict=False))
        if is_header and (self.rows or moved):
            raise self._refusal(
                row,
                "starts a second table, with other column names or units. Put each table in a "
                "file of its own, and list the files.",
            )
        return False

    def _is_comment(self, row: Row, numbered: bool, all_hashed: bool) -> bool:
        """Whether a row that starts with # is a comment, and not one with a label such as `#2`."""
        label = row.cells[0]
        if _SPREADSHEET_ERROR.fullmatch(label):
            return label.endswith("#") and not self._holds_data(row)
        shifted = self.grid.separator == " " and len(row.cells) != len(self.header)
        if 0 in self.columns or shifted or not self._holds_data(row):
            return True
        if all_hashed or (re.match(r"# ?\d", label) and not numbered):
            return False
        if re.match(r"#+ +\D", label):
            return True
        raise self._refusal(
            row,
            f"starts with {label!r:.40}, which could be a label or mark a comment. Delete the # to "
            "use the row, or else delete the row.",
        )

    def _has_other_separator(self, row: Row) -> bool:
        if self._holds_data(row) or not self.grid.separator:
            return False
        splits = (row.cells[0].split(mark) for mark in (",", ";", "\t", "|", None))
        return any(
            len(own) == len(self.header) > 1 and is_number(own[self.columns[-1]]) for own in splits
        )

    def _is_units(self, row: Row) -> bool:
        words = [cell for cell in self._data(row) if not is_missing(cell)]
        if any(map(is_number, row.cells)) or any(_VALUE.search(w) or is_failure(w) for w in words):
            return False
        return bool(words) or set(row.cells) <= {"", *DASHES}

    def _take_units(self, row: Row) -> None:
        if self.grid.separator == " " and len(row.cells) != len(self.header):
            return
        # A heading that is merged over two rows is not its own unit.
        pairs = zip(row.cells + [""] * len(self.header), self.header, strict=False)
        units = ["" if cell == name else cell for cell, name in pairs]
        if self.rows and any(units[i] != self.units[i] for i in self.columns):
            raise self._refusal(row, "changes the table's units. Convert its rows to one unit.")
        self.units = units

    def _take_usual_units(self, row: Row) -> None:
        """Take the units from a comment or a second row of words, if that is what it holds."""
        cells = row.cells[1:] if self.grid.separator == " " and row.cells[0] == "#" else row.cells
        row = Row(row.number, [cell.lstrip("# ") for cell in cells])
        if are_units([cell for cell in self._data(row) if not is_missing(cell)]):
            self._take_units(row)

    def _drop_notes(self) -> None:
        """Leave out the rows of words below the data."""
        while self.rows and not any(map(is_number, (row := self.rows[-1]).cells)):
            words = [cell for cell in self._data(row) if not is_missing(cell)]
            sentence = len(self.header) > 1 and set(row.cells) <= {"", row.cells[0]}
            has_digits = not sentence and any(map(_DIGIT.search, words))
            if not words or has_digits or any(_VALUE.match(w) or is_failure(w) for w in words):
                break
            self._leave_out(self.rows.pop(), "a note below the data")
