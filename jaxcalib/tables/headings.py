"""A column's heading is a name and perhaps a unit. Match headings with a study's names."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import NamedTuple

# A bracket of digits alone, as in y[3], is an index and so part of the name.
_UNIT = re.compile(
    r"(?:\((?![\d, ]*\))((?:[^()]|\([^()]*\))*+)\)|\[(?![\d, ]*\])([^\[\]]*)\])([_ ]sd)?$", re.I
)
_SYNONYMS = {
    "s": "sec secs second seconds",
    "min": "mins minute minutes",
    "h": "hr hrs hour hours",
    "d": "day days",
    "m": "meter meters metre metres",
    "g": "gram grams",
    "K": "kelvin",
    "C": "°c oc degc celsius",
    "F": "°f degf",
    "deg": "° degree degrees",
    "%": "percent pct",
    "": "- -- – — na n/a none dimensionless",
}
_SYMBOLS = {word: symbol for symbol, words in _SYNONYMS.items() for word in words.split()}
# What tells a column of units from one of plant units, which are called `A` or `North`.
_USUAL_UNIT = re.compile(
    r"[numckMG]?(m|s|g|[lL]|Pa|bar|mol|Hz|[AJMNVW])|min|h|d|[KCF%]|psi|in|ft|pp[mb]"
)
_COUNTED = (
    "run|job|case|sample|specimen|trial|test|experiment|sim|simulation|member|reali[sz]ation|task"
    "|row|rep|replicate|seed|eval"
)
_NUMBER = r"id|no\.?|nr\.?|num|number|index|idx|#"
_LABEL = re.compile(rf"({_COUNTED}) ?({_NUMBER}|name)?|{_NUMBER}|.* id|name|label")
# What pandas and R call a column that had no heading.
_UNNAMED = re.compile(r"|unnamed: ?[\d.]+|\.\.\.\d+|level \d|row\.?names")


class Heading(NamedTuple):
    """A heading as it is written, its name, and its unit or `""`."""

    text: str
    name: str
    unit: str

    @property
    def loose(self) -> str:
        """The name in lower case, with spaces for underscores."""
        return " ".join(self.name.casefold().replace("_", " ").split())

    @property
    def is_unnamed(self) -> bool:
        """Whether it is empty, or is what an export puts in place of an empty one."""
        return bool(_UNNAMED.fullmatch(self.loose))

    @property
    def is_row_number(self) -> bool:
        """Whether it is what an export puts over the numbers of its rows."""
        return self.is_unnamed or self.loose == "index"

    @property
    def is_label(self) -> bool:
        """Whether it is a usual name for a column that tells rows apart."""
        return self.is_row_number or bool(_LABEL.fullmatch(self.loose))


@lru_cache(maxsize=2**16)
def heading(cell: str) -> Heading:
    """Split `depth (m)` or `depth / m` into its name and its unit."""
    text = " ".join(unicodedata.normalize("NFKC", cell).lstrip("#'\ufeff ").split())
    if not (found := _UNIT.search(text)) or not found.start():
        name, _, unit = text.partition(" / ")
        return Heading(text, name, unit)
    name, unit = text[: found.start()].rstrip(), (found[1] or found[2]).strip()
    if unit.casefold() == "sd":
        return Heading(text, f"{name}_sd", "")
    return Heading(text, name + (found[3] or ""), unit)


def symbol(unit: str) -> str:
    """One spelling for `sec` and `[s]`, or for `m/s²` and `m s^-2`; `""` if there is no unit."""
    unit = unicodedata.normalize("NFKC", unit).strip("()[] ").replace("μ", "u").replace("−", "-")
    unit = re.sub(r"\^|\*\*", "", unit)
    unit = re.sub(r"/ ?([^\W\d]+)(\d?)", lambda per: f"{per[1]}-{per[2] or 1}", unit)
    unit = re.sub(r"^1(?=[^\W\d])|[\s*·⋅]|\.(?!\d)", "", unit)
    return _SYMBOLS.get(unit.casefold(), unit)


def units_differ(first: str, second: str) -> bool:
    """Whether both units are given, and are not the same. Case counts in `mW` and `MW` alone."""
    a, b = symbol(first), symbol(second)
    if {a, b} == {"", "%"}:  # A dash marks a fraction.
        return bool(first and second)
    milli_and_mega = {a[:1], b[:1]} == {"m", "M"} and a[1:] == b[1:] != ""
    return bool(a and b) and (a.casefold() != b.casefold() or milli_and_mega)


def are_units(cells: Collection[str]) -> bool:
    """Whether the cells all begin with a usual unit, and are not mere capitals."""
    firsts = [symbol(re.split(r"[/ ^\d]", cell.removeprefix("1/"))[0]) for cell in cells]
    return all(map(_USUAL_UNIT.fullmatch, firsts)) and not all(map(str.isupper, cells))


def _spellings(own: Heading) -> list[str | None]:
    """The ways to match, the strictest first: with the unit before without, and likewise case."""
    unit = symbol(own.unit)
    with_unit = [f"{name} ({unit})" if unit else None for name in (own.name, own.loose)]
    return [own.text, with_unit[0], own.name, with_unit[1], own.loose]


def match(cells: Sequence[str], names: Collection[str]) -> dict[str, list[int]]:
    """The columns that each name may stand for. A column goes to the name that it fits best."""
    columns = dict(enumerate(_spellings(heading(cell)) for cell in cells))
    wanted = {name: _spellings(heading(name)) for name in names}
    found: dict[str, list[int]] = {}
    for level in range(len(_spellings(heading("")))):
        spelt: dict[str | None, list[int]] = {}
        for index, spellings in columns.items():
            spelt.setdefault(spellings[level], []).append(index)
        for name, spellings in wanted.items():
            if name not in found and spellings[level] and spellings[level] in spelt:
                found[name] = spelt[spellings[level]]
                for index in found[name]:
                    columns.pop(index, None)
    return found
