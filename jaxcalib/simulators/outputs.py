"""Read what a run wrote: JSON, lines of `name = value`, or bare numbers."""

import json
import math
import re
from collections.abc import Sequence
from typing import Any

_NUMBER = r"[+-]?(?:(?:\d+\.?\d*|\.\d+)(?:[ed][+-]?\d+)?|nan|inf(?:inity)?)"
_NAMED = re.compile(rf"^\s*(.+?)(?:\s*[=:]\s*|\s+)({_NUMBER})\s*$", re.IGNORECASE | re.MULTILINE)


def _structure(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        words = re.split(r",\s+|[\s;]+" if "." not in text else r"[\s,;]+", text.strip())
        bare = all(re.fullmatch(_NUMBER, word, re.IGNORECASE) for word in words)
        return words if bare else None


def _value(name: str, given: Any) -> float:
    given = given[0] if isinstance(given, list) and len(given) == 1 else given
    try:
        value = float(str(given).lower().replace("d", "e"))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"gave {name} = {given!s:.60}, which is not one finite number")
    return value


def parse_outputs(text: str, names: Sequence[str]) -> dict[str, float]:
    """The named outputs, from the whole text, from its lines, or else from its last line."""
    found, lines = _structure(text), dict(_NAMED.findall(text))
    if found is None:
        named = {name.casefold() for name in lines} >= {name.casefold() for name in names}
        found = lines if named else _structure(text.strip().rpartition("\n")[2])
    if found is None:
        raise ValueError(f"wrote no value for {', '.join(names[:8])}")
    if not isinstance(found, dict):
        values = found if isinstance(found, list) else [found]
        if len(values) != len(names):
            raise ValueError(f"wrote {len(values)} values for {len(names)} output(s)")
        found = dict(zip(names, values, strict=True))
    spare = {name.casefold(): value for name, value in found.items() if name not in names}
    for name in names:
        if name not in found and name.casefold() not in spare:
            raise ValueError(f"wrote no value for {name}; it wrote {', '.join(list(found)[:8])}")
    return {name: _value(name, found.get(name, spare.get(name.casefold()))) for name in names}
