"""Find the last value of a name in a program's log, which may mix prose, tables and JSON.

Values stay text throughout. Where there is no single value, the text says what there is instead,
such as `SEVERAL_ROWS`, and ends up in the reason for the run's failure.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple

from jaxcalib.simulators.numerals import is_numeral, value_of
from jaxcalib.simulators.statements import Statement, read_statement

SEVERAL_ROWS = "a column of several rows"
# To keep the time linear in the log's length, only this many characters on each side of a name
# are read, at this many of its last mentions.
_CONTEXT, _MAX_MENTIONS = 160, 2000
# A table's first row is within this many lines of its headings: after a rule, units and a rule.
_FIRST_ROW_WITHIN = 4
_DELIMITER = re.compile("[,;|\t]")
_WIDE_GAP = re.compile(r"\s{2,}")
_TOKEN = re.compile(r"\w+|\S")
# A cell between spaces: text in quotes, or a word with any bracketed unit after it.
_SPACED_CELL = re.compile(r'"[^"]*+" | \S++ (?: [ ][(\[][^ ]*+ )?', re.VERBOSE)
_TRAILING_UNIT = re.compile(r"\s* (?: \([^()]*+\) | \[[^\[\]]*+\] ) $", re.VERBOSE)
_NAME_AND_EQUALS = re.compile(r"[^\W\d] ?[=:]")
# An opening brace on a line of its own, indented lines, and a closing brace.
_INDENTED_JSON = re.compile(r"^\{ *+\n(?:[ \t].*+\n)++\}", re.MULTILINE)
_ERRORS_TITLE = re.compile(r"(\w+ )?(errors|residuals?|tolerances?|uncertaint(y|ies)):", re.I)


class Mention(NamedTuple):
    """An occurrence of a name: the index of its line, and its span in that line."""

    line: int
    start: int
    end: int


class Log:
    """The non-empty lines of a text, indexed by where the `names` occur, in any letter case."""

    def __init__(self, text: str, names: Iterable[str]) -> None:
        text = _INDENTED_JSON.sub(lambda block: block[0].replace("\n", " "), text)
        lines = [line for line in text.splitlines() if line.strip()]
        self.lines, self.names = [line.strip() for line in lines], set(names)
        self.mentions = _find_mentions(self.lines, {name.lower() for name in self.names})
        self._error_lines = set(_lines_under_errors_title(lines))
        self._lines_with_names = {m.line for mentions in self.mentions.values() for m in mentions}
        self._first_occurrence: dict[str, int] = {}
        for index in sorted(self._lines_with_names):
            self._first_occurrence.setdefault(self.lines[index], index)
        # A line may hold thousands of names, and is parsed once for them all.
        self._json_at, self._table_at = cache(self._read_json), cache(self._read_table)

    def last_value(self, name: str) -> str | None:
        """The text that was last given for the name, or `None` if it is never stated."""
        mentions = [
            mention
            for mention in self.mentions.get(name.lower(), [])
            if self._spelling(mention) == name or self._spelling(mention) not in self.names
        ]
        # `T` and `t` are different quantities, whereas `Depth` and `depth` are the same.
        if len(name) == 1:
            exact = [mention for mention in mentions if self._spelling(mention) == name]
            if (value := self._last_certain(name, exact)) is not None:
                return value
        return self._last_certain(name, mentions)

    def _spelling(self, mention: Mention) -> str:
        return self.lines[mention.line][mention.start : mention.end]

    def _last_certain(self, name: str, mentions: list[Mention]) -> str | None:
        """The value of the last certain statement. Uncertain ones after it must agree with it."""
        must_agree: list[tuple[Mention, Statement]] = []
        statements, value = self._statements_backwards(mentions), None
        for mention, statement in statements:
            if not statement.certain:
                must_agree.append((mention, statement))
                continue
            value = statement.text
            if statement.unit:
                previous = next((earlier for _, earlier in statements if earlier.certain), None)
                if previous and statement.may_differ_from(previous):
                    must_agree.append((mention, previous))
            break
        for mention, statement in must_agree:
            if value_of(statement.text) != value_of(value or ""):
                excerpt = self.lines[mention.line][max(0, mention.start - 30) :]
                raise ValueError(
                    f"wrote {excerpt!r:.80}, which may or may not give {name}. Have it end with "
                    f"`{name} = value`"
                )
        return value

    def _statements_backwards(self, mentions: list[Mention]) -> Iterator[tuple[Mention, Statement]]:
        # Under `Residuals:`, a name that also occurs elsewhere may stand for its residual.
        occurs_elsewhere = any(mention.line not in self._error_lines for mention in mentions)
        for mention in reversed(mentions[-_MAX_MENTIONS:]):
            if statement := self._statement_at(mention):
                if occurs_elsewhere and mention.line in self._error_lines:
                    statement = statement._replace(certain=False)
                yield mention, statement

    def _statement_at(self, mention: Mention) -> Statement | None:
        """Read the mention as a JSON key, or else as a table's heading, or else as free text."""
        index, start, end = mention
        line, name = self.lines[index], self._spelling(mention)
        members = self._json_at(index)
        if members and name in members:
            return Statement(json_text(members[name]))
        if table := self._table_at(index):
            return Statement(table.get(name, ""), certain=name in table)
        before, after = line[max(0, start - _CONTEXT) : start], line[end : end + _CONTEXT]
        if statement := read_statement(before, after):
            # Nested in a JSON object, the name may be that of an error or a setting.
            return statement._replace(certain=False) if members else statement
        # The heading of a CSV table that has no usable row.
        if " " not in line and (before.endswith((",", ";")) or after.startswith((",", ";"))):
            return Statement("", certain=False)
        return None

    def _read_json(self, index: int) -> dict[str, Any] | None:
        return parse_json(self.lines[index]) if self.lines[index].startswith("{") else None

    def _read_table(self, index: int) -> dict[str, str]:
        """If the line heads a table, the text under each heading. Only a single row is usable."""
        line = self.lines[index]
        headings = _cells(line.rstrip("=: "))
        if any(is_numeral(cell) or "=" in cell or ":" in cell for cell in headings):
            return {}
        if not any(map(_is_row, self.lines[index + 1 : index + 1 + _FIRST_ROW_WITHIN])):
            return {}
        if not (rows := self._first_two_rows(index, len(headings))):
            return {}
        cells, several = rows[0], len(rows) > 1 or self._is_continuation(index, len(headings))
        # Headings of several words are told apart by wider gaps.
        by_gaps = _WIDE_GAP.split(line.strip("# "))
        if len(by_gaps) == len(cells) > 1 and len(headings) != len(cells):
            headings = by_gaps
        # With single spaces only, a line of words over words and numbers may be two sentences.
        delimited = _DELIMITER.search(line) or _WIDE_GAP.search(line)
        if several:
            cells = [SEVERAL_ROWS] * len(headings)
        elif len(cells) != len(headings) or not (delimited or all(map(is_numeral, cells))):
            cells = ["a row that does not match its headings"] * len(headings)
        table: dict[str, str] = {}
        for heading, cell in zip(headings, cells, strict=True):
            for name in {heading, _TRAILING_UNIT.sub("", heading)}:
                table[name] = "two columns" if name in table else cell
        return table

    def _is_continuation(self, index: int, width: int) -> bool:
        """Whether these headings also stand over several rows earlier, as in paged output."""
        first = self._first_occurrence[self.lines[index]]
        return width > 1 and len(self._first_two_rows(first, width)) > 1

    def _first_two_rows(self, index: int, width: int) -> list[list[str]]:
        """The rows under a line of headings. Remarks are skipped; new headings end the table."""
        rows = []
        for below in range(index + 1, len(self.lines)):
            line = self.lines[below]
            cells, is_row = _cells(line), _is_row(line)
            if below in self._lines_with_names and len(cells) == width and not is_row:
                break
            fits = len(cells) == width and not _NAME_AND_EQUALS.search(line)
            if is_row and (fits or all(map(is_numeral, cells))):
                rows.append(cells)
                if len(rows) == 2:
                    break
            elif line.endswith((":", "=")) or (width == 1 and re.search(r"\w", line)):
                break
        return rows


def _find_mentions(lines: list[str], names: set[str]) -> dict[str, list[Mention]]:
    """Where each lower-case name occurs. Of two names that start at one place, the longer counts.

    Names are looked up by their first token, so that thousands of them cost no more than one.
    """
    lengths, mentions = defaultdict(set), defaultdict(list)
    for name in names:
        lengths[_TOKEN.findall(name)[0]].add(len(name))
    for index, line in enumerate(lines):
        if lengths.keys().isdisjoint(_TOKEN.findall(line.lower())):
            continue
        end = 0
        for token in _TOKEN.finditer(line):
            start = token.start()
            for length in sorted(lengths.get(token[0].lower(), ()), reverse=True):
                name = line[start : start + length].lower()
                splits_word = re.fullmatch(r"\w\w", line[start + length - 1 : start + length + 1])
                if start >= end and name in names and not splits_word:
                    end = start + length
                    mentions[name].append(Mention(index, start, end))
    return mentions


def _lines_under_errors_title(lines: list[str]) -> Iterator[int]:
    """The indices of the lines that are indented under a title such as `Residuals:`."""
    title_indent = math.inf
    for index, line in enumerate(lines):
        indent = len(line) - len(line.lstrip())
        if indent > title_indent:
            yield index
        else:
            title_indent = indent if _ERRORS_TITLE.fullmatch(line.strip()) else math.inf


def _cells(line: str) -> list[str]:
    line = line.strip().strip("#|")
    cells = _DELIMITER.split(line) if _DELIMITER.search(line) else _SPACED_CELL.findall(line)
    return [cell.strip().strip('"') for cell in cells]


def _is_row(line: str) -> bool:
    """Whether the line is a row of data. Without delimiters, half its words must be numbers."""
    cells = _cells(line)
    numerals = list(filter(is_numeral, cells))
    enough = bool(_DELIMITER.search(line)) or 2 * len(numerals) >= len(cells)
    return enough and any(cell.strip("*") for cell in numerals)


def parse_json(text: str) -> Any:
    """The text as JSON, with its numbers left as text; `None` if it is not JSON."""
    try:
        return json.loads(text, parse_int=str, parse_float=str, parse_constant=str)
    except ValueError, RecursionError:
        return None


def json_text(value: Any) -> str:
    """A JSON value as text. A list of one item stands for the item."""
    while isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, list | dict):
        return f"{len(value)} values"
    return value.strip() if isinstance(value, str) else json.dumps(value)
