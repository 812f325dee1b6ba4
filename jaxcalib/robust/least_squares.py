"""The usual cost: half the sum of squared errors between a model and measurements."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcalib.arrays import floats, is_traced
from jaxcalib.data import Observations


class Misfit(eqx.Module):
    """`½‖whitener · (model(theta, u) − y)‖²`; made by `misfit`."""

    model: Callable[..., Any]
    y: Float[Array, "*shape"]
    whitener: Float[Array, " m"] | Float[Array, "m m"]

    def __call__(self, theta: Any, u: Any) -> Any:
        outputs = self.model(theta, u)
        # NumPy where it can be: a worker process has not turned on JAX's double precision.
        xp: Any = jnp if is_traced((outputs, self.y, self.whitener)) else np
        outputs, y, whitener = (xp.asarray(a, float) for a in (outputs, self.y, self.whitener))
        if outputs.squeeze().shape != y.squeeze().shape:
            raise ValueError(f"The model gave shape {outputs.shape}, but y has shape {y.shape}.")
        errors = xp.where(xp.isnan(y), 0.0, outputs.reshape(y.shape) - y).ravel()
        white = whitener * errors if whitener.ndim == 1 else whitener @ errors
        return 0.5 * white @ white


def misfit(model: Callable[..., Any], y: Any, sd: Any = 1.0) -> Misfit:
    """The cost `½ Σ ((model(theta, u) − y) / sd)²`, for a JAX model or any other.

    NaN in `y` means not measured. `y` may be `jc.Observations`, whose own errors then replace `sd`.

    >>> cost = jc.robust.misfit(lambda theta, u: theta[0] * u, [1.0, 3.0])
    >>> float(cost(np.array([2.0]), np.array([1.0, 1.0])))
    1.0
    """
    if not callable(model):
        raise TypeError(f"The model must be a function of (theta, u); got {model!r}.")
    if not isinstance(y, Observations):
        y = floats(y)
        rows = y.reshape(1, -1) if y.ndim != 2 else y
        sd = floats(sd).reshape(rows.shape) if np.shape(sd) == y.shape else sd
        return Misfit(model, y, 1 / floats(Observations(None, rows, sd=sd).sd).ravel())
    data, xp = y, jnp if is_traced(y) else np
    if data.cov is not None:
        full = floats(data.cov) + xp.diag(1 - floats(data.seen))
        return Misfit(model, floats(data.y), xp.linalg.inv(xp.linalg.cholesky(full)))
    own = np.nan if data.sd is None else floats(data.sd)
    return misfit(model, data.y, xp.where(xp.isnan(own), sd, own))
