"""Find the last statement of a name among all that a program wrote."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

from jaxcalib.simulators.numerals import is_numeral, value_of
from jaxcalib.simulators.statements import Statement, statement

# So many characters on each side of a name are read, and so many of its last mentions. This keeps
# the time in proportion to the text.
_CONTEXT, _MENTIONS = 160, 2000
SEVERAL_ROWS = "a column of several rows"
_DELIMITER = re.compile("[,;|\t]")
_TOKEN = re.compile(r"\w+|\S")
# A JSON object that is spread over indented lines.
_OBJECT = re.compile(r"^\{ *+\n(?:[ \t].*+\n)++\}", re.MULTILINE)
_OTHERS_HEADING = re.compile(
    r"(\w+ )?(errors|residuals?|tolerances?|uncertaint(y|ies)):", re.IGNORECASE
)
_HEADING_UNIT = re.compile(r"\s*(?:\([^()]*+\)|\[[^\[\]]*+\])$")


class Mention(NamedTuple):
    """Where a name stands: its line's number, and its ends in that line."""

    line: int
    start: int
    end: int


def json_value(text: str) -> Any:
    """What the text holds if it is JSON, with its numbers left as text; else `None`."""
    try:
        return json.loads(text, parse_int=str, parse_float=str, parse_constant=str)
    except (ValueError, RecursionError):
        return None


def json_text(value: Any) -> str:
    """The number in a JSON value, which may be alone in a list; else a word on what it holds."""
    while isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, list | dict):
        return f"{len(value)} values"
    return value.strip() if isinstance(value, str) else json.dumps(value)


def _cells(line: str) -> list[str]:
    line = line.strip().strip("#|")
    if _DELIMITER.search(line):
        cells = _DELIMITER.split(line)
    else:
        cells = re.findall(r'"[^"]*+"|\S++(?: [(\[][^ ]*+)?', line)
    return [cell.strip().strip('"') for cell in cells]


def _is_row(line: str) -> bool:
    """Whether a cell holds a number; between mere spaces half must, or it may be a sentence."""
    numerals = [cell for cell in _cells(line) if is_numeral(cell)]
    enough = _DELIMITER.search(line) or 2 * len(numerals) >= len(_cells(line))
    return bool(enough) and any(cell.strip("*") for cell in numerals)


def _under_other_headings(lines: list[str]) -> Iterator[int]:
    """The numbers of the lines that are indented under a heading such as `Residuals:`."""
    beyond = math.inf
    for number, line in enumerate(lines):
        if (indent := len(line) - len(line.lstrip())) > beyond:
            yield number
        else:
            beyond = indent if _OTHERS_HEADING.fullmatch(line.strip()) else math.inf


class Log:
    """The lines of a text, with the places in which each of some `names` stands, in any case."""

    def __init__(self, text: str, names: Iterable[str]) -> None:
        text = _OBJECT.sub(lambda found: found[0].replace("\n", " "), text)
        lines = [line for line in text.splitlines() if line.strip()]
        self.lines, self.names = [line.strip() for line in lines], set(names)
        self.mentions = self._find({name.lower() for name in self.names})
        self._nested = set(_under_other_headings(lines))
        self._naming = {own.line for found in self.mentions.values() for own in found}
        self._repeats = defaultdict(list)
        for number in sorted(self._naming):
            self._repeats[self.lines[number]].append(number)
        self._object, self._table = cache(self._read_object), cache(self._read_table)

    def _find(self, names: set[str]) -> dict[str, list[Mention]]:
        """Where two names begin at one place, the longer one stands there."""
        lengths, mentions = defaultdict(set), defaultdict(list)
        for name in names:
            lengths[_TOKEN.findall(name)[0]].add(len(name))
        longest_first = {token: sorted(own, reverse=True) for token, own in lengths.items()}
        for number, line in enumerate(self.lines):
            if lengths.keys().isdisjoint(_TOKEN.findall(line.lower())):
                continue
            end = 0
            for token in _TOKEN.finditer(line):
                start = token.start()
                for length in longest_first.get(token[0].lower(), ()):
                    name = line[start : start + length].lower()
                    edge = line[start + length - 1 : start + length + 1]
                    if start >= end and name in names and not re.fullmatch(r"\w\w", edge):
                        end = start + length
                        mentions[name].append(Mention(number, start, end))
        return mentions

    def _read_object(self, number: int) -> dict[str, Any] | None:
        return json_value(self.lines[number]) if self.lines[number].startswith("{") else None

    def _rows(self, number: int, width: int) -> Iterator[list[str]]:
        """The rows under a heading. Remarks may come between them; another heading ends them."""
        for index in range(number + 1, len(self.lines)):
            line, cells = self.lines[index], _cells(self.lines[index])
            if index in self._naming and len(cells) == width and not _is_row(line):
                return
            fits = len(cells) == width and not re.search(r"[^\W\d] ?[=:]", line)
            if _is_row(line) and (fits or all(map(is_numeral, cells))):
                yield cells
            elif line.endswith((":", "=")) or (width == 1 and re.search(r"\w", line)):
                return

    def _read_table(self, number: int) -> dict[str, str]:
        """If the line heads a table, the text for each heading. Only a lone row gives values."""
        headings = _cells(self.lines[number].rstrip("=: "))
        if any(map(is_numeral, headings)) or any(re.search("[=:]", cell) for cell in headings):
            return {}
        # A line of units, and a rule above and below it, may come before the first row.
        if not any(_is_row(line) for line in self.lines[number + 1 : number + 5]):
            return {}
        rows = list(islice(self._rows(number, len(headings)), 2))
        if not rows:
            return {}
        several = len(rows) > 1 or self._is_next_page(number, len(headings))
        # Between mere spaces, words and numbers over words may as well be two sentences.
        delimited = re.search(r"[,;|\t]|\s{2}", self.lines[number])
        # Headings of several words are told apart by wider gaps.
        if len(spaced := re.split(r"\s{2,}", self.lines[number].strip("# "))) == len(rows[0]) > 1:
            headings = headings if len(headings) == len(spaced) else spaced
        if several:
            rows = [[SEVERAL_ROWS] * len(headings)]
        elif len(rows[0]) != len(headings) or not (delimited or all(map(is_numeral, rows[0]))):
            rows = [["a row that does not match its headings"] * len(headings)]
        table: dict[str, str] = {}
        for heading, cell in zip(headings, rows[0], strict=True):
            for name in {heading, _HEADING_UNIT.sub("", heading)}:
                table[name] = "two columns" if name in table else cell
        return table

    def _is_next_page(self, number: int, width: int) -> bool:
        """Whether this heading came before, over several rows."""
        first = self._repeats[self.lines[number]][0]
        return width > 1 and len(list(islice(self._rows(first, width), 2))) > 1

    def _statement(self, mention: Mention) -> Statement | None:
        number, start, end = mention
        line = self.lines[number]
        spelt = line[start:end]
        members = self._object(number)
        if members and spelt in members:
            return Statement(json_text(members[spelt]))
        if table := self._table(number):
            return Statement(table.get(spelt, ""), certain=spelt in table)
        said = statement(line[max(0, start - _CONTEXT) : start], line[end : end + _CONTEXT])
        if not said and {line[start - 1 : start], line[end : end + 1]} & {",", ";"}:
            # The heading of a table that has no usable row.
            return None if " " in line else Statement("", certain=False)
        # Deeper in a JSON object, the name may be that of an error or a setting.
        return said._replace(certain=False) if said and members else said

    def _spelling(self, mention: Mention) -> str:
        return self.lines[mention.line][mention.start : mention.end]

    def last(self, name: str) -> str | None:
        """The text that was last given for the name, or `None` if it is never stated."""
        mentions = [
            own
            for own in self.mentions.get(name.lower(), [])
            if self._spelling(own) == name or self._spelling(own) not in self.names
        ]
        exact = [own for own in mentions if self._spelling(own) == name]
        # `T` and `t` are different quantities, where `Depth` and `depth` are one.
        found = self._last(name, exact) if len(name) == 1 else None
        return self._last(name, mentions) if found is None else found

    def _statements(self, mentions: list[Mention]) -> Iterator[tuple[Mention, Statement]]:
        """What is said at the mentions, from the last one back."""
        # Under `Residuals:`, a name that also stands elsewhere may mean its residual.
        elsewhere = any(own.line not in self._nested for own in mentions)
        for mention in reversed(mentions[-_MENTIONS:]):
            if said := self._statement(mention):
                nested = elsewhere and mention.line in self._nested
                yield mention, said._replace(certain=False) if nested else said

    def _last(self, name: str, mentions: list[Mention]) -> str | None:
        """The last certain statement. Those that are in doubt after it must agree with it."""
        doubtful: list[tuple[Mention, Statement]] = []
        statements, found = self._statements(mentions), None
        for mention, said in statements:
            if not said.certain:
                doubtful.append((mention, said))
                continue
            found = said.text
            if said.unit:
                earlier = next((own for _, own in statements if own.certain), None)
                if earlier and said.may_differ_from(earlier):
                    doubtful.append((mention, earlier))
            break
        for mention, said in doubtful:
            if value_of(said.text) != value_of(found or ""):
                raise ValueError(
                    f"wrote {self.lines[mention.line][max(0, mention.start - 30) :]!r:.80}, which "
                    f"may or may not give {name}. Have it end with `{name} = value`"
                )
        return found
