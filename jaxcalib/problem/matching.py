"""Pair the outputs of a model with their measurements and their errors."""

from typing import Any

from jaxcalib._util.columns import with_columns
from jaxcalib._util.names import Names, listed, positions
from jaxcalib.data import Observations, Runs
from jaxcalib.problem.discrepancy import Discrepancy
from jaxcalib.problem.noise import Noise
from jaxcalib.space.box import Box
from jaxcalib.space.prior import as_box


def outputs_in_order(
    data: Observations, outputs: Names | None, noise: Noise | None, discrepancy: Discrepancy | None
) -> Observations:
    """`data` in the order of the model's `outputs`, if whatever else is by output is certain."""
    arranged = data.arranged(None, outputs)
    outputs = outputs or data.columns.y
    for part in filter(None, [noise, None if discrepancy is None else discrepancy.sd]):
        if part.outputs is not None and outputs is None and len(part.outputs) > 1:
            raise ValueError(
                f"{part.name} has names, but the outputs have none. Give it as a list."
            )
        moved = part.by_position and arranged is not data
        if moved or positions(part.outputs, outputs, part.name) is not None:
            raise ValueError(
                f"It is not clear which output each {part.name} is for, since the outputs come in "
                f"two orders. Give both y and {part.name} in the model's order, such as "
                f"{listed(outputs or ())}."
            )
    if arranged is not data and discrepancy is not None and discrepancy.coordinates is not None:
        raise ValueError(
            "It is not clear which output each of the output_coordinates is for. Give y in the "
            f"model's order: {listed(outputs or ())}."
        )
    return arranged


def lined_up(
    domain: Box,
    data: Observations,
    noise_sd: Any,
    discrepancy: Discrepancy | None,
    runs: Runs | None,
) -> tuple[Observations, Any]:
    """`data` and `noise_sd` for a simulator, whose outputs are in the order of its named `runs`."""
    if not isinstance(data, Observations):
        raise TypeError(f"Expected jc.Observations(x, y); got {type(data).__name__}.")
    outputs = (runs.columns.y if isinstance(runs, Runs) else None) or data.columns.y
    noise = None if noise_sd is None else Noise(noise_sd).arranged(outputs)
    data = outputs_in_order(data.arranged(as_box(domain).names), outputs, noise, discrepancy)
    noise_sd = noise_sd if noise is None or noise.outputs is None else noise.given
    return with_columns(data, data.columns._replace(y=outputs)), noise_sd
