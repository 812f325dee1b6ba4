"""Carry a user's callable through `jit`: its numbers as leaves, the rest as structure."""

from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxcalib.arrays import leaf


class _Same:
    """Holds an unhashable object, and is equal only for that very object."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


def _hashable(value: Any) -> Any:
    try:
        hash(value)
    except TypeError:
        return _Same(value)
    return value


class Carried(eqx.Module):
    """Any function or pytree, as a pytree of arrays alone.

    Gradients reach its arrays and floats, and new values of them do not recompile.
    """

    numbers: tuple[Any, ...]
    others: tuple[Any, ...] = eqx.field(static=True)
    structure: Any = eqx.field(static=True)

    def __init__(self, tree: Any) -> None:
        parts, self.structure = jax.tree.flatten(tree)
        parts = [leaf(p) if isinstance(p, float) or eqx.is_inexact_array(p) else p for p in parts]
        self.numbers = tuple(p if eqx.is_array(p) else None for p in parts)
        self.others = tuple(None if eqx.is_array(p) else _hashable(p) for p in parts)

    @property
    def tree(self) -> Any:
        """The function or pytree that was given."""
        others = (other.value if isinstance(other, _Same) else other for other in self.others)
        parts = [a if a is not None else b for a, b in zip(self.numbers, others, strict=True)]
        return jax.tree.unflatten(self.structure, parts)

    def __call__(self, *arguments: Any) -> Any:
        return self.tree(*arguments)

    def check_indexing(self, role: str, **shapes: tuple[int, ...]) -> None:
        """Refuse a function that reads past the end of inputs of these `shapes`.

        JAX would quietly give it the last element instead; NumPy arrays raise.
        """
        try:
            with np.errstate(all="ignore"):
                jax.eval_shape(lambda: self(*map(np.ones, shapes.values())))
        except IndexError as error:
            given = " and ".join(f"{shape[-1]} value(s) in {n}" for n, shape in shapes.items())
            raise IndexError(
                f"The {role} reads past its inputs ({error}): it gets {given}. Check the shapes, "
                "and the variables that you declared."
            ) from error
        except Exception:  # It needs JAX arrays, which the real call gives it.
            return


class Jittable(eqx.Module):
    """A pytree that, like a function, hashes by identity: `jax.jit` takes it and its methods."""

    def __hash__(self) -> int:
        return id(self)

    def __eq__(self, other: object) -> bool:
        return self is other
