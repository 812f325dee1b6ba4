"""The `{name}` and `{name:10.4e}` in a command or a template. Other braces are left alone."""

import difflib
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from jaxcalib.study.spec import PATH_NAMES, Spec, Variable

# Python's formats. A space after the colon, as in `{rate: 3}`, is more likely YAML's.
_FORMAT = r"(?:[^{}]?[<>^=])?[-+ ]?z?#?\d*(?:\.\d+)?[deEfFgGs]|(?:[^{}]?[<>^=])?[-+]?\d*(?:\.\d+)?"
# A format may round an input by this share of its range, which leaves about ten values, and a
# fixed one by this share of its size.
_COARSEST, _COARSEST_FIXED = 0.051, 1e-3


def _formatted(value: Any, form: str) -> str:
    if not isinstance(value, int | float):
        return format(str(value), form)
    if not form:
        return str(value)
    return format(int(value) if form.endswith("d") else float(value), form)


def _rounded(value: float, form: str) -> float:
    """The number that a program reads, where it is padded with nothing but spaces or zeros."""
    with suppress(ValueError):
        return float(_formatted(value, form))
    return value


def _typical(variable: Any) -> list[tuple[float, float]]:
    """Some values of an input, each with the rounding error that it allows."""
    if variable.value is not None:
        return [(variable.value, _COARSEST_FIXED * abs(variable.value))]
    if variable.file:
        return []
    shares = [step / 47 for step in range(48)]
    if variable.prior == "uniform":
        width = variable.high - variable.low
        return [(variable.low + share * width, _COARSEST * width) for share in shares]
    if variable.prior == "normal":
        return [
            (variable.mean + (4 * share - 2) * variable.sd, _COARSEST * 4 * variable.sd)
            for share in shares
        ]
    if variable.prior == "lognormal":
        low, width = variable.median * math.exp(-2 * variable.sigma), 4 * variable.sigma
    else:
        low, width = variable.low, math.log(variable.high / variable.low)
    values = [low * math.exp(share * width) for share in shares]
    return [(value, min(_COARSEST * width, 0.5) * value) for value in values]


class Slots:
    """The slots for a study's inputs and paths in some `text`."""

    def __init__(self, spec: Spec, text: str) -> None:
        self.inputs, self.text = spec.inputs, text
        self._names = "|".join(map(re.escape, [*self.inputs, *PATH_NAMES]))
        self._pattern = re.compile(rf"(?<!\$)\{{({self._names})(?::({_FORMAT}))?\}}")
        self.formats: dict[str, set[str]] = defaultdict(set)
        for name, form in self._pattern.findall(text):
            self.formats[name].add(form)

    def fill(self, text: str, values: Mapping[str, Any]) -> str:
        """Some part of the text, filled in."""
        return self._pattern.sub(lambda slot: _formatted(values[slot[1]], slot[2] or ""), text)

    def rounded(self, name: str, value: float) -> float:
        """An input's value as the most precise of its slots gives it."""
        read = [_rounded(value, form) for form in self.formats.get(name, [""])]
        return min(read, key=lambda number: abs(number - value))

    def check(self) -> None:
        """Refuse a slot that is mistyped, or a format that does not suit its value."""
        rest = self._pattern.sub("", self.text)
        if odd := re.search(rf"(?<!\$)\{{({self._names})[:!][\w.%<>^+#,-]+\}}", rest):
            raise ValueError(
                f"[simulator] has {odd[0]}, whose format is not known. Write one as Python does, "
                f"such as {{{odd[1]}:12.6e}}."
            )
        known = {name.lower(): name for name in [*self.inputs, *PATH_NAMES]}
        for word in set(re.findall(rf"(?<!\$)\{{(\w+)(?::(?:{_FORMAT}))?\}}", rest)):
            if close := difflib.get_close_matches(word.lower(), known, 1, 0.75):
                raise ValueError(f"[simulator] has {{{word}}}; did you mean {{{known[close[0]]}}}?")
        for name, forms in self.formats.items():
            for form in forms:
                _check_format(name, form, self.inputs.get(name))

    def check_precision(self) -> None:
        """Refuse slots that would give the program too few of an input's digits."""
        for name, variable in self.inputs.items():
            for value, allowed in _typical(variable):
                if abs((read := self.rounded(name, value)) - value) > allowed:
                    raise ValueError(
                        f"[simulator] has {{{name}:{min(self.formats[name])}}}, which would turn "
                        f"{value:g} into {read:g}. Give it more digits, as in {{{name}:.6e}}."
                    )


def _check_format(name: str, form: str, variable: Variable | None) -> None:
    if variable and form.endswith("d") and (variable.value is None or variable.value % 1):
        raise ValueError(
            f"[simulator] has {{{name}:{form}}}, but {name} is not fixed at a whole number. Write "
            f"{{{name}}}, or {{{name}:.0f}} to round it."
        )
    try:
        _formatted(1.0 if variable else "", form)
    except ValueError as error:
        raise ValueError(
            f"[simulator] has {{{name}:{form}}}: {error}. Write {{{name}}}."
        ) from error
