"""A cost `J(theta, u)`, as the searches use it: over the unit cube, and differentiable."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcalib._util.arrays import floats
from jaxcalib._util.callables import Carried, check_order
from jaxcalib._util.work import work_of
from jaxcalib.problem.matching import check_names
from jaxcalib.space.box import Box
from jaxcalib.space.prior import Prior, as_box
from jaxcalib.space.record import Record
from jaxcalib.surrogate.fit import as_global
from jaxcalib.surrogate.stationary import GlobalSurrogate
from jaxcalib.surrogate.surrogate import Surrogate, SurrogateMean, surrogate_of

# The step of a central difference, as a share of a range: above an adaptive solver's noise.
_STEP = 3e-5


class Cost(eqx.Module):
    """A JAX function or a surrogate's mean. It is infinite wherever it is not finite.

    One call takes about `operations` operations, and holds about `memory` numbers.
    """

    source: Carried | GlobalSurrogate | SurrogateMean
    box: Box
    operations: int = eqx.field(static=True)
    memory: int = eqx.field(static=True)

    def __call__(self, unit: Float[Array, " p"], u: Float[Array, " d"]) -> Float[Array, ""]:
        theta = self.box.from_unit(unit)
        if isinstance(self.source, Carried):
            value = jnp.asarray(self.source(theta, u), float).reshape(())
        else:
            value = self.source.mean(u[None], theta).reshape(())
        return jnp.where(jnp.isfinite(value), value, jnp.inf)

    def differentiable(self, fn: Callable[[Array], Array]) -> Callable[[Array], Array]:
        """`fn`, which calls this cost at a point of a unit cube, in a form for `jax.grad`.

        A user's function is differentiated by central differences. They work through any solver,
        store none of its steps, and for a few variables are faster than reverse mode.
        """
        if not isinstance(self.source, Carried):
            return fn

        def differenced(point: Array) -> Array:
            held, steps = jax.lax.stop_gradient(point), _STEP * np.eye(len(point))
            up, down = jnp.clip(held[None, None] + np.stack([steps, -steps]), 0.0, 1.0)
            values = jax.vmap(fn)(jnp.concatenate([held[None], up, down]))
            rise = values[1 : 1 + len(point)] - values[1 + len(point) :]
            slope = jnp.where(jnp.isfinite(rise), rise, 0.0)
            return values[0] + ((point - held) / jnp.diag(up - down)) @ slope

        return differenced


def as_ranges(box: Box | Prior) -> Box:
    """The box to search in."""
    if isinstance(box, Prior) and box.fixed:
        raise ValueError(f"Fix {list(box.fixed)} inside the cost, and give a jc.Box of the rest.")
    as_box(box).refuse_choices("a parameter")
    if not len(ranges := as_box(box)):
        raise ValueError("The box is empty; give a range for each parameter.")
    return ranges


def as_cost(cost: Any, box: Box | Prior, source: Prior | Record) -> Cost:
    """Check a user's cost against the parameters and the environment."""
    box = as_ranges(box)
    d = len(source)
    if (fitted := surrogate_of(cost)) is not None:
        check_names("parameters", fitted.parameters.names, box.names)
        check_names("environment", fitted.domain.names, source.names or fitted.domain.names)
        if len(fitted.domain) != d or fitted.training.y.shape[1] != 1:
            raise ValueError(
                f"A cost's surrogate has one output and {d} environment variable(s): "
                "jc.fit_surrogate(key, jc.Runs(u, theta, cost), environment, box)."
            )
        if isinstance(cost, Surrogate):
            cost = fitted = as_global(cost)
        return Cost(cost, box, *fitted.work[:2])
    if not callable(cost):
        raise TypeError(f"A cost is a function of (theta, u), or a surrogate; got {cost!r}.")
    check_order(cost, "theta", "u")
    carried = Carried(cost)
    operations, memory, shape = work_of(_call, carried, len(box), d)
    if np.prod(shape) != 1:
        raise ValueError(
            f"The cost returned shape {shape}; it must return one number. For a model's outputs, "
            "use jc.robust.misfit(model, y)."
        )
    return Cost(carried, box, operations, memory)


def _call(cost: Carried, theta: Array, u: Array) -> Array:
    cost.check_indexing("cost", theta=theta.shape, u=u.shape)
    return jnp.asarray(floats(cost(theta, u)))
