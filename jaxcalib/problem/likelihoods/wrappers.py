"""Likelihoods made of something else: one behind detection limits, and a user's function."""

from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxcalib._util.arrays import is_traced, leaf
from jaxcalib._util.callables import Carried, check_order
from jaxcalib._util.modules import with_fields
from jaxcalib._util.result import saved
from jaxcalib.problem.families.base import ErrorFamily
from jaxcalib.problem.families.censored import CensoredFamily
from jaxcalib.problem.families.custom import CustomFamily
from jaxcalib.problem.likelihoods.base import Likelihood
from jaxcalib.problem.positive import Positive


class Custom(Likelihood):
    """A function `(x, mean, theta) -> NumPyro distribution` of the measurements at one point."""

    fn: Carried
    constant = False

    def __init__(self, fn: Callable[..., Any]) -> None:
        check_order(fn, "x", "mean", "theta")
        self.numbers, self.fn = (), Carried(fn)

    def family(self, x: Array, mean: Array, theta: Array, *numbers: Any) -> ErrorFamily:
        return CustomFamily(mean, self.fn, x, theta)


@saved("censored likelihood")
class Censored(Likelihood):
    """An instrument that cannot read `below` or `above` a limit: one, or one for each output.

    Designs and predictions then know of the limits, and a reading at or beyond one counts as
    censored. For measurements already made, `Observations(..., below=, above=)` is enough.

    >>> assay = jc.likelihoods.Censored(jc.likelihoods.LogNormal(0.2), below=0.01)
    >>> jc.Problem(problem.model, prior, likelihood=assay).names
    ('a',)
    """

    inner: Likelihood
    below: Array | None
    above: Array | None

    def __init__(self, likelihood: Any, below: Any = None, above: Any = None) -> None:
        self.inner = as_likelihood(likelihood)
        self.numbers = self.inner.numbers
        self.below, self.above = (None if v is None else leaf(v) for v in (below, above))
        if self.inner.serial:
            raise ValueError("Autocorrelated errors cannot be combined with detection limits.")
        if not is_traced((self.below, self.above)):
            low, high = (np.asarray(v if v is not None else s * np.inf) for s, v in self._limits)
            if (below is None and above is None) or not (low < high).all():
                raise ValueError(
                    f"Censored needs below=, above= or both, in order; got {below!r} and {above!r}."
                )

    @property
    def _limits(self) -> tuple[tuple[int, Array | None], ...]:
        return (-1, self.below), (1, self.above)

    def stored(self) -> dict[str, Any]:
        return {"likelihood": given_form(self.inner), "below": self.below, "above": self.above}

    def with_numbers(self, change: Callable[[Positive], Positive]) -> Self:
        inner = self.inner.with_numbers(change)
        return with_fields(self, inner=inner, numbers=inner.numbers)

    def family(self, x: Array, mean: Array, theta: Array, *numbers: Any) -> ErrorFamily:
        def shaped(limit: Array | None) -> Array | None:
            if limit is not None and limit.size > 1 and limit.shape != mean.shape[1:]:
                raise ValueError(
                    f"A limit has shape {limit.shape}, but the model's output has shape "
                    f"{mean.shape[1:]}. For limits that differ between points, use "
                    "Observations(..., below=, above=)."
                )
            return None if limit is None else jnp.broadcast_to(limit.squeeze(), mean.shape)

        inner = self.inner.family(x, mean, theta, *numbers)
        return CensoredFamily.of(inner, shaped(self.below), shaped(self.above))

    def check(self, y: np.ndarray, limit: np.ndarray) -> None:
        if not is_traced((self.below, self.above)):
            for side, end in self._limits:
                if end is not None and end.size in (1, y.shape[1]):
                    y = np.where(side * y > side * np.asarray(end), np.nan, y)
        self.inner.check(y, limit)

    @property
    def takes_sd(self) -> bool:
        return self.inner.takes_sd

    @property
    def constant(self) -> bool:
        return self.inner.constant

    @property
    def by_position(self) -> bool:
        return any(limit is not None and limit.size > 1 for _, limit in self._limits)


def as_likelihood(given: Any) -> Likelihood:
    """A likelihood as it is, or that of a function."""
    if isinstance(given, Likelihood):
        return given
    if isinstance(given, type) or hasattr(given, "log_prob") or not callable(given):
        raise TypeError(
            "likelihood= takes one of jc.likelihoods, such as jc.likelihoods.Poisson(), a function "
            f"(x, mean, theta) -> NumPyro distribution, or a list of these; got {given!r}."
        )
    return Custom(given)


def given_form(likelihood: Likelihood) -> Any:
    """What `as_likelihood` was given."""
    return likelihood.fn.tree if isinstance(likelihood, Custom) else likelihood
