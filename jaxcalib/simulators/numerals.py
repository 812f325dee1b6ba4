"""Numbers as programs print them, Fortran's forms included. Tables' numerals extend these."""

import math
import re

# Fortran writes D for E in double precision, and drops the letter before a three-digit exponent.
EXPONENT = r"(?:[ed][+-]?\d++)"
_BARE_EXPONENT = r"[+-]\d{3}(?![\d.])"
INFINITY = r"inf(?:inity)?"

NUMBER = re.compile(
    rf"""[+-]? (?: \d*+\.\d++ {_BARE_EXPONENT}
                 | (?: \d++\.?+\d*+ | \.\d++ ) {EXPONENT}? )""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
NOT_FINITE = re.compile(
    rf"""[+-]? (?: (?: [qs]?nanq? | {INFINITY} | na )\b (?:\(\w*\))?  # as in -nan(ind)
                 | 1\.\#\w+     # Windows' C library: 1.#INF
                 | \*{{2,}}+ )  # a Fortran field that has overflowed""",
    re.VERBOSE | re.IGNORECASE,
)
_FORTRAN_E = re.compile(r"d | (?<=\d)(?=[+-])", re.VERBOSE)


def to_float(number: str) -> float:
    """Like `float`, but it also takes Fortran's `1.5D0` and `0.4321-104`."""
    return float(_FORTRAN_E.sub("e", number.lower()))


def is_numeral(word: str) -> bool:
    """Whether the word is a number, finite or not."""
    return bool(NUMBER.fullmatch(word) or NOT_FINITE.fullmatch(word))


def value_of(word: str) -> float:
    """The number that the word spells, or NaN if it spells none."""
    return to_float(word) if NUMBER.fullmatch(word) else math.nan
