"""Separate a table's rows of data from its titles, comments, units and notes."""

import re
from itertools import chain, pairwise

from jaxcalib.tables.dates import is_date, is_time_of_day
from jaxcalib.tables.grids import MAX_CELLS, MAX_HEADER_ROW, MAX_ROWS, Grid, Request, Row
from jaxcalib.tables.headings import are_units, as_headings, heading, match
from jaxcalib.tables.numerals import DASHES, is_failure, is_missing, is_number, is_quantity, parse

# A data logger may write a row of units, and then one that says how each column was sampled.
_MAX_UNIT_ROWS = 2
# This many rows are enough to show which columns hold numbers.
_SAMPLE_ROWS = 10
_HORIZONTAL_RULE = re.compile(r"[-=_+:| ]{3,}")
_SPREADSHEET_ERROR = re.compile(r"#(N/A|DIV/0!|NAME\?|[A-Z]+!|#{2,})")
# Text that is not a number, but stands for a value, and so cannot be a unit or a note.
_VALUE_LIKE = re.compile(
    r"""^[<>≤≥~≈±=\#]                                   # a bound, a formula or an error
      | ^[+−-]? (?! 1[ ]?/ | 10[ ]?[\^*⁻²³⁶⁹] ) \d      # 5 mm; but 1/s and 10^3 m are units
      | \d[.,]\d                                        # ca. 0.4
      | ^( n\.?d\.? | bdl | b?lo[dq] | trace | true | false )$  # below detection, or a flag""",
    re.VERBOSE | re.IGNORECASE,
)
# What follows the comma in 0,5 or 1,5e3 or 1,234.5.
_AFTER_COMMA = re.compile(r"\d+([eE][+-]?\d+)? | \d{3}\.\d*", re.VERBOSE)


class Body:
    """The rows of data under a header, each padded to the header's width.

    A row that holds numbers is left out only if it is a comment, or is above the header and
    unlike the data. Any other row that does not fit is refused.

    Attributes:
        data_columns: The indices of the columns that the study may read.
        units: Each column's entry in a row of units, or `""`.
        left_out: The numbers of the rows that are not data, by reason.
    """

    def __init__(
        self, grid: Grid, header: list[str], above: list[Row], below: list[Row], request: Request
    ) -> None:
        """`above` and `below` are the rows around the header that `grid` has already yielded."""
        self.grid, self.header, self.request = grid, header, request
        self.left_out: dict[str, list[int]] = {}
        rows = self._read_remaining(below)
        if grid.separator == " ":
            _join_dates_and_times(rows, len(header))
        if _has_row_names(grid, header, rows, request):
            self.header = ["", *header]
        self.units = [""] * len(self.header)
        self.data_columns = self._find_data_columns(rows)
        self._data_names = {heading(self.header[i]).loose for i in self.data_columns} - {""}
        self.rows: list[Row] = []
        self._skip_preamble(above)
        self._classify(rows)
        self._drop_trailing_notes()
        if len(self.rows) > MAX_ROWS:
            raise self._size_error("rows", MAX_ROWS)
        self._fit_widths()

    def _error(self, row: Row, text: str) -> ValueError:
        return ValueError(f"{self.grid.label}, row {row.number} {text}")

    def _size_error(self, what: str, limit: int) -> ValueError:
        return ValueError(
            f"{self.grid.label} has more {what} than the limit of {limit:,}. Thin the table out, "
            "or average its repeats."
        )

    def _leave_out(self, row: Row, reason: str) -> None:
        self.left_out.setdefault(reason, []).append(row.number)

    def _data_cells(self, row: Row) -> list[str]:
        return [row.cells[index] for index in self.data_columns if index < len(row.cells)]

    def _filled_cells(self, row: Row) -> list[str]:
        return [cell for cell in self._data_cells(row) if not is_missing(cell)]

    def _has_data(self, row: Row) -> bool:
        return any(map(is_number, self._data_cells(row)))

    def _read_remaining(self, first_rows: list[Row]) -> list[Row]:
        """All rows below the header. The limit on rows leaves room for units and notes."""
        rows: list[Row] = []
        cell_count = 0
        for row in chain(first_rows, self.grid.rows):
            rows.append(row)
            cell_count += max(len(row.cells), len(self.header))
            if len(rows) > MAX_ROWS + MAX_HEADER_ROW:
                raise self._size_error("rows", MAX_ROWS)
            if cell_count > MAX_CELLS:
                raise self._size_error("cells", MAX_CELLS)
        return rows

    def _find_data_columns(self, rows: list[Row]) -> list[int]:
        """The columns with the study's names; if outputs are not declared, all numeric ones too."""
        columns = set(chain.from_iterable(match(self.header, self.request.names).values()))
        finds_outputs = self.request.role in ("field", "runs", "series")
        if not columns or (finds_outputs and not self.request.outputs):
            for _, cells in rows[:_SAMPLE_ROWS]:
                for index, (name, cell) in enumerate(zip(self.header, cells, strict=False)):
                    if is_number(cell) and not heading(name).is_label:
                        columns.add(index)
        return sorted(columns) or [len(self.header) - 1]

    def _skip_preamble(self, rows: list[Row]) -> None:
        """Leave out the rows above the header, but refuse any that look like data."""
        earlier_columns: list[int] = []  # Where an earlier header has the study's names.
        for row in rows:
            data, filled = list(filter(None, self._data_cells(row))), list(filter(None, row.cells))
            fits_header = len(data) > 1 and all(is_number(c) or is_date(c) for c in data)
            only_numbers = all(map(is_number, filled)) and 2 * len(filled) > len(self.header)
            numbers = sum(is_number(row.cells[i]) for i in earlier_columns if i < len(row.cells))
            fits_earlier_header = 2 * numbers > len(earlier_columns)
            if (fits_header or only_numbers or fits_earlier_header) and not _has_hash(row):
                raise self._error(
                    row,
                    "looks like data, but is above the column names. Keep one table in a file, "
                    "with the names on top; or start the row with # if it is no data.",
                )
            cells = enumerate(as_headings(row.cells, self.grid.separator))
            if named := [i for i, cell in cells if heading(cell).loose in self._data_names]:
                earlier_columns = named
            self._leave_out(row, "above the header")

    def _classify(self, rows: list[Row]) -> None:
        """Keep the rows that may be data, and leave out those that certainly are not."""
        first = self.data_columns[0]
        numbered = any(is_number(row.cells[0]) for row in rows)
        all_hashed = all(_has_hash(row) for row in rows if self._has_data(row))
        unit_rows_left = _MAX_UNIT_ROWS  # Units stand between a header and its first row of data.
        for row in rows:
            cell = row.cells[first] if first < len(row.cells) else ""
            if not _has_hash(row) and (is_number(cell) or is_date(cell)):
                self.rows.append(row)
                unit_rows_left = 0
            elif self._repeats_header(row):
                self._leave_out(row, "the header again")
                unit_rows_left = _MAX_UNIT_ROWS
            elif _has_hash(row) and self._is_comment(row, numbered, all_hashed):
                self._leave_out(row, "a comment")
                if unit_rows_left:
                    self._set_units_if_common(row)
            elif all(map(_HORIZONTAL_RULE.fullmatch, filter(None, row.cells))):
                self._leave_out(row, "a rule")
            elif self._has_other_separator(row):
                raise self._error(row, "has another separator than the header. Make them alike.")
            elif unit_rows_left and self._may_be_units(row):
                self._leave_out(row, "units")
                if unit_rows_left == _MAX_UNIT_ROWS:
                    self._set_units(row)
                else:
                    self._set_units_if_common(row)
                unit_rows_left -= 1
            else:
                self.rows.append(row)
                unit_rows_left = 0

    def _repeats_header(self, row: Row) -> bool:
        """Whether the row repeats the header. A different header is refused."""
        if self._has_data(row) and heading(row.cells[0]) != heading(self.header[0]):
            return False
        cells = as_headings(row.cells, self.grid.separator)
        texts = [heading(cell).text.casefold() for cell in cells]
        header_texts = [heading(cell).text.casefold() for cell in self.header]
        if "\t".join(texts).rstrip() == "\t".join(header_texts).rstrip():
            return True
        names = [heading(text).loose for text in texts]
        header_names = [heading(text).loose for text in header_texts]
        if self.grid.separator == " ":  # A sentence may mention the names among other words.
            is_header = set(names) <= set(header_names) and len(names) >= min(2, len(header_names))
        else:
            is_header = len(self._data_names & set(names)) >= min(2, len(self.data_columns))
        # A header in a comment may be followed by another, as `# t y` by `# t z`.
        if self.rows and _has_hash(row) and len(names) == len(header_names):
            is_header |= names[0] == header_names[0] and not any(map(is_number, row.cells))
        # Above the data, names in their original columns are the lower half of merged headings.
        pairs = zip(names, header_names, strict=False)
        moved = any(name != original and name in self._data_names for name, original in pairs)
        if is_header and (self.rows or moved):
            raise self._error(
                row,
                "starts a second table, with other column names or units. Put each table in a "
                "file of its own, and list the files.",
            )
        return False

    def _is_comment(self, row: Row, numbered: bool, all_hashed: bool) -> bool:
        """Whether a row that starts with # is a comment, rather than data with a label like `#2`.

        `numbered` says that some row starts with a number, `all_hashed` that all data start with #.
        """
        label = row.cells[0]
        if _SPREADSHEET_ERROR.fullmatch(label):
            return label.endswith("#") and not self._has_data(row)
        if 0 in self.data_columns or self._is_misaligned(row) or not self._has_data(row):
            return True
        if all_hashed or (re.match(r"# ?\d", label) and not numbered):
            return False
        if re.match(r"#+ +\D", label):
            return True
        raise self._error(
            row,
            f"starts with {label!r:.40}, which could be a label or mark a comment. Delete the # to "
            "use the row, or else delete the row.",
        )

    def _is_misaligned(self, row: Row) -> bool:
        """Spaces cannot mark an empty cell, so such a row must have one cell for each column."""
        return self.grid.separator == " " and len(row.cells) != len(self.header)

    def _has_other_separator(self, row: Row) -> bool:
        if self._has_data(row) or not self.grid.separator:
            return False
        splits = (row.cells[0].split(separator) for separator in (",", ";", "\t", "|", None))
        last = self.data_columns[-1]
        return any(
            len(cells) == len(self.header) > 1 and is_number(cells[last]) for cells in splits
        )

    def _is_word_value(self, word: str) -> bool:
        is_level = any(word in levels for levels in self.request.levels.values())
        return is_level or is_failure(word) or is_date(word)

    def _may_be_units(self, row: Row) -> bool:
        words = self._filled_cells(row)
        has_value = any(_VALUE_LIKE.search(word) or self._is_word_value(word) for word in words)
        if has_value or any(map(is_number, row.cells)):
            return False
        return bool(words) or set(row.cells) <= {"", *DASHES}

    def _set_units(self, row: Row) -> None:
        if self._is_misaligned(row):
            return
        # A heading that is merged over two rows repeats itself in place of a unit.
        pairs = zip(row.cells + [""] * len(self.header), self.header, strict=False)
        units = ["" if cell == name else cell for cell, name in pairs]
        if self.rows and any(units[i] != self.units[i] for i in self.data_columns):
            raise self._error(row, "changes the table's units. Convert its rows to one unit.")
        self.units = units

    def _set_units_if_common(self, row: Row) -> None:
        """Take units from a comment or a second row of words, if they are well-known ones."""
        cells = row.cells[1:] if self.grid.separator == " " and row.cells[0] == "#" else row.cells
        row = Row(row.number, [cell.lstrip("# ") for cell in cells])
        if are_units(self._filled_cells(row)):
            self._set_units(row)

    def _drop_trailing_notes(self) -> None:
        while self.rows and self._is_note(self.rows[-1]):
            self._leave_out(self.rows.pop(), "a note below the data")

    def _is_note(self, row: Row) -> bool:
        words = self._filled_cells(row)
        has_value = any(_VALUE_LIKE.match(word) or self._is_word_value(word) for word in words)
        if not words or has_value or any(map(is_number, row.cells)):
            return False
        one_sentence = len(self.header) > 1 and set(row.cells) <= {"", row.cells[0]}
        return one_sentence or not re.search(r"\d", "".join(words))

    def _fit_widths(self) -> None:
        """Pad or trim each row to the header's width, or refuse it if its cells may be shifted."""
        width = len(self.header)
        named = max(index + 1 for index, cell in enumerate(self.header) if cell or index == 0)
        shortest = min((len(row.cells) for row in self.rows), default=width)
        safe = _safe_lengths(self.header, self.rows, self.request) if shortest < width else set()
        for row in self.rows:
            cells = row.cells
            if len(cells) == width == named:
                continue
            # Beside a row of data, numbers beyond an empty column are a side calculation.
            unnamed = cells[named : named + 1] if self._has_data(row) else cells[named:]
            if any(map(is_number, unnamed)) or self._may_be_shifted(row, shortest, safe):
                advice = "Give it a cell for every column; write NA in gaps."
                if len(cells) > named:
                    advice = (
                        "Give every column a name, that of row numbers too; quote decimal commas."
                    )
                raise self._error(row, f"has {len(cells)} cells under {named} names. {advice}")
            cells[:] = cells[:width] + [""] * (width - len(cells))

    def _may_be_shifted(self, row: Row, shortest: int, safe_lengths: set[int]) -> bool:
        cells, width = row.cells, len(self.header)
        if self.grid.sheet or self.grid.separator == " ":
            return self._is_misaligned(row)
        if len(cells) < width:
            return len(cells) not in safe_lengths and any(map(is_number, cells))
        # An unquoted decimal comma pushes the row's last cell, which may be empty, past the end.
        extra_comma = self.grid.separator == "," and len(cells) > max(width, shortest)
        return any(cells[width:]) or (extra_comma and _has_split_number(cells))


def _join_dates_and_times(rows: list[Row], width: int) -> None:
    """Make one cell of `2020-01-31 14:30`, where the space has made a row one cell too long."""
    for _, cells in rows:
        if len(cells) == width + 1:
            for index, (day, clock) in enumerate(pairwise(cells)):
                if is_time_of_day(clock) and is_date(day):
                    cells[index : index + 2] = [f"{day} {clock}"]
                    break


def _has_hash(row: Row) -> bool:
    return row.cells[0].startswith("#")


def _has_split_number(cells: list[str]) -> bool:
    return any(a.lstrip("+-").isdecimal() and _AFTER_COMMA.fullmatch(b) for a, b in pairwise(cells))


def _safe_lengths(header: list[str], rows: list[Row], request: Request) -> set[int]:
    """The lengths at which a row may end early without doubt about which cells it lacks.

    It may lack trailing columns of notes and sds, or hold nothing but its inputs.
    """
    required = len(header)
    while required:
        is_sd = heading(header[required - 1]).loose.endswith(" sd")
        column = (cells[required - 1] for _, cells in rows if len(cells) >= required)
        if not is_sd and any(map(is_number, column)):
            break
        required -= 1
    lengths = set(range(required, len(header)))
    inputs = {indices[0] for indices in match(header, ["run", *request.ranges]).values()}
    if inputs == set(range(len(inputs))):
        lengths.add(len(inputs))
    return lengths


def _has_row_names(grid: Grid, header: list[str], rows: list[Row], request: Request) -> bool:
    """Whether each row begins with a name that has no heading, as R and pandas write them."""
    rows = [row for row in rows if not _has_hash(row)]
    names = [row.cells[0] for row in rows]
    if grid.sheet or {len(row.cells) for row in rows} != {len(header) + 1}:
        return False
    if len(set(names)) < len(names) or not any(row.cells[-1] for row in rows):
        return False
    if not any(map(is_quantity, names)):
        return bool(match(header[:1], request.names))
    if all(row.number in grid.named_rows for row in rows):
        return grid.separator != "," or not heading(header[0]).is_label
    if grid.separator == "," or not all(map(str.isdecimal, names)):
        return False

    def inputs_in_range(shift: int) -> bool:
        for name, (index, *_) in match(header, request.ranges).items():
            low, high = request.ranges[name]
            column = (row.cells[index + shift] for row in rows)
            if not all(is_number(cell) and low <= parse(cell, ".") <= high for cell in column):
                return False
        return True

    # Bare row numbers could be the first column's values, unless the inputs' ranges rule that out.
    return inputs_in_range(shift=1) and not inputs_in_range(shift=0)
