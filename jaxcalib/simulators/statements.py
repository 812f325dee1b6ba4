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
    r"|elapsed|cpu|wall"
)
_TROUBLE = re.compile(r"\b(?:nan|inf|not|cannot|fail|undefined|diverge|overflow|invalid)|\*\*\*")
_WORD = re.compile(r"[^\W\d]\w*")
# The end of whatever came before a label: punctuation, a wide gap, a number, or a level of a log.
_BREAK = re.compile(r"[,;:|>\])]|\t|  |\b[0-9][\w.]*(?=\s)|\b(?:INFO|DEBUG)\b[ -]*")
_GLUED = re.compile(r"[\w)\]][-+*/^._]$")
# A unit has a letter; `y(3)` and `y[0]` are other quantities than `y`.
_UNIT = r"\s*+(?:\((?:[^()=]*[^\W\d][^()=]*|[-%])\)|\[(?:[^\]=]*[^\W\d][^\]=]*|[-%])\])"
_ASSIGNMENT = re.compile(rf"[\"']?(?:{_UNIT})?(?P<words>[^=:,;0-9]*?)(?::=|=>|->|<-|[=:≈]+)\s*")
_LISTING = re.compile(rf"[\"']?(?:{_UNIT})?(?:\s*\.{{2,}}+|[\s,;|])++(?P<words>(?:[a-z]+ +)*)")
_WRAPPER = re.compile(r"(?:np\.float\d+\(|[Aa]rray\(|[\[\"']\s*)*")
# After a number, these make it part of something else: a list, a sum, a date, a power of ten, a
# decimal comma, or a multiple such as SPICE's `5k`.
_CONTINUED = re.compile(
    r"[\s,;|]*+(?!1/[a-z])(?:[-+]?\.?[0-9]|[-+]?(?:nan|inf)\b)|\.\.|[_.]?[0-9]|#[a-z]{3}"
    r"|\s*+(?:[*^=]|(?:[-+/:x×·]|->|to|[ed][-+]?)\s*+\.?[0-9])"
    r"|(?:meg|[adefgijkmnpqtuµ])\b(?!/)|[a-z]++[0-9]{2}",
    re.IGNORECASE,
)


class Statement(NamedTuple):
    """The `text` given for a name. Unless it is `certain`, it may be about another quantity."""

    text: str
    certain: bool = True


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


def _prose(before: str, label: str, after: str) -> Statement | None:
    """A sentence about the name may yet give its value, or withdraw it."""
    if not after.strip(".!"):
        telling = bool(_TROUBLE.search(label.lower()))
    elif not after.startswith((" ", "(", "[")):
        telling = False
    elif _TROUBLE.search(after.lower()):
        telling = _is_plain(label)
    else:
        lone = len(after.split()) == 1 and not (_WORD.search(after) and _is_plain(after))
        telling = _is_plain(before) and (lone or bool(re.search("[0-9]", after)))
    return Statement(after.strip(), certain=False) if telling else None


def statement(before: str, after: str) -> Statement | None:
    """What is said of a name that has `before` and `after` it on its line, if anything."""
    if _GLUED.search(before) or re.match(r"[-+*/^._]\w", after):
        return None
    label, listing = _BREAK.split(before)[-1], _LISTING.match(after)
    listed = listing and _begins_with_numeral(after[listing.end() :])
    if not (link := listing if listed else _ASSIGNMENT.match(after)):
        return _prose(before, label, after)
    words, value = f"{label} {link['words']}", after[link.end() :]
    if _is_other(words) and not NOT_FINITE.match(value):
        return None
    if listed and label.strip() and link["words"] and not _is_plain(words):
        return None  # The name is only a word in a sentence.
    # A comment, an argument and the end of a formula all look like statements.
    aside = "#" in before or before.count("(") > before.count(")")
    formula = re.search(r"[\w)] +[-+*/] +$", label)
    # In `y with 100 cells: 5.3`, the first number is still part of the label.
    unfinished = listed and link["words"] and re.search("[=:]", value)
    return Statement(_number(value), _is_plain(words) and not (aside or formula or unfinished))
