"""Minimisation in a box: projected L-BFGS with a backtracking line search.

Optax supplies the L-BFGS direction. Its own line searches know no bounds, and compile the function
twice, so the projection, the step length and the stopping rule are here.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float

# L-BFGS remembers this many steps, which is within the usual range of 3 to 20.
_MEMORY = 8
# A step is accepted if it gains this share of what the gradient promised (Armijo's usual value).
_SUFFICIENT_DECREASE = 1e-4
# A step may be this many times as long as the last, so that poor curvature cannot throw it far.
_GROWTH = 3
# A rejected step shrinks by a factor in this range, the usual safeguard of a parabolic fit.
_SHRINKAGE = 0.1, 0.5
# Steps below this are rounding error in coordinates of order 1.
_SHORTEST_STEP = 1e-13


class Minimum(NamedTuple):
    """The best finite point seen; `value` is infinite if there was none."""

    x: Array
    value: Array
    evaluations: Array


class _SearchState(NamedTuple):
    """The best point and its gradient, the step to try next, and the steps that gained nothing."""

    best: Minimum
    gradient: Array
    step: Array
    memory: Any
    stalls: Array


def minimize(
    fn: Callable[[Array], Float[Array, ""]],
    start: Array,
    low: ArrayLike,
    high: ArrayLike,
    *,
    evaluations: ArrayLike = 100,
    tolerance: ArrayLike = 1e-9,
    first_step: float = 0.1,
) -> Minimum:
    """Minimise `fn` within `[low, high]`, which may be infinite, from `start`.

    The search stops after `evaluations`, or when two steps in a row gain less than `tolerance`.
    Optima on the boundary are reached exactly, and a step to where `fn` or its gradient is not
    finite is rejected. Each iteration of the one loop evaluates one point, so `fn` compiles once.
    """
    lbfgs = optax.scale_by_lbfgs(memory_size=min(_MEMORY, 2 * start.size))
    start = jnp.clip(start, low, high)

    def accept(state: _SearchState, x: Array, value: Array, gradient: Array) -> _SearchState:
        # A coordinate is held while it lies on a bound and the gradient pushes it outwards.
        free = ~(((x <= low) & (gradient > 0)) | ((x >= high) & (gradient < 0)))
        now, before = jnp.where(free, gradient, 0.0), jnp.where(free, state.gradient, 0.0)
        moved, first = x - state.best.x, jnp.isinf(state.best.value)
        # L-BFGS needs positive curvature along the last step, and starts afresh without it.
        curved = ~first & (jnp.vdot(moved, now - before) > 0)
        memory = optax.tree.where(curved, state.memory._replace(updates=before), lbfgs.init(x))
        step, memory = lbfgs.update(now, memory, x)
        step = jnp.where(free, -jnp.asarray(step), 0.0)
        # A quasi-Newton step is capped in length; a steepest-descent step is given its length.
        length = jnp.maximum(jnp.linalg.norm(step), 1e-300)
        stride = jnp.where(first, first_step, _GROWTH * jnp.linalg.norm(moved))
        capped = jnp.minimum(length, _GROWTH * stride + first_step)
        step = step / length * jnp.where(curved, capped, stride)
        stalls = jnp.where(state.best.value - value <= tolerance, state.stalls + 1, 0)
        best = Minimum(x, value, state.best.evaluations)
        return _SearchState(best, gradient, step, memory, stalls)

    def reject(state: _SearchState, value: Array, slope: Array) -> _SearchState:
        # The next trial is the minimum of the parabola through both values and the slope.
        shrinkage = jnp.nan_to_num(-slope / (2 * (value - state.best.value - slope)))
        nothing_to_gain = (slope < 0) & (-slope <= tolerance)
        step = state.step * jnp.clip(shrinkage, *_SHRINKAGE)
        return state._replace(step=step, stalls=state.stalls + nothing_to_gain)

    def iterate(state: _SearchState) -> _SearchState:
        x = jnp.clip(state.best.x + state.step, low, high)
        value, gradient = jax.value_and_grad(fn)(x)
        slope = jnp.vdot(state.gradient, x - state.best.x)
        finite = jnp.isfinite(value) & jnp.isfinite(gradient).all()
        lower = value <= state.best.value + _SUFFICIENT_DECREASE * jnp.minimum(slope, 0.0)
        accepted, rejected = accept(state, x, value, gradient), reject(state, value, slope)
        state = optax.tree.where(finite & lower, accepted, rejected)
        return state._replace(best=state.best._replace(evaluations=state.best.evaluations + 1))

    def unfinished(state: _SearchState) -> Array:
        moving = (state.stalls < 2) & (jnp.abs(state.step).max() > _SHORTEST_STEP)
        return (state.best.evaluations == 0) | (moving & (state.best.evaluations < evaluations))

    zero, count = jnp.zeros_like(start), jnp.zeros((), int)
    unevaluated = Minimum(start, jnp.array(jnp.inf, float), count)
    initial = _SearchState(unevaluated, zero, zero, lbfgs.init(start), count)
    return jax.lax.while_loop(unfinished, iterate, initial).best
