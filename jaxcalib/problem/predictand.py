"""A quantity to be predicted, which a design may aim at in place of the parameters."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcalib._util.arrays import labelled, leaf, table
from jaxcalib._util.callables import Carried
from jaxcalib._util.names import Names
from jaxcalib.problem.problem import Problem


class Predictand(eqx.Module):
    """A user's `target=`: a JAX function of theta, or points at which the model's mean is meant."""

    fn: Carried | None
    x: Array | None
    names: Names | None = eqx.field(static=True)

    @classmethod
    def of(cls, target: Any) -> "Predictand | None":
        """That of a `target`, if there is one."""
        if target is None or isinstance(target, Predictand):
            return target
        if callable(target):
            return cls(Carried(target), None, None)
        try:
            x, names = labelled(target, "target")
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"target= takes a JAX function of theta, or points of the domain; got {target!r}."
            ) from error
        return cls(None, leaf(x), names)

    def __call__(self, problem: Problem, values: Float[Array, " unknowns"]) -> Array:
        """The quantity at these `values` of the unknowns, in its own shape."""
        theta = problem.theta(values)
        if self.fn is not None:
            return jnp.asarray(labelled(self.fn(theta), "The target")[0], float)
        names = None if problem.domain is None else problem.domain.names
        return problem.model.mean(table(self.points, "target", names), theta)

    def check(self, problem: Problem) -> None:
        """Refuse a function that reads past theta, and warn if a surrogate extrapolates."""
        if self.fn is not None:
            self.fn.check_indexing("target", theta=(len(problem.prior),))
        elif problem.model.approximate:
            problem.points(self.points, "target")

    @property
    def points(self) -> Any:
        """The points as they were given: by name if they had names."""
        assert self.x is not None
        return dict(zip(self.names, self.x.T, strict=True)) if self.names else self.x
