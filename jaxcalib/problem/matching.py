"""Checks that a model, its measurements and their errors fit together."""

from typing import Any

import numpy as np

from jaxcalib._util.arrays import is_traced
from jaxcalib._util.columns import with_columns
from jaxcalib._util.names import Names, listed, positions
from jaxcalib.data import Observations, Runs
from jaxcalib.problem.discrepancy import Discrepancy
from jaxcalib.problem.model import NamedOutputs
from jaxcalib.problem.noise import Noise
from jaxcalib.space.box import Box
from jaxcalib.space.prior import as_box


def check_names(kind: str, expected: tuple[str, ...], given: tuple[str, ...]) -> None:
    """Refuse variables that are not those expected, in that order."""
    if expected != given:
        raise ValueError(f"Expected the {kind} {expected}, in that order; got {given}.")


def check_controls(data: Observations, domain: Box | None) -> Observations:
    """`data` with its controls in the order of the `domain`."""
    if not isinstance(data, Observations):
        raise TypeError(f"Expected jc.Observations(x, y); got {type(data).__name__}.")
    return data.arranged(None if domain is None else domain.names)


def check_outputs(
    data: Observations, model: NamedOutputs, noise: Noise | None, discrepancy: Discrepancy | None
) -> Observations:
    """`data` in the order of the `model`'s outputs. Each must have its shape and a known error."""
    if not model.ordered and data.columns.y is None and len(model.names or ()) > 1:
        raise ValueError(
            f"The model names its outputs {listed(model.names or ())}, but y has no names. "
            "Give y by name too, or return an array."
        )
    data = _reorder_outputs(data, model.names, noise, discrepancy)
    if np.prod(shape := model.outputs.shape) != data.y.size:
        raise ValueError(f"y has shape {data.y.shape}, but the model gives shape {shape}.")
    lacks_sd = data.sd is None or (not is_traced(data.sd) and np.isnan(np.asarray(data.sd)).any())
    if noise is None and data.cov is None and lacks_sd:
        raise ValueError(
            "The measurement error is missing: give Problem(..., noise_sd=...), or an sd for "
            "every measurement with Observations(..., sd=...)."
        )
    return data


def lined_up(
    domain: Box,
    data: Observations,
    noise_sd: Any,
    discrepancy: Discrepancy | None,
    runs: Runs | None,
) -> tuple[Observations, Any]:
    """`data` and `noise_sd` in the order of a simulator's outputs, if its `runs` name them."""
    data = check_controls(data, as_box(domain))
    outputs = (runs.columns.y if isinstance(runs, Runs) else None) or data.columns.y
    noise = None if noise_sd is None else Noise(noise_sd).arranged(outputs)
    data = _reorder_outputs(data, outputs, noise, discrepancy)
    noise_sd = noise_sd if noise is None or noise.outputs is None else noise.given
    return with_columns(data, data.columns._replace(y=outputs)), noise_sd


def _reorder_outputs(
    data: Observations, outputs: Names | None, noise: Noise | None, discrepancy: Discrepancy | None
) -> Observations:
    """`data` in the order of `outputs`, unless that leaves a per-output setting ambiguous."""
    arranged = data.arranged(None, outputs)
    outputs, reordered = outputs or data.columns.y, arranged is not data
    for sd in filter(None, [noise, None if discrepancy is None else discrepancy.sd]):
        if sd.outputs is not None and outputs is None and len(sd.outputs) > 1:
            raise ValueError(f"{sd.name} has names, but the outputs have none. Give it as a list.")
        ambiguous = reordered and _differs_by_position(sd)
        if ambiguous or positions(sd.outputs, outputs, sd.name) is not None:
            raise ValueError(
                f"It is not clear which output each {sd.name} is for, since the outputs come in "
                f"two orders. Give both y and {sd.name} in the model's order, such as "
                f"{listed(outputs or ())}."
            )
    if reordered and discrepancy is not None and discrepancy.coordinates is not None:
        raise ValueError(
            "It is not clear which output each of the output_coordinates is for. Give y in the "
            f"model's order: {listed(outputs or ())}."
        )
    return arranged


def _differs_by_position(noise: Noise) -> bool:
    """Whether outputs may differ in their noise, and are told apart by position alone."""
    if noise.outputs is not None or len(noise.entries) > 1:
        return noise.outputs is None
    sd: Any = noise.entries[0]
    return noise.constant and sd.size > 1 and (is_traced(sd) or bool(np.ptp(np.asarray(sd))))
