"""What each measurement costs, and how much may be spent on them all."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcalib._util.arrays import floats, leaf
from jaxcalib._util.callables import Carried

# A search sees the sum to spend in this many parts, which makes it as stiff as other constraints.
_PARTS = 10.0


def _same_price(price: Array, x: Array) -> Array:
    return price


def _listed_price(candidates: Array, prices: Array, x: Array) -> Array:
    return prices[jnp.abs(candidates - x[None]).sum(axis=1).argmin()]


class Budget(eqx.Module):
    """The `cost` of one point, and the most to `spend`.

    A search adds the rows that are `used`, and the power of the price that divides a point's gain:
    with a `thrift` of 1 it seeks value for money, and with 0 the best point that it can afford.
    """

    cost: Carried
    spend: Float[Array, ""]
    used: Float[Any, " n"] | None = None
    thrift: Any = 0.0

    @classmethod
    def of(cls, cost: Any, spend: Any, candidates: Any = None) -> "Budget | None":
        """That of a user's arguments, if they give one."""
        if cost is None and spend is None:
            return None
        if cost is None or spend is None or np.ndim(spend) or not 0 < spend < np.inf:
            raise ValueError("Give cost=, the price of a point, and spend=, a positive number.")
        if not callable(cost):
            prices = floats(cost)
            if prices.ndim and (candidates is None or prices.shape != (len(candidates),)):
                raise ValueError(
                    "cost= takes a JAX function of one point, a number, or a price for each "
                    f"candidate; got shape {prices.shape}."
                )
            if prices.ndim and len(np.unique(np.asarray(candidates), axis=0)) < len(prices):
                raise ValueError("A candidate with a price is listed twice. Keep the cheaper one.")
            listed = (_listed_price, leaf(candidates)) if prices.ndim else (_same_price,)
            cost = jax.tree_util.Partial(*listed, leaf(prices))
        return cls(Carried(cost), leaf(spend))

    def prices(self, x: Float[Array, "n d"]) -> Float[Array, " n"]:
        """The price of each row."""
        return jnp.asarray(jax.vmap(self.cost)(x), float).reshape(len(x))

    def excess(self, total: Array) -> Array:
        """How far a `total` price is above the sum to spend."""
        return _PARTS * (total / self.spend - 1)

    def checked_prices(self, points: Any) -> np.ndarray:
        """The prices of the `points` that a design may use, of which one must be affordable."""
        try:
            self.cost.check_indexing("cost", x=points.shape[1:])
            prices = np.asarray(self.prices(jnp.asarray(points)))
        except TypeError as error:
            raise TypeError(
                f"cost must take one point, of shape ({points.shape[1]},), use jax.numpy, and "
                "return one number. For a level's price, index an array with x[i].astype(int)."
            ) from error
        if not (valid := (prices > 0) & np.isfinite(prices)).all():
            row = valid.argmin()
            raise ValueError(
                f"The point {np.asarray(points)[row]} costs {prices[row]:g}, and a price must be "
                "positive and finite. To rule points out, use constraint= or candidates=."
            )
        if prices.min() > self.spend:
            raise ValueError(
                f"The cheapest point costs {prices.min():g}, and spend is {float(self.spend):g}."
            )
        return prices
