"""Projected L-BFGS in a box, with a stopping rule."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float


class Minimum(NamedTuple):
    """The best finite point seen; `value` is infinite if there was none."""

    x: Array
    value: Array
    evaluations: Array


class _State(NamedTuple):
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
    Optima on the boundary are reached exactly, and a point where `fn` or its gradient is not finite
    is stepped back from. Each turn of the one loop evaluates one point, so `fn` compiles once.
    """
    lbfgs = optax.scale_by_lbfgs(memory_size=min(8, 2 * start.size))
    start = jnp.clip(start, low, high)

    def advance(state: _State, x: Array, value: Array, gradient: Array) -> _State:
        free = ~(((x <= low) & (gradient > 0)) | ((x >= high) & (gradient < 0)))
        now, before = jnp.where(free, gradient, 0.0), jnp.where(free, state.gradient, 0.0)
        moved, first = x - state.best.x, jnp.isinf(state.best.value)
        curved = ~first & (jnp.vdot(moved, now - before) > 0)
        memory = optax.tree.where(curved, state.memory._replace(updates=before), lbfgs.init(x))
        step, memory = lbfgs.update(now, memory, x)
        step = jnp.where(free, -jnp.asarray(step), 0.0)
        # Without usable curvature, go downhill with growing strides. With it, grow no faster.
        length = jnp.maximum(jnp.linalg.norm(step), 1e-300)
        stride = jnp.where(first, first_step, 3 * jnp.linalg.norm(moved))
        step *= jnp.where(curved, jnp.minimum(1.0, (3 * stride + first_step) / length), 1.0)
        step = jnp.where(curved, step, step / length * stride)
        stalls = jnp.where(state.best.value - value <= tolerance, state.stalls + 1, 0)
        return _State(Minimum(x, value, state.best.evaluations), gradient, step, memory, stalls)

    def turn(state: _State) -> _State:
        x = jnp.clip(state.best.x + state.step, low, high)
        value, gradient = jax.value_and_grad(fn)(x)
        slope = jnp.vdot(state.gradient, x - state.best.x)
        finite = jnp.isfinite(value) & jnp.isfinite(gradient).all()
        better = finite & (value <= state.best.value + 1e-4 * jnp.minimum(slope, 0.0))
        # Step back to the bottom of the parabola through what is known, within safe limits.
        shrink = jnp.nan_to_num(-slope / (2 * (value - state.best.value - slope)))
        hopeless = (slope < 0) & (-slope <= tolerance)
        retry = state._replace(
            step=state.step * jnp.clip(shrink, 0.1, 0.5), stalls=state.stalls + hopeless
        )
        state = optax.tree.where(better, advance(state, x, value, gradient), retry)
        return state._replace(best=state.best._replace(evaluations=state.best.evaluations + 1))

    def going(state: _State) -> Array:
        moving = (state.stalls < 2) & (jnp.abs(state.step).max() > 1e-13)
        return (state.best.evaluations == 0) | (moving & (state.best.evaluations < evaluations))

    zero, count = jnp.zeros_like(start), jnp.zeros((), int)
    nothing = Minimum(start, jnp.array(jnp.inf, float), count)
    return jax.lax.while_loop(
        going, turn, _State(nothing, zero, zero, lbfgs.init(start), count)
    ).best
