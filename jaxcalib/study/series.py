"""Find the series in a study's measurements: along its outputs, or along one of its controls."""

import re
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from jaxcalib.problem.series import link
from jaxcalib.study.field import Output
from jaxcalib.study.spec import Spec

# A series that the study does not declare needs this many measurements to show its correlation.
SHORTEST = 8
_NUMBER = re.compile(r"\d+(?:\.\d+)?(?:e[+-]?\d+)?")
# An unknown length runs from this share of a short step, where errors are independent, to this
# multiple of the whole series.
_OF_A_STEP, _OF_THE_SPAN = 0.2, 2.0
# "Short" is this quantile of the steps.
_SHORT = 0.1


def _coordinates(spec: Spec, outputs: list[Output], columns: np.ndarray) -> np.ndarray:
    """Where each output lies: on its axis, as declared, by the numbers in its name, or in order.

    A name may hold several numbers, as in `well2_day15`; there is then a column for each. Series
    have a second column that tells them apart.
    """
    if outputs[columns[0]].at is not None:
        names, places, _ = zip(*(outputs[column] for column in columns), strict=True)
        return np.column_stack([places, np.unique(names, return_inverse=True)[1]])
    if (given := spec.field.output_coordinates) is not None:
        if len(given) != len(outputs):
            raise ValueError(
                f"[field] output_coordinates has {len(given)} entries, but there are "
                f"{len(outputs)} outputs."
            )
        return np.array(given)[columns, None]
    numbers = [tuple(map(float, _NUMBER.findall(outputs[column].name))) for column in columns]
    if len(set(map(len, numbers))) == 1 and len(set(numbers)) == len(numbers):
        return np.array(numbers)
    return np.arange(len(columns), dtype=float)[:, None]


def _longest(
    points: Float[np.ndarray, "n k"], seen: Bool[np.ndarray, "n c"], axes: Any, shortest: int
) -> tuple[int, tuple[float, float]] | None:
    """The axis along which the series are longest, and the range of their correlation's length."""
    found = []
    for axis in axes:
        previous, distance = link(points, axis, seen)
        steps = distance[previous != np.arange(len(points))[:, None]]
        series = seen.sum() - len(steps)
        if len(steps) and steps.all() and seen.sum() >= shortest * series:
            span = _OF_THE_SPAN * np.ptp(points[:, axis])
            found.append((series, axis, (_OF_A_STEP * np.quantile(steps, _SHORT), span)))
    return min(found)[1:] if found else None


def find_series(
    spec: Spec,
    outputs: list[Output],
    columns: np.ndarray,
    x: Float[np.ndarray, "n d"],
    seen: Bool[np.ndarray, "n c"],
    shortest: int,
) -> tuple[dict[str, Any], tuple[float, float]] | None:
    """The arguments of `Autocorrelated` that place these `columns`, and the range of its length.

    `None` if they form no series of `shortest` measurements, or one is measured twice at a place.
    """
    controls, along = spec.varying("controls"), spec.field.along
    if along is None and len(columns) >= shortest:
        points = _coordinates(spec, outputs, columns)
        varying = 1 if outputs[columns[0]].at is not None else points.shape[1]
        if found := _longest(points, seen.T, range(varying), shortest):
            return {"coordinates": points, "along": found[0]}, found[1]
    ordered = [index for index, name in enumerate(controls) if name not in spec.levels]
    axes = ordered if along is None else [controls.index(along)]
    found = _longest(x, seen, axes, shortest)
    return found and ({"along": found[0]}, found[1])
