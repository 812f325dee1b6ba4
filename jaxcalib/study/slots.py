"""The `{name}` and `{name:10.4e}` in a command or a template. Other braces are left alone."""

import difflib
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from jaxcalib._util.text import suggestion
from jaxcalib.simulators.pest_templates import PestTemplate, fitted, is_pest_template
from jaxcalib.study.spec import PATH_NAMES, Spec
from jaxcalib.study.variables import Variable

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
    if variable.file or variable.discrete:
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
    """The slots for a study's inputs and paths in a command's `words`, and in its `templates`."""

    def __init__(self, spec: Spec, words: Sequence[str], templates: Mapping[str, str]) -> None:
        self.inputs, self.templates = spec.variables, templates
        self._pest = {n: PestTemplate(t, n) for n, t in templates.items() if is_pest_template(t)}
        others = (text for name, text in templates.items() if name not in self._pest)
        self.text = text = "\n".join([*words, *others])
        # As in PEST, all the slots of one input get the digits that fit the narrowest.
        self._widths: dict[str, int] = {}
        for template in self._pest.values():
            for name, width in template.widths.items():
                self._widths[name] = min(width, self._widths.get(name, width))
        self._vectors = spec.vectors
        self._names = "|".join(map(re.escape, [*self.inputs, *spec.vectors, *PATH_NAMES]))
        self._pattern = re.compile(rf"(?<!\$)\{{({self._names})(?::({_FORMAT}))?\}}")
        self.formats: dict[str, set[str]] = defaultdict(set)
        for name, form in self._pattern.findall(text):
            for element in self._vectors.get(name, [name]):
                self.formats[element].add(form)

    def fill(self, text: str, values: Mapping[str, Any]) -> str:
        """Some part of the text, filled in. A vector's elements have spaces between them."""

        def filled(slot: re.Match[str]) -> str:
            names = self._vectors.get(slot[1], [slot[1]])
            return " ".join(_formatted(values[name], slot[2] or "") for name in names)

        return self._pattern.sub(filled, text)

    def filled(self, template: str, values: Mapping[str, Any]) -> str:
        """The template of this name, filled in."""
        if template not in self._pest:
            return self.fill(self.templates[template], values)
        used = self._pest[template].widths
        return self._pest[template].fill(
            {n.lower(): self._fitted(n, values[n]) for n in self.inputs if n.lower() in used}
        )

    def _fitted(self, name: str, value: Any) -> str:
        if isinstance(value, str) or self.inputs[name].integer:
            return str(value)
        try:
            return fitted(value, self._widths[name.lower()])
        except ValueError as error:
            raise ValueError(f"[simulator] templates: {name} = {error}") from None

    def has(self, name: str) -> bool:
        """Whether the input has a slot."""
        return name in self.formats or name.lower() in self._widths

    def rounded(self, name: str, value: float) -> float:
        """An input's value as the most precise of its slots gives it."""
        variable = self.inputs[name]
        received = variable.received(value)
        read = [_rounded(received, form) for form in self.formats.get(name, ())]
        if name.lower() in self._widths:
            read.append(float(self._fitted(name, received)))
        closest = min(read, key=lambda number: abs(number - received), default=received)
        return value if closest == received else (closest - variable.offset) / variable.scale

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
            # A netlist defines its own, as in `.param R={r}`, and uses them in braces too.
            defined = re.search(rf"(?im)^\s*[.+](?:param)?.*\b{word}\s*=", rest)
            if not defined and (close := difflib.get_close_matches(word.lower(), known, 1, 0.75)):
                raise ValueError(f"[simulator] has {{{word}}}; did you mean {{{known[close[0]]}}}?")
        for label, template in self._pest.items():
            if unknown := template.widths.keys() - {name.lower() for name in self.inputs}:
                mend = suggestion(min(unknown), self.inputs)
                raise ValueError(f"{label} has a slot for {min(unknown)!r}, no input; {mend}")
        for name, forms in self.formats.items():
            for form in forms:
                _check_format(name, form, self.inputs.get(name))

    def check_precision(self) -> None:
        """Refuse slots that would give the program too few of an input's digits."""
        for name, variable in self.inputs.items():
            for value, allowed in [] if variable.tied else _typical(variable):
                if abs((read := self.rounded(name, value)) - value) <= allowed:
                    continue
                slot, mend = f"a slot for {name}", "Make it wider."
                if name in self.formats:
                    slot = f"{{{name}:{min(self.formats[name])}}}"
                    mend = f"Give it more digits, as in {{{name}:.6e}}."
                raise ValueError(
                    f"[simulator] has {slot}, which would turn {value:g} into {read:g}. {mend}"
                )


def _check_format(name: str, form: str, variable: Variable | None) -> None:
    whole = variable and (
        variable.integer or (variable.value is not None and not variable.value % 1)
    )
    if variable and form.endswith("d") and (not whole or variable.scale % 1 or variable.offset % 1):
        raise ValueError(
            f"[simulator] has {{{name}:{form}}}, but {name} is not a whole number. Write "
            f"{{{name}}}, or {{{name}:.0f}} to round it."
        )
    try:
        _formatted(1.0 if variable and not variable.levels else "", form)
    except ValueError as error:
        raise ValueError(
            f"[simulator] has {{{name}:{form}}}: {error}. Write {{{name}}}."
        ) from error
