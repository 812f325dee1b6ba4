"""Map a function over many rows: in flat memory, and on several devices if asked."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

_AXIS = "jaxcalib"
# A gradient keeps up to about so many arrays of the size of a block's largest intermediate.
_COPIES = 12
# How many numbers that intermediate may hold: 8 MB for a CPU's cache, and for a GPU as many as keep
# all the copies within 512 MB.
_CPU_ROOM, _ACCELERATOR_ROOM = 2**20, 2**26 // _COPIES


@contextmanager
def sharded(devices: Sequence[Any] | None = None) -> Iterator[None]:
    """Within this block, share draws, chains and restarts among the `devices`; by default, all.

    Enter it outside any `jit`. The random numbers are those of one device.

    >>> with jc.sharded():
    ...     round(float(jc.implausibility(problem, data, [2.0])), 1)
    5.0
    """
    with jax.set_mesh(jax.sharding.Mesh(np.array(devices or jax.devices()), (_AXIS,))):
        yield


def lanes() -> int:
    """How many devices are free to share rows here: 1 inside a map that already uses them."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.shape[_AXIS] if _AXIS in mesh.auto_axes else 1


def _side_by_side(fn: Callable[[Any], Any], rows: Any) -> Any:
    """`vmap`, with each device taking its share of the rows."""
    if lanes() == 1:
        return jax.vmap(fn)(rows)
    rows = jax.lax.with_sharding_constraint(rows, jax.P(_AXIS))
    # Without the mesh, any maps inside `fn` stay on their own device.
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        found = jax.vmap(fn)(rows)
    found = jax.lax.with_sharding_constraint(found, jax.P(_AXIS))
    return jax.lax.with_sharding_constraint(found, jax.P())


def _in_blocks(fn: Callable[[Any], Any], rows: Any, most: int) -> Any:
    """Map in equal blocks of at `most` so many rows a device, so that `fn` is compiled once."""
    count = len(jax.tree.leaves(rows)[0])
    blocks = -(-count // (most * lanes()))
    if blocks <= 1 and not count % lanes():
        return _side_by_side(fn, rows)
    size = lanes() * -(-count // (blocks * lanes()))

    def split(array: Array) -> Array:
        repeats = jnp.broadcast_to(array[-1:], (blocks * size - count, *array.shape[1:]))
        return jnp.concatenate([array, repeats]).reshape(blocks, size, *array.shape[1:])

    stacked = jax.lax.map(jax.checkpoint(partial(_side_by_side, fn)), jax.tree.map(split, rows))
    return jax.tree.map(lambda a: a.reshape(blocks * size, *a.shape[2:])[:count], stacked)


def blocked(fn: Callable[[Any], Any], rows: Any, cost: int, shared: int = 0) -> Any:
    """Map `fn` over the leading axis of `rows`, a block at a time.

    `cost` is how many numbers the largest intermediate of one row holds. If each block reads so
    many `shared` numbers, it may hold as many itself. The gradient recomputes each block instead
    of storing it.
    """
    room = _CPU_ROOM if jax.default_backend() == "cpu" else _ACCELERATOR_ROOM
    return _in_blocks(fn, rows, max(1, max(room, shared) // max(cost, 1)))


def one_by_one(fn: Callable[[Any], Any], rows: Any) -> Any:
    """Map `fn` over a few long jobs, such as chains: one at a time on each device."""
    if lanes() == 1 or len(jax.tree.leaves(rows)[0]) == 1:
        return jax.lax.map(fn, rows)
    return _in_blocks(fn, rows, 1)
