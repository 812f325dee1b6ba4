"""Decide how the outputs are shared out among processes, and find each one's hyperparameters."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcalib._util.arrays import is_traced, leaf
from jaxcalib._util.mapping import one_by_one
from jaxcalib.surrogate.frame import Frame
from jaxcalib.surrogate.hyperparameters import fit_hyperparameters
from jaxcalib.surrogate.outputs import (
    FEW_OUTPUTS,
    MAX_COMPONENTS,
    Components,
    Outputs,
    SharedKernel,
    count_components,
)
from jaxcalib.surrogate.process import Process, Sites, sites_of
from jaxcalib.surrogate.table import Table

# The starts of a full search. A refit with fewer keeps the earlier fit's sharing of the outputs.
STARTS = 12
# A shared kernel is fitted to so many principal components; later ones hardly move it.
_LEADING = 8
# So many of those, the worst predicted, try a kernel of their own, from so many starts.
_TRIED, _TRIAL_STARTS = 3, 2
# Their own kernels must cut their leave-one-out error by this factor. Tuning a kernel to one
# component lowers that error by up to a third even where fresh runs are predicted no better.
_WORTHWHILE = 1.6
# Each process keeps a square matrix of its runs. Together they may hold so many numbers: 0.5 GB.
_ROOM = 2**26


class Settings(NamedTuple):
    """All that a search settles: with the runs, it determines a surrogate."""

    frame: Frame
    outputs: Outputs
    rates: Float[Array, "G D"]
    nugget: Float[Array, " G"]


def search(
    key: PRNGKeyArray, frame: Frame, table: Table, starts: int, previous: Settings | None
) -> Settings:
    """The settings for the runs in `table`; one start of each search is the `previous` ones.

    Many outputs share one kernel, unless the runs show that kernels of their own predict the
    principal components far better. Under `jit` they always share it, as do any outputs of so many
    runs that processes of their own would not fit in memory.
    """
    was_shared = previous is not None and isinstance(previous.outputs, SharedKernel)
    decided = previous is not None and starts < STARTS
    room = max(_ROOM // len(table.y) ** 2, 1)
    if table.y.shape[1] > min(FEW_OUTPUTS, room) and (was_shared or not decided):
        frame, outputs, sites, leading = _leading(frame, table)
        first = _first(frame, 1, previous if was_shared else None)
        rates, nugget, errors = _shared(key, frame, sites, leading, first, np.int64(starts))
        settled = decided or is_traced(errors)
        settled = settled or (
            room < MAX_COMPONENTS and count_components(table.y, table.mask) > room
        )
        if settled or not _own_kernels_win(key, frame, sites, leading, (rates, nugget), errors):
            return Settings(frame, outputs, rates, nugget)
    count, previous = count_components(table.y, table.mask), None if was_shared else previous
    if previous is not None and count < table.y.shape[1]:
        # Each new number of components recompiles everything, so change it seldom.
        before = len(previous.nugget)
        count = before if count <= before else min(count + 2, table.y.shape[1], table.size)
    return _by_component(key, frame, table, _first(frame, count, previous), np.int64(starts))


def _first(frame: Frame, count: int, previous: Settings | None) -> tuple[Array, Array]:
    """Where the first search of each of `count` processes starts."""
    if previous is not None and len(previous.nugget) == count:
        return previous.rates, previous.nugget
    inputs = len(frame.domain) + len(frame.parameters)
    return leaf(np.full((count, inputs), 2 / np.sqrt(inputs))), leaf([1e-4] * count)


def _prepared(frame: Frame, table: Table, count: int) -> tuple[Frame, Components, Sites, Array]:
    frame = frame.adapted(table.x, table.theta, table.mask)
    outputs = Components.of(table.y, table.mask, count)
    return frame, outputs, *jax.lax.stop_gradient((sites_of(frame, table), outputs.reduce(table.y)))


@jax.jit
def _by_component(
    key: PRNGKeyArray, frame: Frame, table: Table, first: tuple[Array, Array], starts: Array
) -> Settings:
    frame, outputs, sites, components = _prepared(frame, table, len(first[1]))
    held = jax.lax.stop_gradient(frame)
    rates, nugget = one_by_one(
        lambda own: fit_hyperparameters(key, held, sites, own[0], own[1], starts),
        (components, first),
    )
    return Settings(frame, outputs, rates, nugget)


@jax.jit
def _leading(frame: Frame, table: Table) -> tuple[Frame, SharedKernel, Sites, Float[Array, "M k"]]:
    frame, outputs, sites, components = _prepared(frame, table, _LEADING)
    return frame, SharedKernel.of(outputs.centre, outputs.scale), sites, components.T


@jax.jit
def _shared(
    key: PRNGKeyArray,
    frame: Frame,
    sites: Sites,
    y: Float[Array, "M k"],
    first: tuple[Array, Array],
    starts: Array,
) -> tuple[Float[Array, "1 D"], Float[Array, " 1"], Float[Array, " k"]]:
    """The rates and nugget of one kernel for `y`, and each column's squared leave-one-out error."""
    frame, start = jax.lax.stop_gradient((frame, (first[0][0], first[1][0])))
    rates, nugget = fit_hyperparameters(key, frame, sites, y, start, starts)
    errors = Process.condition(frame, sites, y, rates, nugget).solved.errors
    return rates[None], nugget[None], (errors**2).sum(axis=0)


def _own_kernels_win(
    key: PRNGKeyArray,
    frame: Frame,
    sites: Sites,
    leading: Float[Array, "M k"],
    shared: tuple[Array, Array],
    shared_errors: Float[Array, " k"],
) -> bool:
    """Whether the components that the `shared` kernel predicts worst do far better alone."""
    errors = np.asarray(shared_errors)
    worst = np.argsort(-errors)[:_TRIED]
    allowed = errors[worst].sum() / _WORTHWHILE**2
    for column in worst:
        # Columns of zeros leave the fit as it is, and the same shape needs no new compilation.
        alone = leaf(np.asarray(leading) * (np.arange(len(errors)) == column))
        allowed -= np.sum(
            np.asarray(_shared(key, frame, sites, alone, shared, np.int64(_TRIAL_STARTS))[2])
        )
        if not allowed > 0:
            return False
    return True
