"""Split column headings into a name and a unit, and match them with a study's names."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import NamedTuple

_TRAILING_UNIT = re.compile(
    r"""(?: \( (?![\d, ]*\)) (?P<round> (?: [^()] | \([^()]*\) )*+ ) \)  # (m) or (W/(m K))
          | \[ (?![\d, ]*\]) (?P<square> [^\[\]]* ) \]  # [m]; but y[3] and y(1, 2) are names
        ) (?P<sd> [_ ]sd )? $""",
    re.VERBOSE | re.IGNORECASE,
)
# A circuit's voltage or current, as in v(out). With a unit in the brackets it is another quantity.
_PROBE = re.compile(
    r"[vViI](db|[mpri])?\((?!([numkM]?[VAlL]|[cm]?m3|cc|[vV]olts?|[aA]mps?|mph|kph|kmh|kn(ots)?)\))"
    r"[\w,.#:]+\)([_ ]sd)?"
)
_UNIT_SYNONYMS = {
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
_SYMBOLS = {word: symbol for symbol, words in _UNIT_SYNONYMS.items() for word in words.split()}
# These tell units of measurement from other text, such as a plant's units `B` and `North`.
_PREFIXED_UNIT = r"[numckMG]?(m|s|g|[lL]|Pa|bar|mol|Hz|[AJMNVW])"
_COMMON_UNIT = re.compile(rf"{_PREFIXED_UNIT}|min|h|d|[KCF%]|psi|in|ft|pp[mb]")
# Headings of columns that identify rows, such as `run`, `Sample No.` and `site_id`.
_ITEM = (
    "run|job|case|sample|specimen|trial|test|experiment|sim|simulation|member|reali[sz]ation|task"
    "|row|rep|replicate|seed|eval"
)
_IDENTIFIER = r"id|no\.?|nr\.?|num|number|index|idx|#"
_LABEL = re.compile(rf"({_ITEM}) ?({_IDENTIFIER}|name)?|{_IDENTIFIER}|.* id|name|label")
# What pandas and R call a column that had no heading.
_PANDAS_UNNAMED, _R_UNNAMED = r"unnamed: ?[\d.]+|level \d", r"\.\.\.\d+|row\.?names"
_UNNAMED = re.compile(f"|{_PANDAS_UNNAMED}|{_R_UNNAMED}")


class Heading(NamedTuple):
    """A heading's full text, its name, and its unit or `""`."""

    text: str
    name: str
    unit: str

    @property
    def loose(self) -> str:
        """The name in lower case, with spaces for underscores."""
        return " ".join(self.name.casefold().replace("_", " ").split())

    @property
    def is_unnamed(self) -> bool:
        """Whether it is empty, or is an export's placeholder for an empty heading."""
        return bool(_UNNAMED.fullmatch(self.loose))

    @property
    def is_row_number(self) -> bool:
        """Whether it is what an export writes above its row numbers."""
        return self.is_unnamed or self.loose == "index"

    @property
    def is_label(self) -> bool:
        """Whether it is a common name for a column that identifies rows."""
        return self.is_row_number or bool(_LABEL.fullmatch(self.loose))


@lru_cache(maxsize=2**16)
def heading(cell: str) -> Heading:
    """Split `depth (m)`, `depth [m]` or `depth / m` into its name and its unit."""
    text = " ".join(unicodedata.normalize("NFKC", cell).lstrip("#'\ufeff ").split())
    bracket = _TRAILING_UNIT.search(text)
    if not bracket or bracket.start() == 0 or _PROBE.fullmatch(text):
        name, _, unit = text.partition(" / ")
        return Heading(text, name, unit)
    name = text[: bracket.start()].rstrip()
    unit = (bracket["round"] or bracket["square"]).strip()
    if unit.casefold() == "sd":
        return Heading(text, f"{name}_sd", "")
    return Heading(text, name + (bracket["sd"] or ""), unit)


def as_headings(cells: list[str], separator: str) -> list[str]:
    """A row's cells as headings. Split at spaces, `# t (s), y (m)` gives two headings."""
    if separator != " ":
        return cells
    headings: list[list[str]] = []
    open_brackets = 0
    for word in cells[1:] if cells[0] in ("#", "%", "!") else cells:
        if headings and (open_brackets > 0 or word.startswith(("(", "["))):
            headings[-1].append(word)
        else:
            headings.append([word])
        open_brackets += word.count("(") + word.count("[") - word.count(")") - word.count("]")
    return [" ".join(words).removesuffix(",") for words in headings]


def symbol(unit: str) -> str:
    """One spelling for `sec` and `[s]`, or for `m/s²` and `m s^-2`; `""` if there is no unit."""
    unit = unicodedata.normalize("NFKC", unit).strip("()[] ").replace("μ", "u").replace("−", "-")
    unit = re.sub(r"\^|\*\*", "", unit)
    # Write divisors as negative powers: `/s2` becomes `s-2`.
    unit = re.sub(r"/ ?([^\W\d]+)(\d?)", lambda divisor: f"{divisor[1]}-{divisor[2] or 1}", unit)
    # Drop the 1 of `1/s`, and the signs of multiplication.
    unit = re.sub(r"^1(?=[^\W\d]) | [\s*·⋅] | \.(?!\d)", "", unit, flags=re.VERBOSE)
    return _SYMBOLS.get(unit.casefold(), unit)


def units_differ(first: str, second: str) -> bool:
    """Whether both units are given, and differ. Letter case only tells milli from mega."""
    a, b = symbol(first), symbol(second)
    if {a, b} == {"", "%"}:  # A dash stands for a fraction, which is not a percentage.
        return bool(first and second)
    milli_and_mega = {a[:1], b[:1]} == {"m", "M"} and a[1:] == b[1:] != ""
    return bool(a and b) and (a.casefold() != b.casefold() or milli_and_mega)


def are_units(cells: Collection[str]) -> bool:
    """Whether all cells begin with a common unit. Capitals alone, as `A` and `C`, may be labels."""
    return all(map(_starts_with_unit, cells)) and not all(map(str.isupper, cells))


def _starts_with_unit(cell: str) -> bool:
    first_factor = re.split(r"[/ ^\d]", cell.removeprefix("1/"))[0]
    return bool(_COMMON_UNIT.fullmatch(symbol(first_factor)))


def match(cells: Sequence[str], names: Collection[str]) -> dict[str, list[int]]:
    """The columns that each name could refer to. A column goes to the name that fits it closest."""
    unmatched = {index: _spellings(cell) for index, cell in enumerate(cells)}
    wanted = {name: _spellings(name) for name in names}
    matches: dict[str, list[int]] = {}
    for level in range(len(_spellings(""))):
        by_spelling: dict[str, list[int]] = {}
        for index, spellings in unmatched.items():
            by_spelling.setdefault(spellings[level], []).append(index)
        for name, spellings in wanted.items():
            if name not in matches and spellings[level] and spellings[level] in by_spelling:
                matches[name] = by_spelling[spellings[level]]
                for index in matches[name]:
                    unmatched.pop(index, None)
    return matches


def _spellings(cell: str) -> list[str]:
    """The forms in which headings are compared, strictest first; `""` for one that it lacks."""
    parsed = heading(cell)
    unit = symbol(parsed.unit)
    if not unit:
        return [parsed.text, "", parsed.name, "", parsed.loose]
    name, loose = parsed.name, parsed.loose
    return [parsed.text, f"{name} ({unit})", name, f"{loose} ({unit})", loose]
