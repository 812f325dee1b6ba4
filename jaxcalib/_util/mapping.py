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
# A gradient keeps up to about this many arrays as large as a block's largest intermediate.
_COPIES = 12
# The elements in that intermediate: 8 MB fit a CPU's cache, and on a GPU all copies fit 512 MB.
_CPU_BLOCK, _ACCELERATOR_BLOCK = 2**20, 2**26 // _COPIES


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


def _sharded_vmap(fn: Callable[[Any], Any], rows: Any) -> Any:
    """`vmap`, with each device taking its share of the rows."""
    if lanes() == 1:
        return jax.vmap(fn)(rows)
    rows = jax.lax.with_sharding_constraint(rows, jax.P(_AXIS))
    # Without the mesh, any maps inside `fn` stay on their own device.
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        results = jax.vmap(fn)(rows)
    results = jax.lax.with_sharding_constraint(results, jax.P(_AXIS))
    return jax.lax.with_sharding_constraint(results, jax.P())


def _in_blocks(fn: Callable[[Any], Any], rows: Any, most: int) -> Any:
    """Map in equal blocks, of at `most` this many rows a device, so that `fn` compiles once."""
    count = len(jax.tree.leaves(rows)[0])
    blocks = -(-count // (most * lanes()))
    if blocks <= 1 and not count % lanes():
        return _sharded_vmap(fn, rows)
    size = lanes() * -(-count // (blocks * lanes()))

    def split(array: Array) -> Array:
        repeats = jnp.broadcast_to(array[-1:], (blocks * size - count, *array.shape[1:]))
        return jnp.concatenate([array, repeats]).reshape(blocks, size, *array.shape[1:])

    stacked = jax.lax.map(jax.checkpoint(partial(_sharded_vmap, fn)), jax.tree.map(split, rows))
    return jax.tree.map(lambda a: a.reshape(blocks * size, *a.shape[2:])[:count], stacked)


def blocked(fn: Callable[[Any], Any], rows: Any, row_size: int, shared: int = 0) -> Any:
    """Map `fn` over the leading axis of `rows`, a block at a time.

    `row_size` is the number of elements in the largest intermediate array for one row. A block may
    grow to `shared` elements, the size of what every block must read anyway. The gradient
    recomputes each block instead of storing it.
    """
    capacity = _CPU_BLOCK if jax.default_backend() == "cpu" else _ACCELERATOR_BLOCK
    return _in_blocks(fn, rows, max(1, max(capacity, shared) // max(row_size, 1)))


def one_by_one(fn: Callable[[Any], Any], rows: Any) -> Any:
    """Map `fn` over a few long jobs, such as chains: one at a time on each device."""
    if lanes() == 1 or len(jax.tree.leaves(rows)[0]) == 1:
        return jax.lax.map(fn, rows)
    return _in_blocks(fn, rows, 1)
