"""Decide what one line of a log says about a name in it.

A line such as `step 9: final y (mm) = 5.3 (converged)` has a label (`final`), the name, a link
(` (mm) = `) and a value. It gives the name's value, may give it, or is about something else.
"""

import re
from typing import NamedTuple

from jaxcalib.simulators.numerals import NOT_FINITE, NUMBER

_WORD = re.compile(r"[^\W\d]\w*")
# Words that leave a name's meaning unchanged. Any word in neither list makes it uncertain.
_NEUTRAL_WORD = re.compile(
    r"the|final|finally|converged|computed|calculated|result|results|output|value|of|is|was|to"
    r"|equals|simulated|predicted|info|debug|done|finished|with|and"
)
# Words that make it another quantity.
_MODIFIER = re.compile(
    r"max|maximum|min|minimum|mean|average|avg|initial|previous|old|delta|change|error|residual"
    r"|tolerance|tol|sd|std|variance|norm|target|measured|observed|expected|unit"
    r"|elapsed|cpu|wall|number|gradient|derivative|relative|rms|reference|ambient|total"
    r"|kinetic|potential|internal|inlet|outlet|inner|outer|upper|lower"
)
_BRACKETED_MODIFIER = re.compile(r"\s*[(\[](?:max|initial|error|residual|sd|std)[)\]]", re.I)
_TROUBLE = re.compile(r"\b(?:nan|inf|not|cannot|fail|undefined|diverge|overflow|invalid)|\*\*\*")

# A label starts after punctuation, a wide gap, a number or a logging level.
_LABEL_START = re.compile(
    r"[,;:|>\])] | \t | [ ][ ] | \b[0-9][\w.]*(?=\s) | \b(?:INFO|DEBUG)\b[ -]*", re.VERBOSE
)
# These attach a name to its neighbours, as in `x-y`, `y.tol`, `y'` and `y+`.
_ATTACHED_BEFORE = re.compile(r"[\w)\]] [-+*/^._] $", re.VERBOSE)
_ATTACHED_AFTER = re.compile(r"[-+*/^._]\w | (?: '+ | [′+*] )[ ]", re.VERBOSE)
# These make the name an operand, as in `x - y = 2`, `y <= 0.1` and `y += 1`.
_OPERATOR_BEFORE = re.compile(r"[\w)] +[-+*/] +$")
_OPERATOR_AFTER = re.compile(r"[<>!+*/^']")

# The two kinds of link. A unit has a letter, or is - or %; `y(3)` and `y[0]` are other quantities.
_UNIT = r"""(?P<unit> \s*+ (?: \( (?: [^()=]* [^\W\d] [^()=]* | [-%] ) \)
                             | \[ (?: [^\]=]* [^\W\d] [^\]=]* | [-%] ) \] ) )?"""
_ASSIGNMENT = re.compile(
    rf"{_UNIT} (?P<words> [^=:,;0-9]*? ) (?: := | => | -> | <- | [=:≈]+ ) \s*", re.VERBOSE
)
# As in `y 5.3`, `y .... 5.3` and `y converged to 5.3`.
_JUXTAPOSITION = re.compile(
    rf"{_UNIT} (?: \s*\.{{2,}}+ | [\s,;|] )++ (?P<words> (?:[a-z]+[ ]+)* )", re.VERBOSE
)

_BEFORE_NUMBER = re.compile(
    r"""(?: np\.float\d+\( | (?:[Aa]rray|tensor)\(    # its type
          | [\["']\s*                                 # a bracket or a quote
          | \S+\)= (?= \S+[ ](?:at|FROM)[ ] )         # what LTspice measured: MAX(v(out))=
        )*""",
    re.VERBOSE,
)
# Text after a number which shows that the number alone is not the value.
_NUMBER_CONTINUES = re.compile(
    r"""[\s,;|]*+ (?!1/[a-z]) (?: [-+]?\.?[0-9] | [-+]?(?:nan|inf)\b )  # a list, a decimal comma
      | \.\. | [_.]?[0-9] | \#[a-z]{3}                          # 1..2, 1_000, 1.2.3, 1.#INF
      | \s*+ (?: [*^=] | (?: [-+/:x×·] | -> | to | [ed][-+]? ) \s*+\.?[0-9] )  # 1/3, 12:30, 2 x 10
      | (?: meg | [adefgijkmnpqtuµ] )\b (?!/)                   # SPICE's 5k, or an imaginary 2i
      | [a-z]++[0-9]{2}                                         # an identifier
      | [ ]+ (?: thousand | [mb]illion )\b
      | [\s,(\[]++ (?: not[ ]converged | unconverged | diverged | failed | invalid )
        (?: [)\]] | [.!]?$ )""",
    re.VERBOSE | re.IGNORECASE,
)
_ITERATION_COUNT = re.compile(r"[0-9]+ +iter", re.IGNORECASE)


class Statement(NamedTuple):
    """The `text` given as a name's value. Unless `certain`, it may be that of another quantity.

    `unit` is the bracket after the name, with any space before it.
    """

    text: str
    certain: bool = True
    unit: str = ""

    def may_differ_from(self, earlier: Statement) -> bool:
        """Whether the bracket may mark another quantity, as in `Cd(f)` after `Cd` or `Cd (r)`."""
        if not (self.unit and earlier.unit):
            return self.unit.startswith(("(", "["))
        return self.unit.strip("()[] ") != earlier.unit.strip("()[] ")


def read_statement(before: str, after: str) -> Statement | None:
    """What a line says of the name between `before` and `after`; `None` if it gives no value."""
    quoted = before.endswith(("'", '"')) and after.startswith(before[-1])
    if quoted:
        after = after[1:]
    if _is_part_of_a_term(before, after):
        return None
    label = _LABEL_START.split(before)[-1]
    link = _JUXTAPOSITION.match(after)
    juxtaposed = link is not None and _starts_with_numeral(after[link.end() :])
    if not juxtaposed:
        link = _ASSIGNMENT.match(after)
    if link is None:
        return _read_prose(before, label, after, quoted)

    words, value, unit = f"{label} {link['words']}", after[link.end() :], link["unit"] or ""
    modified = _has_modifier(words) or _BRACKETED_MODIFIER.fullmatch(unit)
    if modified and not NOT_FINITE.match(value):  # `ERROR y = NaN` is about y after all.
        return None
    neutral, is_count = _is_neutral(words), _ITERATION_COUNT.match(value)
    if juxtaposed and link["words"]:
        # In `y with 100 cells: 5.3`, the first number is not the value.
        doubtful = bool(re.search("[=:]", value))
        # `Writing y to file 2` and `y converged in 12 iterations` give no value.
        if not neutral and (label.strip() or (is_count and not doubtful)):
            return None
    else:
        doubtful = bool(is_count) and "=" not in link[0]  # As in `p: 12 iterations`.
    in_comment_or_call = "#" in before or before.count("(") > before.count(")")
    is_operand = _OPERATOR_BEFORE.search(label) or _OPERATOR_AFTER.search(link["words"])
    # In `took 3 s 200 ms`, the name `s` is a unit.
    is_unit = juxtaposed and re.search("[0-9] $", before) and re.fullmatch(r"\S+ [^0-9]+", value)
    certain = neutral and not (doubtful or in_comment_or_call or is_operand or is_unit)
    return Statement(_leading_number(value), certain, unit)


def _read_prose(before: str, label: str, after: str, quoted: bool) -> Statement | None:
    """An uncertain statement, if a line without a link may still give or retract the value."""
    if not after.strip(".!"):  # Could not compute y.
        relevant = bool(_TROUBLE.search(label.lower()))
    elif not after.startswith((" ", "(", "[")):  # <y>2.5</y>
        relevant = before.endswith("<") and after.startswith(">")
    elif _TROUBLE.search(after.lower()):  # y is undefined
        relevant = quoted or _is_neutral(label)
    else:  # `y N/A` and `y at t = 5: 2.5`, but not `y converged`
        placeholder = len(after.split()) == 1 and not (_WORD.search(after) and _is_neutral(after))
        relevant = _is_neutral(before) and (placeholder or bool(re.search("[0-9]", after)))
    return Statement(after.strip(), certain=False) if relevant else None


def _is_part_of_a_term(before: str, after: str) -> bool:
    """Whether the name is part of another quantity, such as `dx/y`, `|y|` or `log(y)`."""
    in_call = re.search(r"\w\($", before) and after.startswith(")")
    in_bars = before.endswith("|") and re.match(r"\|+ *[=:]", after)
    attached = _ATTACHED_BEFORE.search(before) or _ATTACHED_AFTER.match(after)
    return bool(in_call or in_bars or attached)


def _has_modifier(text: str) -> bool:
    return any(_MODIFIER.fullmatch(word.removesuffix("s")) for word in _WORD.findall(text.lower()))


def _is_neutral(text: str) -> bool:
    return all(map(_NEUTRAL_WORD.fullmatch, _WORD.findall(text.lower())))


def _starts_with_numeral(text: str) -> bool:
    return bool(NUMBER.match(text) or NOT_FINITE.match(text))


def _leading_number(text: str) -> str:
    """The single number that `text` begins with, without its unit or remark; else all the text."""
    prefix = _BEFORE_NUMBER.match(text)
    number = NUMBER.match(text, prefix.end() if prefix else 0)
    return number[0] if number and not _NUMBER_CONTINUES.match(text, number.end()) else text.strip()
