"""Numbers as programs print them."""

import math
import re

# Fortran writes a D for the E in double precision, and no letter before a three-digit exponent.
_LETTERLESS = r"[0-9]*+\.[0-9]++[+-][0-9]{3}(?![0-9.])"
_USUAL = r"(?:[0-9]++\.?+[0-9]*+|\.[0-9]++)(?:[ed][+-]?[0-9]++)?"
NUMBER = re.compile(rf"[+-]?(?:{_LETTERLESS}|{_USUAL})", re.IGNORECASE)
# What stands in a number's place when a computation has gone wrong, or a field has overflowed.
NOT_FINITE = re.compile(
    r"[+-]?(?:(?:[qs]?nanq?|inf(?:inity)?|na)\b(?:\(\w*\))?|1\.#\w+|\*{2,}+)", re.IGNORECASE
)


def is_numeral(word: str) -> bool:
    """Whether the word is a number, finite or not."""
    return bool(NUMBER.fullmatch(word) or NOT_FINITE.fullmatch(word))


def value_of(word: str) -> float:
    """The number that the word spells, or NaN."""
    if not NUMBER.fullmatch(word):
        return math.nan
    return float(re.sub(r"d|(?<=[0-9])(?=[+-])", "e", word.lower()))
