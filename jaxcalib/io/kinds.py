"""How one kind of object is described for storage."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcalib.arrays import leaf


class Code(NamedTuple):
    """A user's own `value`, which if it is code is not stored, but given to `load` as `role=`.

    If it is `optional`, the object can be rebuilt without it.
    """

    role: str
    value: Any
    optional: bool = False


class Kind(NamedTuple):
    """A class, the fields that are stored of it, and the function of those that rebuilds it."""

    cls: type
    fields: Callable[[Any], dict[str, Any]]
    build: Callable[..., Any]


def attributes(*names: str) -> Callable[[Any], dict[str, Any]]:
    """What reads these attributes of an object."""
    return lambda value: {name: getattr(value, name) for name in names}


def plain(cls: type, *names: str) -> Kind:
    """A kind that is rebuilt from its own attributes."""
    return Kind(cls, attributes(*names), cls)


def of_arrays(cls: type, *names: str) -> Kind:
    """A kind whose fields are all NumPy arrays, even those that hold one number."""
    return Kind(cls, attributes(*names), lambda **own: cls(**jax.tree.map(np.asarray, own)))


def with_leaves(cls: type, *names: str) -> Callable[..., Any]:
    """What builds `cls`, with these fields as JAX arrays."""
    return lambda **fields: cls(**(fields | {name: leaf(fields[name]) for name in names}))
