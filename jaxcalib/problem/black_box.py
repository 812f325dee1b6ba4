"""A cheap NumPy simulator as a model: called back from compiled code, never traced."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array

from jaxcalib._util.arrays import labelled, reordered
from jaxcalib._util.callables import check_order
from jaxcalib._util.names import Names, positions
from jaxcalib.problem.model import AbstractModel
from jaxcalib.space.prior import Prior

# The errors that count as a failed run, where others are bugs and are raised.
_FAILURES = ArithmeticError, ValueError, RuntimeError
# A simulator that fails at this many prior draws in a row is taken to be broken.
_ATTEMPTS = 16


class OutputReader:
    """Turns what a simulator returns into arrays, with named outputs in the order of `names`.

    If no `names` are given, the first named output sets the order.
    """

    def __init__(self, names: Names | None = None) -> None:
        self.names = names

    def __call__(self, output: Any, series_is_row: bool = True) -> np.ndarray:
        """A copy of the numbers, or NaN if there are none. Names that do not match are refused."""
        try:
            y, given = labelled(output, "output", series_is_row)
        except TypeError, ValueError:
            return np.array(np.nan)
        if not np.isfinite(y).any():
            return np.array(y)
        self.names = self.names or given
        return np.array(reordered(y, positions(given, self.names, "The simulator's output")))


class _Caller:
    """Calls the simulator, and remembers the shape of its output, which JAX needs beforehand."""

    def __init__(self, fn: Callable[..., Any], batched: bool) -> None:
        self.fn, self.batched = fn, batched
        self.read = OutputReader()
        self.shape: tuple[int, ...] | None = None

    def once(self, x: np.ndarray, theta: np.ndarray) -> Any:
        """What the simulator returns for all the points `x` at one `theta`."""
        return self.fn(x, theta) if self.batched else [self.fn(row, theta) for row in x]

    def __call__(self, x: Array, theta: Array) -> np.ndarray:
        assert self.shape is not None
        batch = np.broadcast_shapes(x.shape[:-2], theta.shape[:-1])
        xs = np.broadcast_to(x, batch + x.shape[-2:])
        thetas = np.broadcast_to(theta, batch + theta.shape[-1:])
        outputs = np.empty((*batch, x.shape[-2], *self.shape))
        with np.errstate(all="ignore"):
            for index in np.ndindex(batch):
                try:
                    output = self.once(xs[index].copy(), thetas[index].copy())
                except _FAILURES:
                    output = np.nan
                outputs[index] = self.read(output, series_is_row=False)
        return outputs


@jax.jit
def _trial_thetas(prior: Prior) -> Array:
    return jax.vmap(prior.theta)(prior.fixed_latent_sample(_ATTEMPTS))


class BlackBox(AbstractModel):
    """An exact model without gradients; made by `black_box`."""

    caller: _Caller = eqx.field(static=True)

    @property
    def differentiable(self) -> bool:
        return False

    @property
    def output_names(self) -> Names | None:
        return self.caller.read.names

    def prepare(self, x: Array, prior: Prior) -> None:
        """Learn the output's shape from one call. A simulator that always raises does so here."""
        if self.caller.shape is not None:
            return
        with jax.ensure_compile_time_eval():
            thetas = np.array(_trial_thetas(prior))
        for attempt, theta in enumerate(thetas, start=1):
            try:
                with np.errstate(all="ignore"):
                    returned = self.caller.once(np.array(x), theta)
                break
            except _FAILURES:
                if attempt == len(thetas):
                    raise
        output, self.caller.read.names = labelled(returned, "output", series_is_row=False)
        if output.ndim not in (1, 2) or len(output) != len(x):
            raise ValueError(f"The simulator gave shape {output.shape} for {len(x)} points.")
        self.caller.shape = output.shape[1:]

    def mean(self, x: Array, theta: Array) -> Array:
        if self.caller.shape is None:
            raise TypeError(
                "The shape of a black_box's output is not known yet. Call "
                "problem.check(data) once, outside jit, before tracing it."
            )
        shape = jax.ShapeDtypeStruct((len(x), *self.caller.shape), float)
        return jax.pure_callback(self.caller, shape, x, theta, vmap_method="expand_dims")


def black_box(fn: Callable[..., Any], *, batched: bool = False) -> BlackBox:
    """Use a cheap NumPy simulator `fn(x[d], theta[p])` as an exact model, without gradients.

    Its posterior takes some 100,000 evaluations at every point. With `batched=True`, one call
    `fn(x[n, d], theta[p])` serves all the points. Where it raises an arithmetic, value or runtime
    error, it counts as NaN.

    >>> problem = jc.Problem(jc.black_box(lambda x, theta: np.sin(theta[0] * x[0])), prior, 0.1)
    >>> round(float(jc.log_posterior(problem, jc.Observations([1.0], [np.sin(2)]), [2.0])), 2)
    0.69
    """
    if not callable(fn):
        raise TypeError(f"black_box takes a function of (x, theta); got {fn!r}.")
    check_order(fn, "x", "theta")
    return BlackBox(_Caller(fn, batched))
