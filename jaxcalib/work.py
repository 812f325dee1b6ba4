"""Judge from a function's trace how dear it is, so that sample sizes can suit it."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr

# A loop of unknown length is taken to turn this often.
_TURNS = 100


class Weight(NamedTuple):
    """About how many numbers a call computes, the most that it holds, and its result's shape."""

    work: int
    width: int
    shape: tuple[int, ...]


def _inner(parameters: dict[str, Any]) -> Iterator[Jaxpr]:
    for value in parameters.values():
        for part in value if isinstance(value, tuple) else (value,):
            if isinstance(part := getattr(part, "jaxpr", part), Jaxpr):
                yield part


def _measure(jaxpr: Jaxpr) -> tuple[int, int]:
    work, width = 0, 1
    for step in jaxpr.eqns:
        size = sum(getattr(variable.aval, "size", 1) for variable in step.outvars)
        turns = {"scan": step.params.get("length", 1), "while": _TURNS}.get(step.primitive.name, 1)
        inner = [_measure(part) for part in _inner(step.params)]
        work += size + turns * sum(each for each, _ in inner)
        # A call back into Python takes as long as some ten thousand operations.
        work += 20_000 * ("callback" in step.primitive.name)
        width = max(width, size, *(each for _, each in inner))
    return work, width


def weigh(fn: Callable[..., Any], *arguments: Any) -> Weight:
    """The weight of `fn`, which calls a user's function and returns one array."""
    try:
        traced = jax.make_jaxpr(fn)(*arguments)
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise TypeError(
            "JAX cannot trace this function. Write it with jax.numpy, or fit a surrogate to its "
            "runs. jc.calibrate and jc.robust.calibrate take any Python function."
        ) from error
    return Weight(*_measure(traced.jaxpr), traced.out_avals[0].shape)
