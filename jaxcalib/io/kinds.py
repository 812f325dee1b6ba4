"""How one kind of object is described for storage."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcalib._util.result import Kind, attributes


class Code(NamedTuple):
    """A user's own `value`, which if it is code is not stored, but given to `load` as `role=`.

    If it is `optional`, the object can be rebuilt without it.
    """

    role: str
    value: Any
    optional: bool = False


def plain(cls: type, *names: str) -> Kind:
    """A kind that is rebuilt from its own attributes."""
    return Kind(cls, attributes(*names), cls)


def of_arrays(cls: type, *names: str) -> Kind:
    """A kind whose fields are all NumPy arrays, even those that hold one number."""
    return Kind(cls, attributes(*names), lambda **own: cls(**jax.tree.map(np.asarray, own)))
