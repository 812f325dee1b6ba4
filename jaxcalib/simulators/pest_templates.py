"""PEST's templates, in which a value must fit between two marks: `~ k1     ~`."""

import re
from collections.abc import Mapping
from typing import Any

_HEADER = re.compile(r"\ufeff?[pj]tf +(\S)[ \t]*\r?\n", re.IGNORECASE)
# With this many significant digits a float is exact.
_DIGITS = 17


def fitted(value: float, width: int) -> str:
    """The value with as many digits as fit the `width`, and a point, which Fortran needs."""
    texts = [repr(float(value))] if "." in repr(float(value)) else []
    for digits in range(_DIGITS):
        texts += [f"{value:#.{digits}f}", f"{value:#.{digits}e}"]
    # These forms save a character or two.
    texts += [
        re.sub(r"^(-?)0\.(?=\d)", r"\1.", re.sub(r"e\+?(-?)0*(?=\d)", r"e\1", t)) for t in texts
    ]
    if not (short := [text for text in texts if len(text) <= width]):
        raise ValueError(f"{value:g} does not fit the {width} characters of its slot. Widen that.")
    return min(short, key=lambda text: abs(float(text) - value))


def is_pest_template(text: str) -> bool:
    """Whether the text starts as `ptf ~` does."""
    return bool(_HEADER.match(text))


class PestTemplate:
    """`widths` has the narrowest slot of each name, in lower case."""

    def __init__(self, text: str, label: str) -> None:
        header = _HEADER.match(text)
        assert header is not None
        mark, self.text = re.escape(header[1]), text[header.end() :]
        self._slot = re.compile(rf"{mark}([^{mark}\n]*){mark}")
        for number, line in enumerate(self.text.split("\n"), 2):
            if line.count(header[1]) % 2:
                raise ValueError(f"{label}, line {number} has a {header[1]} without its partner.")
        self.widths: dict[str, int] = {}
        for slot in self._slot.finditer(self.text):
            name = slot[1].strip().lower()
            self.widths[name] = min(len(slot[0]), self.widths.get(name, len(slot[0])))

    def fill(self, texts: Mapping[str, Any]) -> str:
        """The file, with the text for each name at the right of its slots."""
        return self._slot.sub(lambda s: texts[s[1].strip().lower()].rjust(len(s[0])), self.text)
