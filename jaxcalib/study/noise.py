"""A study's measurement errors: which outputs share an unknown sd, and what its prior is."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
lazy import numpyro.distributions as dist

from jaxcalib._util.text import suggestion
from jaxcalib.study.field import Output
from jaxcalib.study.spec import Spec
from jaxcalib.tables.headings import match

# Up to this many outputs that are measured more than once each have an sd of their own.
_FEW = 6
# Outputs whose sizes lie this many decades apart are different quantities, whatever their names:
# among a few, and in a longer series, which may pass through zero.
_APART, _APART_IN_A_SERIES = 2.0, 3.0
# An output below this share of the largest is a rounded zero, and says nothing of its size.
_ZERO = 1e-13
# Fewer measurements than this have no useful spread, so their size is used.
_FEWEST = 3
# An unknown sd is log-uniform between these multiples of the measurements' spread.
_LEAST_SD, _MOST_SD = 1e-4, 3.0

# Measurements, `[rows, outputs]`.
Measured = np.ndarray


@cache
def name_stem(name: str) -> str:
    """The name without its numbers."""
    return re.sub(r"[\d.+-]+(e[+-]?\d+)?", "", name)


def _keys(key: str, table: dict[str, Any], outputs: list[Output]) -> list[str | None]:
    """The entry of a table that is about each output: by its name, its group or its name's stem.

    So `level` stands for `level_1`, `level_2` and so on.
    """
    words, distinct = list(table), dict.fromkeys((each.name, each.group) for each in outputs)
    own = {name: words[i] for name, (i, *_) in match(words, {name for name, _ in distinct}).items()}
    stems = {name: name_stem(name).strip("_ ") for name, _ in distinct}
    groups = {group for name, group in distinct if group not in stems}
    if others := sorted(set(words) - {*own.values(), *stems.values(), *groups}):
        raise ValueError(
            f"[field] {key}: {others[0]!r} is no output; {suggestion(others[0], stems)}"
        )
    keys = {
        (name, group): own.get(name)
        or (group if group in groups and group in table else stems[name])
        for name, group in distinct
    }
    return [keys[each.name, each.group] for each in outputs]


def _by_output(key: str, given: Any, outputs: list[Output]) -> list[Any]:
    """A setting for each output."""
    if not isinstance(given, dict):
        return [given] * len(outputs)
    return list(map(given.get, _keys(key, given, outputs)))


def kinds(spec: Spec, outputs: list[Output]) -> list[str | None]:
    """What `errors` says of each output."""
    return _by_output("errors", spec.field.errors, outputs)


def limits(spec: Spec, outputs: list[Output]) -> list[list[float | None]]:
    """What `below` and `above` say of each output."""
    return [_by_output(key, getattr(spec.field, key), outputs) for key in ("below", "above")]


def entries(spec: Spec, outputs: list[Output]) -> list[Any]:
    """What `noise_sd` says of each output."""
    given = _by_output("noise_sd", spec.field.noise_sd, outputs)
    if isinstance(spec.field.noise_sd, dict):
        for (name, *_), entry, kind in zip(outputs, given, kinds(spec, outputs), strict=True):
            if entry is None and kind is None:
                raise ValueError(f"[field] noise_sd needs an entry for {name!r} too.")
    return given


def _spread(y: Measured) -> float:
    y = y[np.isfinite(y)]
    return float((y.std() if len(y) >= _FEWEST else 0) or np.abs(y).max(initial=0) or 1.0)


def _series(spec: Spec, outputs: list[Output], rows: int) -> list[np.ndarray]:
    """The columns of each group, or of outputs whose names differ only in their numbers."""
    stems: dict[Any, list[int]] = {}
    table = spec.field.noise_sd if isinstance(spec.field.noise_sd, dict) else {}
    settings = entries(spec, outputs), kinds(spec, outputs), *limits(spec, outputs)
    rows_of_settings = zip(outputs, _keys("noise_sd", table, outputs), *settings, strict=True)
    for column, (output, key, *setting) in enumerate(rows_of_settings):
        stem = "" if spec.field.output_coordinates and not table else name_stem(output.name)
        named = key in table and key != stem.strip("_ ")
        label = key if named or output.name in table else output.group or stem
        stems.setdefault((label, output.at is None, *setting), []).append(column)
    whole = (rows == 1 or len(cs) > _FEW or outputs[cs[0]].group for cs in stems.values())
    parts = ([cs] if w else [[c] for c in cs] for cs, w in zip(stems.values(), whole, strict=True))
    return [np.array(columns) for part in parts for columns in part]


def _by_size(y: Measured) -> np.ndarray:
    """For each output of a series, a number that those of like size share."""
    size = np.abs(np.nan_to_num(y)).max(axis=0)
    known = size > _ZERO * size.max()
    typical = np.quantile(size[known], 0.5, method="lower") if known.any() else 1.0
    decades = np.log10(np.where(known, size, typical))
    ordered = np.sort(decades)
    gap = _APART if len(size) <= _FEW else _APART_IN_A_SERIES
    return np.searchsorted(ordered[1:][np.diff(ordered) > gap], decades, side="right")


def _groups(spec: Spec, outputs: list[Output], y: Measured) -> list[tuple[np.ndarray, float]]:
    """The columns that share an sd, in order, each with the spread of their whole series."""
    groups = []
    for columns in _series(spec, outputs, len(y)):
        sizes = np.zeros(len(columns)) if outputs[columns[0]].group else _by_size(y[:, columns])
        spread = _spread(y[:, columns])
        groups += [(columns[sizes == size], spread) for size in np.unique(sizes)]
    return sorted(groups, key=lambda group: group[0][0])


def unknown_sds(spec: Spec, outputs: list[Output], y: Measured) -> Iterator[tuple[np.ndarray, Any]]:
    """The columns of each group of outputs that share an sd, and its prior if it is unknown."""
    for columns, widest in _groups(spec, outputs, y):
        spread = _spread(y[:, columns])
        yield columns, dist.LogUniform(_LEAST_SD * spread, _MOST_SD * max(spread, widest))


def misfit_sd(spec: Spec, outputs: list[Output], y: Measured, given: Measured) -> Measured:
    """What divides each error in a robust cost, if `given` holds each measurement's sd or NaN.

    If no sd is known, quantities of different kinds count in units of their spread.
    """
    if others := set(kinds(spec, outputs)) - {None, "normal", "autocorrelated"}:
        raise ValueError(
            f"A robust cost is a sum of squares, which does not suit {min(others)} errors. Have "  # type: ignore[type-var]
            "the simulator compute the cost and name it in [robust] cost, or leave out errors."
        )
    stated = [np.nan if entry in (None, "unknown") else entry for entry in entries(spec, outputs)]
    sd, measured = np.where(np.isnan(given), stated, given), np.isfinite(y)
    unknown = np.isnan(sd) & measured
    if not unknown.any():
        return np.where(measured, sd, 1.0)
    groups, sd = [columns for columns, _ in _groups(spec, outputs, y)], np.ones(y.shape)
    mixed = (measured & ~unknown).any()
    if len(groups) == 1 and not mixed:
        return sd
    for columns in groups:
        sd[:, columns] = _spread(y[:, columns])
        if unknown[:, columns].any() and (mixed or measured[:, columns].sum() < _FEWEST):
            raise ValueError(
                "A robust cost weighs each measurement by its sd, and nothing shows how to weigh "
                f"{outputs[columns[0]].name!r} against the others. Give each output a number in "
                "[field] noise_sd: its error, or the error that you would accept."
            )
    return sd
