"""What one line of a program's output says about a name that it mentions."""

import re
from typing import NamedTuple

from jaxcalib.simulators.numerals import NOT_FINITE, NUMBER

# Words beside a name that leave its meaning as it is, and words that make it another quantity.
_SAME = re.compile(
    r"the|final|finally|converged|computed|calculated|result|results|output|value|of|is|was|to"
    r"|equals|simulated|predicted|info|debug|done|finished|with|and"
)
_OTHER = re.compile(
    r"max|maximum|min|minimum|mean|average|avg|initial|previous|old|delta|change|error|residual"
    r"|tolerance|tol|sd|std|variance|norm|target|measured|observed|expected|unit"
    r"|elapsed|cpu|wall|number|gradient|derivative|relative|rms|reference|ambient|total"
    r"|kinetic|potential|internal|inlet|outlet|inner|outer|upper|lower"
)
_OTHER_IN_BRACKET = re.compile(r"\s*[(\[](?:max|initial|error|residual|sd|std)[)\]]", re.I)
_TROUBLE = re.compile(r"\b(?:nan|inf|not|cannot|fail|undefined|diverge|overflow|invalid)|\*\*\*")
_WORD = re.compile(r"[^\W\d]\w*")
# The end of whatever came before a label: punctuation, a wide gap, a number, or a level of a log.
_BREAK = re.compile(r"[,;:|>\])]|\t|  |\b[0-9][\w.]*(?=\s)|\b(?:INFO|DEBUG)\b[ -]*")
# These join a name to what stands before or after it, as in `x-y`, `y.tol`, `y'` and `y+`.
_GLUED_BEFORE = re.compile(r"[\w)\]][-+*/^._]$")
_GLUED_AFTER = re.compile(r"[-+*/^._]\w|(?:'+|[′+*]) ")
# These make the name an operand, as in `y <= 0.1` and `y += 1`.
_OPERATOR = re.compile(r"[<>!+*/^']")
# A unit has a letter; `y(3)` and `y[0]` are other quantities than `y`.
_UNIT = r"(?P<unit>\s*+(?:\((?:[^()=]*[^\W\d][^()=]*|[-%])\)|\[(?:[^\]=]*[^\W\d][^\]=]*|[-%])\]))?"
_ASSIGNMENT = re.compile(rf"{_UNIT}(?P<words>[^=:,;0-9]*?)(?::=|=>|->|<-|[=:≈]+)\s*")
_LISTING = re.compile(rf"{_UNIT}(?:\s*\.{{2,}}+|[\s,;|])++(?P<words>(?:[a-z]+ +)*)")
# What may stand before the number: its type, or the expression that LTspice has measured.
_WRAPPER = re.compile(
    r"(?:np\.float\d+\(|(?:[Aa]rray|tensor)\(|[\[\"']\s*|\S+\)=(?=\S+ (?:at|FROM) ))*"
)
_EFFORT = re.compile(r"[0-9]+ +iter", re.IGNORECASE)
# After a number, these make it part of something else: a list, a sum, a date, a power of ten, a
# decimal comma, or a multiple such as SPICE's `5k`. Or they withdraw it.
_CONTINUED = re.compile(
    r"[\s,;|]*+(?!1/[a-z])(?:[-+]?\.?[0-9]|[-+]?(?:nan|inf)\b)|\.\.|[_.]?[0-9]|#[a-z]{3}"
    r"|\s*+(?:[*^=]|(?:[-+/:x×·]|->|to|[ed][-+]?)\s*+\.?[0-9])"
    r"|(?:meg|[adefgijkmnpqtuµ])\b(?!/)|[a-z]++[0-9]{2}| +(?:thousand|[mb]illion)\b"
    r"|[\s,(\[]++(?:not converged|unconverged|diverged|failed|invalid)(?:[)\]]|[.!]?$)",
    re.IGNORECASE,
)


class Statement(NamedTuple):
    """The `text` given for a name. Unless it is `certain`, it may be about another quantity.

    `unit` is the bracket after the name, with any space before it.
    """

    text: str
    certain: bool = True
    unit: str = ""

    def may_differ_from(self, earlier: "Statement") -> bool:
        """Whether the bracket may mark another quantity, as in `Cd(f)` after `Cd` or `Cd (r)`."""
        if not (self.unit and earlier.unit):
            return self.unit.startswith(("(", "["))
        return self.unit.strip("()[] ") != earlier.unit.strip("()[] ")


def _number(text: str) -> str:
    """The one number that `text` begins with, less its unit or remark; else all of the text."""
    start = _WRAPPER.match(text).end()  # type: ignore[union-attr]
    found = NUMBER.match(text, start)
    return found[0] if found and not _CONTINUED.match(text, found.end()) else text.strip()


def _begins_with_numeral(text: str) -> bool:
    return bool(NUMBER.match(text) or NOT_FINITE.match(text))


def _is_other(label: str) -> bool:
    """Whether a label speaks of another quantity, such as an error or a maximum."""
    words = _WORD.findall(label.lower())
    return any(_OTHER.fullmatch(word.removesuffix("s")) for word in words)


def _is_plain(text: str) -> bool:
    return all(map(_SAME.fullmatch, _WORD.findall(text.lower())))


def _prose(before: str, label: str, after: str, quoted: bool) -> Statement | None:
    """A sentence about the name may yet give its value, or withdraw it."""
    if not after.strip(".!"):
        telling = bool(_TROUBLE.search(label.lower()))
    elif not after.startswith((" ", "(", "[")):
        telling = before.endswith("<") and after.startswith(">")
    elif _TROUBLE.search(after.lower()):
        telling = quoted or _is_plain(label)
    else:
        lone = len(after.split()) == 1 and not (_WORD.search(after) and _is_plain(after))
        telling = _is_plain(before) and (lone or bool(re.search("[0-9]", after)))
    return Statement(after.strip(), certain=False) if telling else None


def _is_part_of_a_term(before: str, after: str) -> bool:
    """Whether the name belongs to another quantity, such as `dx/y`, `|y|` or `log(y)`."""
    in_call = re.search(r"\w\($", before) and after.startswith(")")
    in_bars = before.endswith("|") and re.match(r"\|+ *[=:]", after)
    return bool(in_call or in_bars or _GLUED_BEFORE.search(before) or _GLUED_AFTER.match(after))


def statement(before: str, after: str) -> Statement | None:
    """What is said of a name that has `before` and `after` it on its line, if anything."""
    if quoted := before.endswith(("'", '"')) and after.startswith(before[-1]):
        after = after[1:]
    if _is_part_of_a_term(before, after):
        return None
    label, listing = _BREAK.split(before)[-1], _LISTING.match(after)
    listed = listing and _begins_with_numeral(after[listing.end() :])
    if not (link := listing if listed else _ASSIGNMENT.match(after)):
        return _prose(before, label, after, quoted)
    words, value, unit = f"{label} {link['words']}", after[link.end() :], link["unit"] or ""
    if (_is_other(words) or _OTHER_IN_BRACKET.fullmatch(unit)) and not NOT_FINITE.match(value):
        return None
    in_sentence = bool(listed and link["words"])
    if in_sentence and label.strip() and not _is_plain(words):
        return None
    # In `y with 100 cells: 5.3`, the first number is still part of the label.
    unfinished = in_sentence and re.search("[=:]", value)
    if in_sentence and _EFFORT.match(value) and not (unfinished or _is_plain(words)):
        return None
    # A comment, an argument, the end of a formula and a comparison all look like statements.
    aside = "#" in before or before.count("(") > before.count(")")
    formula = re.search(r"[\w)] +[-+*/] +$", label) or _OPERATOR.search(link["words"])
    # In `took 3 s 200 ms` the name is a unit, and in `p: 12 iterations` the number is a count.
    as_unit = listed and re.search("[0-9] $", before) and re.fullmatch(r"\S+ [^0-9]+", value)
    count = "=" not in link[0] and not in_sentence and _EFFORT.match(value)
    doubtful = aside or formula or unfinished or as_unit or count
    return Statement(_number(value), _is_plain(words) and not doubtful, unit)
