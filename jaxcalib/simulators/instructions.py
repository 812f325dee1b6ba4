"""PEST's instruction files, which say where in a program's output each value stands."""

import re
from typing import NamedTuple

# The instructions other than a marker. Columns count from 1, and a range includes its end.
_INSTRUCTIONS = r"""(?P<free> ![^!\s]+! )
                  | (?P<fixed> \[[^\]\s]+\] \d+:\d+ ) | (?P<semi> \([^)\s]+\) \d+:\d+ )
                  | (?P<line> l\d+ ) | (?P<tab> t\d+ ) | (?P<space> w(?!\w) )
                  | (?P<more> & ) | (?P<unknown> \S+ )"""
_WORD = re.compile(r"[\s,]*+([^\s,]+)")
_GAP = re.compile(r"\S*+\s++(?=\S)")


class Instruction(NamedTuple):
    """One step. `text` is a marker's, or an output's name; `numbers` are lines or columns."""

    kind: str
    text: str
    numbers: tuple[int, ...]


def _instruction(token: re.Match[str]) -> Instruction:
    kind, text = str(token.lastgroup), token[0]
    if kind in ("marker", "free"):
        return Instruction(kind, text[1:-1] if kind == "marker" else text[1:-1].lower(), ())
    name, numbers = re.fullmatch(r"(?:.(.+)[\])]|.)([\d:]*)", text).groups("")  # type: ignore[union-attr]
    return Instruction(kind, name.lower(), tuple(map(int, filter(None, numbers.split(":")))))


class Instructions(NamedTuple):
    """The `lines` of an instruction file, which read the `file` that a run writes."""

    file: str
    lines: list[list[Instruction]]

    @classmethod
    def parse(cls, text: str, label: str, file: str) -> Instructions:
        """Those in the `text` of the instruction file that messages call `label`."""
        first, *rest = text.splitlines() or [""]
        if not (header := re.fullmatch(r"\s*[pj]if\s+(\S)\s*", first, re.IGNORECASE)):
            raise ValueError(f"{label} must start with `pif` and its marker, as in `pif ~`.")
        mark = re.escape(header[1])
        pattern = re.compile(
            rf"(?P<marker> {mark}[^{mark}]+{mark} ) | {_INSTRUCTIONS}", re.X | re.I
        )
        lines: list[list[Instruction]] = []
        for number, line in enumerate(rest, 2):
            if not (tokens := list(pattern.finditer(line))):
                continue
            unknown = [token for token in tokens if token.lastgroup == "unknown"]
            if tokens[0].lastgroup not in ("line", "marker", *["more"][: len(lines)]) or unknown:
                raise ValueError(
                    f"{label}, line {number}: {(unknown or tokens)[0][0]!r} is no instruction that "
                    "can stand there. A line starts with a marker, a line advance such as l1, or &."
                )
            if tokens[0].lastgroup != "more":
                lines.append([])
            lines[-1] += [_instruction(token) for token in tokens if token.lastgroup != "more"]
        return cls(file, lines)

    @property
    def names(self) -> list[str]:
        """The outputs, in lower case."""
        steps = (step for line in self.lines for step in line if step.kind != "marker")
        return [step.text for step in steps if step.text not in ("", "dum")]

    def read(self, text: str) -> dict[str, str]:
        """The text of each output's value. An error completes the sentence "The run ..."."""
        lines, row, found = re.split(r"\r?\n", text), -1, {}
        for steps in self.lines:
            column = 0
            if steps[0].kind == "marker":
                row = self._find(lines, row + 1, steps)
            for step, following in zip(steps, [*steps[1:], None], strict=True):
                if step.kind == "line":
                    row, column = row + step.numbers[0], 0
                    continue
                span = _span(step, following, lines[row], column) if row < len(lines) else None
                if span is None:
                    wanted = repr(step.text) if step.text else "a gap"
                    raise ValueError(f"wrote {self.file} without {wanted} in line {row + 1}")
                column = span[1]
                if step.kind in ("free", "fixed", "semi") and step.text != "dum":
                    found[step.text] = lines[row][slice(*span)].strip()
        return found

    def _find(self, lines: list[str], start: int, steps: list[Instruction]) -> int:
        """The next line that has all the markers with which the `steps` begin."""
        count = next((i for i, step in enumerate(steps) if step.kind != "marker"), len(steps))
        markers = re.compile("".join(f"(?>.*?{re.escape(step.text)})" for step in steps[:count]))
        for row in range(start, len(lines)):
            if markers.match(lines[row]):
                return row
        raise ValueError(f"wrote {self.file} without {steps[0].text!r} after line {start}")


def _span(
    step: Instruction, following: Instruction | None, line: str, column: int
) -> tuple[int, int] | None:
    """What the step passes over or reads in the `line`, from the `column` on."""
    match step.kind:
        case "marker":
            start = line.find(step.text, column)
            return None if start < 0 else (start, start + len(step.text))
        case "space":
            return gap.span() if (gap := _GAP.match(line, column)) else None
        case "tab":
            return column, step.numbers[0]
        case "fixed":
            return step.numbers[0] - 1, step.numbers[1]
        case "semi":
            words = (word.span(1) for word in _WORD.finditer(line, column))
            return next(
                (w for w in words if step.numbers[0] <= w[1] and w[0] < step.numbers[1]), None
            )
    if not (word := _WORD.match(line, column)):
        return None
    # A marker may follow the number at once, as in `12.5%`.
    start, end = word.span(1)
    if following and following.kind == "marker":
        end = min(end, marker if (marker := line.find(following.text, start + 1)) > 0 else end)
    return start, end
