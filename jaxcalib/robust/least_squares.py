"""The usual cost: half the sum of squared errors between a model and measurements."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcalib._util.arrays import floats, is_traced, labelled
from jaxcalib._util.callables import check_order
from jaxcalib._util.names import Names, columns_of, positions
from jaxcalib.data import Observations, sd_in_order


class Misfit(eqx.Module):
    """`½‖whitener · (model(theta, u) − y)‖²`; made by `misfit`."""

    model: Callable[..., Any]
    y: Float[Array, "*shape"]
    whitener: Float[Array, " m"] | Float[Array, "m m"]
    names: Names | None = eqx.field(static=True)

    def __call__(self, theta: Any, u: Any) -> Any:
        outputs = self.model(theta, u)
        if (named := columns_of(outputs, series_is_row=self.names is not None)) is not None:
            order = positions(named[0], self.names, "The model's output")
            outputs = [named[1][i] for i in order or range(len(named[1]))]
            outputs = (jnp if is_traced(outputs) else np).stack(outputs, axis=-1)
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
    check_order(model, "theta", "u")
    if not isinstance(y, Observations):
        y, names = labelled(y, "y")
        sd = sd_in_order(sd, names, y.shape[-1] if y.ndim else 1)
        rows = y.reshape(1, -1) if y.ndim != 2 else y
        sd = sd.reshape(rows.shape) if sd.shape == y.shape else sd
        return Misfit(model, y, 1 / floats(Observations(None, rows, sd=sd).sd).ravel(), names)
    data, xp = y, jnp if is_traced(y) else np
    if data.cov is not None:
        full = floats(data.cov) + xp.diag(1 - floats(data.seen))
        return Misfit(
            model, floats(data.y), xp.linalg.inv(xp.linalg.cholesky(full)), data.columns.y
        )
    given = np.nan if data.sd is None else floats(data.sd)
    sd = sd_in_order(sd, data.columns.y, data.y[0].size)
    return replace(
        misfit(model, data.y, xp.where(xp.isnan(given), sd, given)), names=data.columns.y
    )
