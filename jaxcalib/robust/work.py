"""Judge from a function's trace how expensive it is, so that sample sizes can suit it.

The judgement must not depend on how a loop is written, so a `while_loop` is run to count its turns.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal
from jaxtyping import Array

from jaxcalib._util.arrays import is_traced
from jaxcalib.space.box import Box
from jaxcalib.space.filling import sobol
from jaxcalib.space.prior import Prior
from jaxcalib.space.record import Record

Space = Box | Prior | Record

# A call back into Python takes as long as so many operations.
_CALLBACK = 20_000
# Loops are counted at so many inputs, since they may end at once at a special one.
_TRIALS = 4


class Weight(NamedTuple):
    """About how many numbers a call computes, the most that it holds, and its result's shape."""

    work: int
    width: int
    shape: tuple[int, ...]


def _inner(step: Any) -> Iterator[Any]:
    for value in step.params.values():
        for part in value if isinstance(value, tuple) else (value,):
            if hasattr(getattr(part, "jaxpr", part), "eqns"):
                yield part


def _steps(program: Any, constants: int = 0) -> list[Any]:
    """The steps that depend on the inputs after the `constants`. Others serve a whole batch."""
    jaxpr = getattr(program, "jaxpr", program)
    varying, steps = set(jaxpr.invars[constants:]), []
    for step in jaxpr.eqns:
        if any(not isinstance(atom, Literal) and atom in varying for atom in step.invars):
            varying.update(step.outvars)
            steps.append(step)
    return steps


def _repeats(step: Any) -> int:
    return step.params["length"] if step.primitive.name == "scan" else 1


def _measure(steps: Sequence[Any], callback: int = _CALLBACK) -> tuple[int, int]:
    """The work and the width, with one turn of each `while_loop`."""
    work, width = 0, 1
    for step in steps:
        size = sum(getattr(variable.aval, "size", 1) for variable in step.outvars)
        # A callback in a branch reports an error, as in Diffrax, and is not made.
        within = 0 if step.primitive.name == "cond" else callback
        inner = [_measure(_steps(part), within) for part in _inner(step)]
        work += size + _repeats(step) * sum(each for each, _ in inner)
        work += callback if "callback" in step.primitive.name else 0
        width = max(width, size, *(each for _, each in inner))
    return work, width


def _loops(steps: Sequence[Any]) -> bool:
    return any(
        step.primitive.name == "while" or any(_loops(_steps(part)) for part in _inner(step))
        for step in steps
    )


def _run(program: Any, inputs: Sequence[Any]) -> tuple[list[Any], Any]:
    """The outputs of a traced `program`, and the work that they took."""
    jaxpr = getattr(program, "jaxpr", program)
    variables = [*jaxpr.constvars, *jaxpr.invars]
    known = dict(zip(variables, [*getattr(program, "consts", ()), *inputs], strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else known[atom] for atom in atoms]

    for step in jaxpr.eqns:
        used = list({atom: None for atom in step.invars if not isinstance(atom, Literal)})
        alone = jaxpr.replace(constvars=[], invars=used, outvars=step.outvars, eqns=[step])
        known.update(zip(step.outvars, jax.core.eval_jaxpr(alone, [], *read(used)), strict=True))
    return read(jaxpr.outvars), sum(_work_of(step, read(step.invars)) for step in _steps(jaxpr))


def _work_of(step: Any, inputs: list[Any]) -> Any:
    """The work of one step, with the turns of any `while_loop` in it counted."""
    if not _loops([step]):
        return float(_measure([step])[0])
    if step.primitive.name == "while":
        first = step.params["cond_nconsts"]
        carried = first + step.params["body_nconsts"]

        def going(state: tuple[list[Any], Array]) -> Array:
            return jnp.any(_run(step.params["cond_jaxpr"], inputs[:first] + state[0])[0][0])

        def turn(state: tuple[list[Any], Array]) -> tuple[list[Any], Array]:
            outputs, work = _run(step.params["body_jaxpr"], inputs[first:carried] + state[0])
            return outputs, state[1] + work

        return jax.lax.while_loop(going, turn, (inputs[carried:], jnp.zeros(())))[1]
    if step.primitive.name == "cond":
        branches = [partial(_first_work, branch, inputs[1:]) for branch in _inner(step)]
        return jax.lax.switch(inputs[0], branches)
    if len(inner := list(_inner(step))) == 1 and _repeats(step):
        return _repeats(step) * _first_work(inner[0], inputs)
    return float(_measure([step])[0])


def _first_work(program: Any, inputs: list[Any]) -> Array:
    """The work of `program`; of a scan's body, that of its first turn."""
    pairs = zip(inputs, getattr(program, "jaxpr", program).invars, strict=True)
    firsts = [value[0] if jnp.ndim(value) > own.aval.ndim else value for value, own in pairs]
    return jnp.asarray(_run(program, firsts)[1], float)


@jax.jit(static_argnums=0)
def _counted(call: Callable[..., Array], fn: Any, spaces: tuple[Space, ...]) -> Array:
    def one(row: list[Array]) -> Array:
        return _first_work(jax.make_jaxpr(partial(call, fn))(*row), row)

    def trials(index: int, space: Space) -> Array:
        if isinstance(space, Record):
            return space.u[np.arange(_TRIALS) * len(space.u) // _TRIALS]
        return sobol(jax.random.key(index), space, _TRIALS)

    rows = [trials(index, space) for index, space in enumerate(spaces)]
    return jax.lax.map(one, rows).mean()


def weigh(call: Callable[..., Array], fn: Any, *spaces: Space) -> Weight:
    """The weight of `call(fn, *inputs)`, for a user's `fn` and one input from each space.

    Where a caller's `jit` hides the numbers, each loop counts once: no sample is cut on a guess.
    """
    try:
        traced = jax.make_jaxpr(call)(fn, *(np.ones(len(space)) for space in spaces))
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise TypeError(
            "JAX cannot trace this function. Write it with jax.numpy, or fit a surrogate to its "
            "runs. jc.calibrate and jc.robust.calibrate take any Python function."
        ) from error
    work, width = _measure(steps := _steps(traced, len(jax.tree.leaves(fn))))
    if _loops(steps) and not is_traced((fn, spaces, traced.consts)):
        with jax.core.eval_context():
            work = int(_counted(call, fn, spaces))
    return Weight(work, width, traced.out_avals[0].shape)
