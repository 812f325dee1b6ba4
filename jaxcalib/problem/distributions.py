"""The families of all the outputs at some points, handled as one."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxcalib._util.arrays import namespace
from jaxcalib.data import Observations
from jaxcalib.gaussian import Gaussian
from jaxcalib.problem.families.base import ErrorFamily
from jaxcalib.problem.families.censored import CensoredFamily

# A likelihood is linearised at least this many of a surrogate's sds inside its range, and above the
# second number times a positive measurement.
_MARGIN, _LEAST_SHARE = 0.5, 1e-8


def joined(blocks: Sequence[Any], columns: Sequence[Any]) -> Any:
    """The table that has these `columns` from each of the `blocks`, flattened row by row."""
    if len(blocks) == 1:
        return blocks[0].ravel()
    table = namespace(blocks).column_stack(blocks)
    return table[:, np.argsort(np.concatenate(columns))].ravel()


class Distributions(eqx.Module):
    """Each of the `families` covers some `columns` of the outputs.

    Arrays that go in and come out cover all outputs, and are flattened row by row.
    """

    families: tuple[ErrorFamily, ...]
    columns: tuple[tuple[int, ...], ...] = eqx.field(static=True)

    def apply(self, fn: Callable[..., Any], *arrays: Float[Array, " m"]) -> list[Any]:
        """`fn(family, *parts)` for each family, with its parts of the `arrays`."""

        def part(array: Array, family: ErrorFamily, own: tuple[int, ...]) -> Array:
            if len(self.families) > 1:
                array = array.reshape(len(family.mean), -1)[:, np.array(own)]
            return array.reshape(family.mean.shape)

        pairs = zip(self.families, self.columns, strict=True)
        return [fn(family, *(part(a, family, own) for a in arrays)) for family, own in pairs]

    def join(self, results: Sequence[Any]) -> Any:
        """Arrays over all outputs, from a result for each family."""
        return jax.tree.map(lambda *blocks: joined(blocks, self.columns), *results)

    def map(self, fn: Callable[..., Any], *arrays: Float[Array, " m"]) -> Any:
        """The array or arrays that `fn` gives, over all outputs."""
        return self.join(self.apply(fn, *arrays))

    def changed(
        self, fn: Callable[..., ErrorFamily], *arrays: Float[Array, " m"]
    ) -> "Distributions":
        """With each family replaced by what `fn` gives."""
        return Distributions(tuple(self.apply(fn, *arrays)), self.columns)

    @property
    def mean(self) -> Float[Array, " m"]:
        """The model's outputs."""
        return self.map(lambda family: family.mean)

    def draw(self, key: PRNGKeyArray) -> Float[Array, " m"]:
        """Random measurements, each independent of the others."""
        keys = jax.random.split(key, len(self.families))
        return self.join([family.draw(keys[j]) for j, family in enumerate(self.families)])

    def information_terms(self, nearby: "Distributions") -> tuple[Array, Float[Array, "k m"]]:
        """`ErrorFamily.information_terms`, over all outputs."""
        pairs = zip(self.families, nearby.families, strict=True)
        first, others = zip(*(here.information_terms(there) for here, there in pairs), strict=True)
        most = max(map(len, others))
        padded = [jnp.pad(a, [(0, most - len(a))] + [(0, 0)] * (a.ndim - 1)) for a in others]
        return self.join(first), jax.vmap(self.join)(padded)

    def of_data(self, data: Observations) -> "Distributions":
        """With the `data`'s own sds and detection limits in the first rows."""
        result, size = self, sum(family.mean.size for family in self.families)

        def padded(array: Array, fill: float) -> Array:
            return jnp.pad(array.ravel(), (0, size - array.size), constant_values=fill)

        if data.sd is not None:
            result = result.changed(lambda family, sd: family.with_sd(sd), padded(data.sd, np.nan))
        for mask, absent in (data.below, -np.inf), (data.above, np.inf):
            if mask is not None:
                before, limits = result, padded(jnp.where(mask > 0, data.y, absent), absent)
                result = result.changed(partial(_censored, upper=absent > 0), limits)
                # Tail probabilities are slow, above all those of counts.
                both = zip(self.columns, before.families, result.families, strict=True)
                families = (old if own in data.uncensored else new for own, old, new in both)
                result = Distributions(tuple(families), self.columns)
        return result

    def inside(self, margin: Float[Array, " m"], kept: Bool[Array, " m"]) -> "Distributions":
        """With the outputs `margin` inside their ranges, except those that are `kept`."""

        def moved(family: ErrorFamily, margin: Array, kept: Array) -> ErrorFamily:
            return family.with_mean(jnp.where(kept, family.mean, family.inside(margin)))

        return self.changed(moved, margin, kept)

    def for_surrogate(self, outputs: Gaussian | None, data: Observations | None) -> "Distributions":
        """With a surrogate's mean, which may stray, moved into each family's range."""
        margin = jnp.zeros(len(self.mean))
        if outputs is not None:
            margin += _MARGIN * jnp.sqrt(outputs.variance + 1e-300)
        if data is not None:
            y = jnp.pad(jnp.abs(jnp.nan_to_num(data.y.ravel())), (0, len(margin) - data.y.size))
            margin += self.map(lambda family, y: _LEAST_SHARE * y * (not family.discrete), y)
        return self.inside(margin, kept=jnp.zeros(len(margin), bool))


def _censored(family: ErrorFamily, limit: Array, upper: bool) -> ErrorFamily:
    return CensoredFamily.of(family, None if upper else limit, limit if upper else None)
