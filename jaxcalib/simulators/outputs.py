"""Read a run's outputs from what it wrote. Each is its last statement there, or the run failed."""

import math
import re
from collections.abc import Sequence

from jaxcalib.simulators.log import SEVERAL_ROWS, Log, json_text, json_value
from jaxcalib.simulators.numerals import is_numeral, value_of

_COLOUR = re.compile(r"\x1b\[[0-9;]*+[A-Za-z]")
# R prints the member of a list under its name. R and MATLAB put a mark before nameless values.
_R_MEMBER = re.compile(r"^\$(\S++)\n\[1\]", re.MULTILINE)
_NAMELESS = re.compile(r"\A(?:\[1\] |ans =)")
_COMMENT, _UNIT = re.compile(r"^#.*", re.MULTILINE), re.compile(r"[(\[][^()\[\]]*+[)\]]")
_EMPTY_CELL = re.compile(r"(?:^|[,;]) *+[,;]", re.MULTILINE)
_UNCLOSED_OBJECT = re.compile(r'^\{\s*+"[^{}]*+\Z', re.MULTILINE)


def _in_order(text: str) -> list[str] | None:
    """The values of a text that holds nothing else."""
    if isinstance(whole := json_value(text), list):
        while len(whole) == 1 and isinstance(whole[0], list):
            whole = whole[0]
        return None if any(isinstance(own, dict) for own in whole) else list(map(json_text, whole))
    inner = text[1:-1] if text[:1] + text[-1:] in ("[]", "()") else _NAMELESS.sub("", text)
    words = re.findall(r"[^\s,;]+", inner)
    return words if words and all(map(is_numeral, words)) and not _EMPTY_CELL.search(text) else None


def _without_comments(text: str, names: Sequence[str]) -> str:
    """The text without its comments, unless one has a name or could be the outputs' headings."""
    known = set(re.findall(r"\w+", " ".join(names).lower()))
    for comment in _COMMENT.findall(text):
        words = re.findall(r"\w+", _UNIT.sub("", comment).lower())
        if len(words) == len(names) or known.intersection(words):
            return text
    return _COMMENT.sub("", text).strip()


def _by_name(text: str, names: Sequence[str], inputs: Sequence[str]) -> list[str | None]:
    whole = json_value(text)
    whole = whole[0] if isinstance(whole, list) and len(whole) == 1 else whole
    if isinstance(whole, list) and whole:
        return [SEVERAL_ROWS] * len(names)
    if not isinstance(whole, dict):
        if _UNCLOSED_OBJECT.search(text):
            raise ValueError("wrote JSON that is cut short")
        log = Log(_R_MEMBER.sub(r"\1 =", text), [*names, *inputs])
        return [log.last(name) for name in names]
    taken = {*names, *inputs}
    spare = {key.lower(): key for key in whole if key not in taken}
    keys = [name if name in whole else spare.get(name.lower()) for name in names]
    return [None if key is None else json_text(whole[key]) for key in keys]


def parse_outputs(text: str, names: Sequence[str], inputs: Sequence[str] = ()) -> dict[str, float]:
    """The outputs of these `names`, or a `ValueError` that ends the sentence "The run ...".

    Numbers count by their order only in a text of nothing else. The names of the run's `inputs`
    keep an echo of one from being taken for an output.
    """
    text = _COLOUR.sub("", text).replace("−", "-").replace("\r\n", "\n").strip()
    texts = _in_order(_without_comments(text, names)) or _by_name(text, names, inputs)
    if len(texts) != len(names):
        raise ValueError(f"wrote {len(texts)} values for {len(names)} output(s)")
    outputs = {}
    for name, given in zip(names, texts, strict=True):
        if given is None:
            raise ValueError(f"wrote no value for {name}. Have it write `{name} = value`")
        outputs[name] = value_of(given)
        if not math.isfinite(outputs[name]):
            shown = given.lower() if is_numeral(given) else given
            raise ValueError(f"gave {name} = {shown:.60}, which is not one finite number")
    return outputs
