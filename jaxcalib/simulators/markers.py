"""Find a value in a log by the text that comes before it, or by a regular expression."""

import re
from typing import NamedTuple

# All that starts as a number does, so that `5,3`, `5.3k` and `12:30` count as one value each, and
# are refused if they are the one that is wanted. The digits in `m3/s` and `m^2` start nothing.
_VALUE = re.compile(
    r"""(?<![\w^/.-]) (?: \.\.+ )?
        ( [-+]? (?: \d*\.\d (?: [\w#+-]* ) | \d (?: [\w.#+-] | [,:/]\d )*
                  | (?: nan | inf(?:inity)? )\b | \*{3,} ) )""",
    re.VERBOSE | re.IGNORECASE,
)


class Marker(NamedTuple):
    """An output is the `number`-th value `after` a text, or the group of a `pattern`, in a `file`.

    The value may be some `lines` below the text. The last occurrence counts.
    """

    after: str | None = None
    number: int = 1
    lines: int = 0
    pattern: str | None = None
    file: str | None = None

    def find(self, text: str) -> str | None:
        """The text of the value, or `None` if it is not there."""
        if self.pattern:
            found = re.findall(self.pattern, text, re.MULTILINE)
            return found[-1].strip() if found else None
        _, marker, rest = text.rpartition(self.after or "")
        if not marker or len(below := rest.split("\n", self.lines + 1)) <= self.lines:
            return None
        values = _VALUE.findall(below[self.lines])
        return values[self.number - 1] if len(values) >= self.number else None
