"""Runs that are under way or have failed, and how proposals keep away from the failed ones."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcalib._util.arrays import floats, leaf, table
from jaxcalib.data import Runs
from jaxcalib.surrogate.surrogate import Surrogate
from jaxcalib.surrogate.training import TrainingSet, capacity_for

Rows = tuple[Float[Array, "C d"], Float[Array, "C p"]]
Inputs = tuple[np.ndarray, np.ndarray]


def inputs_of(runs: Any, name: str, surrogate: Surrogate) -> Inputs:
    """The checked `(x, theta)` of pending or failed runs."""
    d, p = len(surrogate.domain), len(surrogate.parameters)
    if runs is None:
        return np.zeros((0, d)), np.zeros((0, p))
    controls, parameters = surrogate.domain.names, surrogate.parameters.names
    runs = runs.arranged(controls, parameters) if isinstance(runs, Runs) else runs
    x, theta = (runs.x, runs.theta) if isinstance(runs, Runs) else runs
    theta = floats(table(theta, f"{name}'s theta", parameters))
    x = floats(table(np.zeros((len(theta), 0)) if x is None else x, f"{name}'s x", controls))
    if len(x) != len(theta):
        raise ValueError(f"{name} has x of shape {x.shape} and theta of shape {theta.shape}.")
    return x, theta


def failure_table(x: np.ndarray, theta: np.ndarray, surrogate: Surrogate) -> TrainingSet:
    """Failed runs, padded like the surrogate's own so that a first failure recompiles nothing."""
    own = surrogate.training
    size = max(len(own.mask), capacity_for(len(x)))

    def padded(part: np.ndarray, filler: Array) -> Array:
        return leaf(np.concatenate([part, np.repeat(floats(filler)[:1], size - len(part), axis=0)]))

    nothing, mask = leaf(np.zeros((size, 0))), leaf(np.arange(size) < len(x))
    return TrainingSet(padded(x, own.x), padded(theta, own.theta), nothing, mask)


def likely_to_fail(surrogate: Surrogate, failed: TrainingSet, rows: Rows) -> Array:
    """Whether failed runs outweigh finished ones near each row, as they do at their own."""
    inputs = surrogate.inputs

    def nearness(runs: TrainingSet) -> Array:
        offsets = inputs.unit(*rows)[:, None] - inputs.unit(runs.x, runs.theta)[None]
        return ((offsets**2).sum(axis=2) + 1e-30) ** -3 @ runs.mask

    return jax.lax.cond(
        failed.mask.any(),
        lambda: nearness(failed) > nearness(surrogate.training),
        lambda: jnp.zeros(len(rows[0]), bool),
    )


def best_row(
    surrogate: Surrogate, failed: TrainingSet, rows: Rows, merit: Float[Array, " C"]
) -> tuple[Float[Array, " d"], Float[Array, " p"]]:
    """The row of highest `merit` among those that should not fail."""
    merit = jnp.clip(jnp.nan_to_num(merit, nan=-1e200), -1e200, 1e200)
    best = jnp.where(likely_to_fail(surrogate, failed, rows), -1e300, merit).argmax()
    return rows[0][best], rows[1][best]
