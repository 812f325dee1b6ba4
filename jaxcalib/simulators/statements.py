"""What one line of a program's output says about a name that it mentions."""

import re
from typing import NamedTuple

from jaxcalib.simulators.numerals import NOT_FINITE, NUMBER

# Words beside a name that leave its meaning as it is, and words that make it another quantity.
_SAME = re.compile(
    r"the|final|finally|converged|computed|calculated|result|results|output|value|of|is|was|to"
    r"|equals|info|debug|done|finished|with|and"
)
_OTHER = re.compile(
    r"max|maximum|min|minimum|mean|average|avg|initial|previous|old|delta|change|error|residual"
    r"|tolerance|tol|sd|std|variance|norm|target|measured|observed|expected|elapsed|unit|units"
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
    r"[\s,;|]*+(?:[-+]?\.?[0-9]|\*\*\*|[-+]?(?:nan|inf)\b)|\.\.|[_.]?[0-9]|#[a-z]{3}"
    r"|\s*+(?:[-+*/^:x×·]|\*\*|->|to|[ed][-+]?)\s*+\.?[0-9]"
    r"|(?:meg|[a-rt-zµ])\b(?!/)|[a-z]++[0-9]{2}",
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


def statement(before: str, after: str) -> Statement | None:
    """What is said of a name that has `before` and `after` it on its line, if anything."""
    if _GLUED.search(before) or re.match(r"[-+*/^._]\w", after):
        return None
    label = _BREAK.split(before)[-1]
    assignment, listing = _ASSIGNMENT.match(after), _LISTING.match(after)
    if listing and _begins_with_numeral(after[listing.end() :]):
        link = listing
    elif assignment:
        link = assignment
    else:
        # Prose that begins with the name may yet give its value, or withdraw it.
        telling = re.search("[0-9]", after) or _TROUBLE.search(after.lower())
        leads = all(map(_SAME.fullmatch, _WORD.findall(before.lower())))
        about = telling and leads and after.startswith((" ", "(", "["))
        return Statement(after.strip(), certain=False) if about else None
    words = _WORD.findall(f"{label} {link['words']}".lower())
    if any(map(_OTHER.fullmatch, words)):
        return None
    plain = all(map(_SAME.fullmatch, words))
    if not plain and link is listing and label.strip() and link["words"]:
        return None  # The name is only a word in a sentence.
    # A comment, an argument and the end of a formula all look like statements.
    aside = "#" in before or before.count("(") > before.count(")")
    formula = re.search(r"[\w)] +[-+*/] +$", label)
    return Statement(_number(after[link.end() :]), plain and not aside and not formula)
