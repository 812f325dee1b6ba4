"""Pass a user's function through `jit`: its numbers are leaves, and the rest is static."""

import inspect
from functools import lru_cache
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxcalib._util.arrays import leaf
from jaxcalib._util.snapshots import Same, Watch, is_library


def _hashable(value: Any) -> Any:
    try:
        hash(value)
    except TypeError:
        return Same(value)
    return value


def _is_real(part: Any) -> bool:
    return isinstance(part, float) or (
        eqx.is_array(part) and jnp.issubdtype(part.dtype, jnp.floating)
    )


def _nodes(structure: Any) -> list[Any]:
    return [structure.node_data(), *map(_nodes, structure.children())]


@lru_cache(maxsize=1024)
def _watch(structure: Any, others: tuple[Any, ...]) -> Watch:
    """The change tracker of a function. If the cache drops it, the function compiles again."""
    return Watch()


class Carried(eqx.Module):
    """Any function or pytree, as a pytree of arrays alone.

    Gradients reach its arrays and floats, and new values of those do not recompile. If anything
    else that it reads, such as a global, has changed since it was last wrapped, it gets a new
    `version`, which makes `jit` compile it again.
    """

    numbers: tuple[Any, ...]
    others: tuple[Any, ...] = eqx.field(static=True)
    structure: Any = eqx.field(static=True)
    version: object = eqx.field(static=True)

    def __init__(self, tree: Any) -> None:
        parts, self.structure = jax.tree.flatten(tree)
        parts = [leaf(p) if _is_real(p) else p for p in parts]
        self.numbers = tuple(p if eqx.is_array(p) else None for p in parts)
        self.others = tuple(None if eqx.is_array(p) else _hashable(p) for p in parts)
        self.version = _watch(self.structure, self.others).version(self._code)

    @property
    def tree(self) -> Any:
        """The function or pytree that was given."""
        others = (other.value if isinstance(other, Same) else other for other in self.others)
        parts = [a if a is not None else b for a, b in zip(self.numbers, others, strict=True)]
        return jax.tree.unflatten(self.structure, parts)

    @property
    def _code(self) -> list[Any]:
        """All of the tree but its numbers: its other leaves, its classes and their static parts."""
        return [self.others, _nodes(self.structure)]

    def __call__(self, *arguments: Any) -> Any:
        with _watch(self.structure, self.others).calling(self._code):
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


def check_order(fn: Any, *expected: str) -> None:
    """Refuse a function whose arguments have the `expected` names in other places.

    An argument named `x` may stand anywhere, since it is a common name for the parameters too.
    """
    try:
        names = list(inspect.signature(fn).parameters)[: len(expected)]
    except TypeError, ValueError:  # Built-in functions may have no signature.
        return
    meant = ["theta" if name in ("params", "parameters") else name for name in names]
    places = (place for place, name in enumerate(meant) if name in expected and name != "x")
    if any(meant[place] != expected[place] for place in places):
        raise TypeError(
            f"The function takes ({', '.join(names)}), but is called with ({', '.join(expected)}). "
            "Put its arguments in that order."
        )


def notice_changes(strategy: Any) -> None:
    """Drop all compiled code if a criterion, rule or objective of a user's class has changed.

    Such an object is passed to `jit` unwrapped, so it has no version that would force a recompile.
    """
    cls: Any = type(strategy)
    if not is_library(cls.__module__):
        watch = _watch(None, (cls,))
        if watch.last is not watch.version(cls):
            jax.clear_caches()


def renewed[Tree](tree: Tree) -> Tree:
    """`tree` with each function in it wrapped again, so that it reads its globals afresh."""
    notice_changes(tree)

    def is_carried(part: Any) -> bool:
        return isinstance(part, Carried)

    return jax.tree.map(lambda p: Carried(p.tree) if is_carried(p) else p, tree, is_leaf=is_carried)


class Jittable(eqx.Module):
    """A pytree that, like a function, hashes by identity: `jax.jit` takes it and its methods."""

    def __hash__(self) -> int:
        return id(self)

    def __eq__(self, other: object) -> bool:
        return self is other
