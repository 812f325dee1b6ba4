"""Read a run's outputs from what it wrote: bare numbers, a JSON object, or a log."""

import math
import re
from collections.abc import Sequence

from jaxcalib.simulators.log import SEVERAL_ROWS, Log, json_text, parse_json
from jaxcalib.simulators.numerals import is_numeral, value_of

_ANSI_ESCAPE = re.compile(r"\x1b\[[0-9;]*+[A-Za-z]")
# R prints a list's member as `$y` above `[1] 5.3`.
_R_LIST_MEMBER = re.compile(r"^\$(\S++)\n\[1\]", re.MULTILINE)
# What R and MATLAB print before a value that has no name.
_UNNAMED_PREFIX = re.compile(r"\A(?:\[1\] |ans =)")
_COMMENT = re.compile(r"^#.*", re.MULTILINE)
_BRACKETED = re.compile(r"[(\[][^()\[\]]*+[)\]]")
_EMPTY_CELL = re.compile(r"(?:^|[,;]) *+[,;]", re.MULTILINE)
_UNCLOSED_OBJECT = re.compile(r'^\{\s*+"[^{}]*+\Z', re.MULTILINE)


def parse_outputs(text: str, names: Sequence[str], inputs: Sequence[str] = ()) -> dict[str, float]:
    """The value of each of the `names`, from the last place where the text states it.

    Numbers are taken by position only if the text holds nothing else. The names of the run's
    `inputs` keep an echoed input from being mistaken for an output with a similar name.

    Raises:
        ValueError: With a message that completes the sentence "The run ...".
    """
    text = _ANSI_ESCAPE.sub("", text).replace("−", "-").replace("\r\n", "\n").strip()
    values = _by_position(_without_comments(text, names)) or _by_name(text, names, inputs)
    return as_numbers(names, values)


def as_numbers(names: Sequence[str], values: Sequence[str | None]) -> dict[str, float]:
    """The outputs, from the text of each value; that must be one finite number."""
    if len(values) != len(names):
        raise ValueError(f"wrote {len(values)} values for {len(names)} output(s)")
    outputs = {}
    for name, value in zip(names, values, strict=True):
        if value is None:
            raise ValueError(f"wrote no value for {name}. Have it write `{name} = value`")
        outputs[name] = value_of(value)
        if not math.isfinite(outputs[name]):
            shown = value.lower() if is_numeral(value) else value
            raise ValueError(f"gave {name} = {shown:.60}, which is not one finite number")
    return outputs


def _without_comments(text: str, names: Sequence[str]) -> str:
    """Remove the comments, unless one mentions an output or could be a row of headings."""
    name_words = set(re.findall(r"\w+", " ".join(names).lower()))
    for comment in _COMMENT.findall(text):
        words = re.findall(r"\w+", _BRACKETED.sub("", comment).lower())
        if len(words) == len(names) or name_words.intersection(words):
            return text
    return _COMMENT.sub("", text).strip()


def _by_position(text: str) -> list[str] | None:
    """The values in a JSON list or a plain list of numbers; `None` for any other text."""
    if isinstance(items := parse_json(text), list):
        while len(items) == 1 and isinstance(items[0], list):
            items = items[0]
        return None if any(isinstance(item, dict) for item in items) else [*map(json_text, items)]
    in_brackets = text[:1] + text[-1:] in ("[]", "()")
    words = re.findall(r"[^\s,;]+", text[1:-1] if in_brackets else _UNNAMED_PREFIX.sub("", text))
    return words if words and all(map(is_numeral, words)) and not _EMPTY_CELL.search(text) else None


def _by_name(text: str, names: Sequence[str], inputs: Sequence[str]) -> list[str | None]:
    """The text of each name's value in a JSON object or a log; `None` where there is none."""
    document = parse_json(text)
    if isinstance(document, list) and len(document) == 1:
        document = document[0]
    if isinstance(document, list) and document:
        return [SEVERAL_ROWS] * len(names)
    if isinstance(document, dict):
        exact = {*names, *inputs}
        by_lower_case = {key.lower(): key for key in document if key not in exact}
        keys = [name if name in document else by_lower_case.get(name.lower()) for name in names]
        return [None if key is None else json_text(document[key]) for key in keys]
    if _UNCLOSED_OBJECT.search(text):
        raise ValueError("wrote JSON that is cut short")
    log = Log(_R_LIST_MEMBER.sub(r"\1 =", text), [*names, *inputs])
    return [log.last_value(name) for name in names]
