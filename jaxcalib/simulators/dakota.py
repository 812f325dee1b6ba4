"""Dakota's files for an analysis driver: the parameters that it reads, the results it writes."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from jaxcalib.simulators.numerals import is_numeral

PARAMETERS, RESULTS = "params.in", "results.out"


def parameters_file(
    inputs: Mapping[str, Any], outputs: Sequence[str], number: int, aprepro: bool
) -> str:
    """The file of the run with this `number`. It asks for each output's value alone."""
    continuous = [name for name, value in inputs.items() if isinstance(value, float)]
    sections = [
        ("variables", "VARS", list(inputs.items())),
        ("functions", "FNS", [(f"ASV_{i}:{name}", 1) for i, name in enumerate(outputs, 1)]),
        (
            "derivative_variables",
            "DER_VARS",
            [(f"DVV_{i}:{name}", i) for i, name in enumerate(continuous, 1)],
        ),
        ("analysis_components", "AN_COMPS", []),
    ]
    rows: list[tuple[str, Any]] = []
    for standard, other, entries in sections:
        rows += [(f"DAKOTA_{other}" if aprepro else standard, len(entries)), *entries]
    rows.append(("DAKOTA_EVAL_ID" if aprepro else "eval_id", number))
    rows.append(("DAKOTA_METADATA" if aprepro else "metadata", 0))

    def line(label: str, value: Any) -> str:
        text = f"{value:.16e}" if isinstance(value, float) else str(value)
        if aprepro:
            text = f'"{text}"' if isinstance(value, str) else text
            return f"{'':20}{{ {label:<15} = {text:>23} }}\n"
        return f"{text:>43} {label}\n"

    return "".join(line(*row) for row in rows)


def read_results(text: str, outputs: Sequence[str]) -> list[str]:
    """The text of each output's value: by label if the labels are the outputs, else in order."""
    if text.lstrip().lower().startswith("fail"):
        raise ValueError("reported a failure in its results file")
    words = re.sub(r"\[.*", "", text, flags=re.DOTALL).split()  # Gradients come last.
    values = [word for word in words if is_numeral(word)]
    labels = [word for word in words if not is_numeral(word)]
    if words and not is_numeral(words[0]):
        raise ValueError(f"wrote {words[0]!r:.40} where its results file must start with a value")
    if sorted(labels) == sorted(outputs) and words[1::2] == labels:
        return [values[labels.index(name)] for name in outputs]
    return values
