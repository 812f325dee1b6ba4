"""Checks that a model, its measurements and their errors fit together."""

import jax
import numpy as np

from jaxcalib._util.arrays import floats, is_traced, namespace
from jaxcalib._util.columns import with_columns
from jaxcalib._util.modules import with_fields
from jaxcalib._util.names import Names, listed, positions
from jaxcalib.data import Observations, Runs
from jaxcalib.problem.discrepancy import Discrepancy
from jaxcalib.problem.model import NamedOutputs
from jaxcalib.problem.noise import NoiseModel
from jaxcalib.problem.positive import Positive
from jaxcalib.space.box import Box
from jaxcalib.space.prior import as_box

NEEDS_NORMAL_ERRORS = (
    "A discrepancy needs errors that are normal, as they are or in logs, and no detection limits. "
    "Use Normal, LogNormal or Autocorrelated from jc.likelihoods, or leave out the discrepancy."
)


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
    data: Observations,
    model: NamedOutputs,
    noise: NoiseModel | None,
    discrepancy: Discrepancy | None,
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
    if data.censored and discrepancy is not None:
        raise ValueError(NEEDS_NORMAL_ERRORS)
    return data if noise is None or noise.plain else _suited(data, noise)


def _suited(data: Observations, noise: NoiseModel) -> Observations:
    """`data` with the links of its series. What the likelihood cannot have given is refused."""
    if data.cov is not None:
        raise ValueError("cov= states normal errors in full; leave out it or the likelihood.")
    y = floats(data.y).reshape(len(data), -1)
    links = noise.links(floats(data.x), ~namespace(y).isnan(y))
    if is_traced((data, links)):
        return with_fields(data, links=links)
    sd = np.full(y.shape, np.nan) if data.sd is None else floats(data.sd).reshape(y.shape)
    limited, columns = data.side.reshape(y.shape) != 0, noise.columns(y.shape[1])
    for part, own in zip(noise.parts, columns, strict=True):
        part.check(y[:, own], limited[:, own])
        if not part.takes_sd and np.isfinite(sd + y)[:, own].any():
            raise ValueError(
                f"{type(part).__name__} sets the errors by itself, and cannot use the "
                "measurements' own sds. Leave those out, or make them NaN for its outputs."
            )
    if links is not None:
        repeats = (links.previous != np.arange(y.size)) & (links.distance == 0)
        if repeats.any():
            row, column = divmod(int(repeats.argmax()), y.shape[1])
            raise ValueError(
                f"Two measurements of one series lie at the same place (row {row}, output "
                f"{column}), where autocorrelated errors would be equal. Average them; or if they "
                "are separate series, tell them apart by a second control or coordinate, and "
                "give along=."
            )
        with jax.ensure_compile_time_eval():
            links = jax.device_put(links)
    free = (tuple(own.tolist()) for own in columns if data.censored and not limited[:, own].any())
    return with_fields(data, links=links, uncensored=tuple(free))


def lined_up(
    domain: Box,
    data: Observations,
    noise: NoiseModel | None,
    discrepancy: Discrepancy | None,
    runs: Runs | None,
) -> tuple[Observations, NoiseModel | None]:
    """`data` and `noise` in the order of a simulator's outputs, if its `runs` name them."""
    data = check_controls(data, as_box(domain))
    outputs = (runs.columns.y if isinstance(runs, Runs) else None) or data.columns.y
    noise = noise and noise.arranged(outputs)
    data = _reorder_outputs(data, outputs, noise, discrepancy)
    return with_columns(data, data.columns._replace(y=outputs)), noise


def _reorder_outputs(
    data: Observations,
    outputs: Names | None,
    noise: NoiseModel | None,
    discrepancy: Discrepancy | None,
) -> Observations:
    """`data` in the order of `outputs`, unless that leaves a per-output setting ambiguous."""
    arranged = data.arranged(None, outputs)
    outputs, reordered = outputs or data.columns.y, arranged is not data
    settings = [(n.name, n.outputs, n.by_position) for n in _numbers(noise, discrepancy)]
    if noise is not None:
        listed_parts = len(noise.parts) > 1 and noise.outputs is None
        by_position = listed_parts or any(part.by_position for part in noise.parts)
        settings.append(("likelihood", noise.outputs, by_position))
    for name, named, by_position in settings:
        if named is not None and outputs is None and len(named) > 1:
            raise ValueError(f"{name} has names, but the outputs have none. Give it as a list.")
        if (reordered and by_position) or positions(named, outputs, name) is not None:
            raise ValueError(
                f"It is not clear which output each {name} is for, since the outputs come in "
                f"two orders. Give both y and {name} in the model's order, such as "
                f"{listed(outputs or ())}."
            )
    if reordered and discrepancy is not None and discrepancy.coordinates is not None:
        raise ValueError(
            "It is not clear which output each of the output_coordinates is for. Give y in the "
            f"model's order: {listed(outputs or ())}."
        )
    return arranged


def _numbers(noise: NoiseModel | None, discrepancy: Discrepancy | None) -> list[Positive]:
    size = [discrepancy.sd] if discrepancy is not None and discrepancy.sd is not None else []
    return [*(noise.numbers if noise else ()), *size]
