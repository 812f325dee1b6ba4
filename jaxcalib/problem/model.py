"""A model maps controls `x[n, d]` and parameters `theta[p]` to a Gaussian over `n·q` outputs."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcalib._util.arrays import labelled
from jaxcalib._util.callables import Carried, check_order
from jaxcalib._util.modules import with_fields
from jaxcalib._util.names import Names
from jaxcalib.gaussian import Diagonal, Gaussian
from jaxcalib.problem.solvers import guarded, solves
from jaxcalib.space.box import Box
from jaxcalib.space.prior import Prior


class NamedOutputs(eqx.Module):
    """A model's outputs and their `names`. `ordered` is false for a dict, whose keys JAX sorts."""

    outputs: Float[Array, "..."]
    names: Names | None = eqx.field(static=True)
    ordered: bool = eqx.field(static=True, default=True)


class AbstractModel(eqx.Module):
    """What a `Problem` needs of a model. An exact model has to define only `mean`."""

    @abstractmethod
    def mean(self, x: Float[Array, "n d"], theta: Float[Array, " p"]) -> Float[Array, "n *q"]:
        """The outputs at each row of `x`; `[n]` for a model with a scalar output."""

    def named(self, x: Float[Array, "n d"], theta: Float[Array, " p"]) -> NamedOutputs:
        """`mean`, with the outputs' names."""
        return NamedOutputs(self.mean(x, theta), self.output_names)

    def gaussian(self, x: Float[Array, "n d"], theta: Float[Array, " p"]) -> Gaussian:
        """The outputs, flattened row by row, with the model's uncertainty about them."""
        mean = self.mean(x, theta).ravel()
        return Diagonal(mean, jnp.zeros(mean.shape))

    def marginals(self, x: Float[Array, "n d"], theta: Float[Array, " p"]) -> tuple[Array, Array]:
        """The mean and the variance of each output alone, both shaped as `mean`."""
        mean = self.mean(x, theta)
        return mean, jnp.zeros(mean.shape)

    def mean_only(self) -> "AbstractModel":
        """The model without its uncertainty."""
        return self

    def check_spaces(self, domain: Box | None, prior: Prior) -> Box | None:
        """Refuse a domain or a prior that the model was not made for; return the domain to use."""
        return domain

    def check_varied(self, names: Names) -> None:
        """Refuse if the model cannot tell the effect of one of these inputs."""

    def prepare(self, x: Float[Array, "n d"], prior: Prior) -> None:
        """Do whatever must be done on the host before the model is traced."""

    @property
    def output_names(self) -> Names | None:
        """The names of the outputs, if they are known without a call."""
        return None

    @property
    def exact(self) -> bool:
        """Whether the model's outputs are certain."""
        return True

    @property
    def approximate(self) -> bool:
        """Whether its outputs stand for a simulator's, and so may stray from their proper range."""
        return not self.exact

    @property
    def differentiable(self) -> bool:
        """Whether JAX can take gradients through the model."""
        return True

    def solves(self, x: Float[Array, "n d"], parameters: int) -> bool:
        """Whether it runs a solver, which is slow and may lack some derivatives."""
        return False

    def for_domain(self, domain: Box | None) -> "AbstractModel":
        """The model for controls that have this `domain`."""
        return self

    @property
    def cost(self) -> int:
        """Roughly how many numbers `mean` holds in memory for each point; it sets block sizes."""
        return 4

    def gaussian_cost(self, points: int, size: int) -> int:
        """Roughly how many numbers `gaussian` holds, for `size` outputs in all at `points`."""
        return points * self.cost + size * (1 if self.exact else min(size, 32 * points))

    @property
    def covariance_operations(self) -> int:
        """Roughly how many arithmetic operations the covariance takes for each point."""
        return 0


class Model(AbstractModel):
    """An exact JAX model: a function, or a callable pytree whose arrays gradients reach.

    `fn(x[d], theta[p])` returns a scalar or `[q]`. With `batched=True`, `fn(x[n, d], theta[p])`
    returns `[n]` or `[n, q]`, as suits an ODE that is solved once for all times. Its rows then
    arrive in order of `time`: the index of a control, by default the one called `t` or `time`, or
    else the first. `sort=False` leaves them as they are. Outputs in a dict are matched to the
    measurements by name. Where a solver fails, the outputs are NaN.

    >>> model = jc.Model(lambda x, theta: theta[0] * jnp.cumsum(x[:, 0]), batched=True)
    >>> model.mean(jnp.ones((3, 1)), jnp.array([2.0])).tolist()
    [2.0, 4.0, 6.0]
    """

    fn: Carried
    batched: bool = eqx.field(static=True)
    time: int | None = eqx.field(static=True)
    sort: bool = eqx.field(static=True)

    def __init__(
        self,
        fn: Callable[..., Any],
        *,
        batched: bool = False,
        time: int | None = None,
        sort: bool = True,
    ) -> None:
        if not callable(fn):
            raise TypeError(f"A model is a function of (x, theta) or a surrogate; got {fn!r}.")
        check_order(fn, "x", "theta")
        self.fn, self.batched, self.time, self.sort = Carried(fn), batched, time, sort

    def for_domain(self, domain: Box | None) -> "Model":
        names = [name.lower() for name in domain.names] if domain and self.time is None else []
        places = [names.index(name) for name in ("time", "t") if name in names]
        return with_fields(self, time=places[0]) if self.batched and any(places[:1]) else self

    def solves(self, x: Array, parameters: int) -> bool:
        shapes = x.shape if self.batched else x.shape[1:], (parameters,)
        return solves(_call, self.fn, *(jax.ShapeDtypeStruct(shape, float) for shape in shapes))

    def mean(self, x: Array, theta: Array) -> Array:
        return self.named(x, theta).outputs

    def named(self, x: Array, theta: Array) -> NamedOutputs:
        def call(x: Array) -> NamedOutputs:
            return guarded(_call, self.fn, x, theta)

        order = None
        if self.batched and self.sort and x.size > len(x[0]) > 0:
            if not -x.shape[1] <= (self.time or 0) < x.shape[1]:
                raise ValueError(f"time={self.time} is no index of {x.shape[1]} control(s).")
            order = jnp.argsort(x[:, self.time or 0])
        try:
            result = (
                jax.vmap(call)(x) if not self.batched else call(x if order is None else x[order])
            )
        except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
            raise TypeError(
                "JAX cannot trace this model. Write it with jax.numpy, or wrap a cheap NumPy "
                "simulator as jc.black_box(fn), or give an expensive one to jc.calibrate."
            ) from error
        outputs = result.outputs
        if outputs.ndim not in (1, 2) or len(outputs) != len(x):
            got = outputs.shape if self.batched else outputs.shape[1:]
            wanted = f"({len(x)},) or ({len(x)}, q)" if self.batched else "a scalar or (q,)"
            raise ValueError(f"The model returned shape {got}; it must return {wanted}.")
        return result if order is None else with_fields(result, outputs=outputs[jnp.argsort(order)])


@jax.jit
def _call(fn: Carried, x: Array, theta: Array) -> NamedOutputs:
    returned = fn(x, theta)
    outputs, names = labelled(returned, "The model's output")
    return NamedOutputs(jnp.asarray(outputs), names, not isinstance(returned, Mapping))


@jax.jit
def _checked_call(model: AbstractModel, x: Array, theta: Array) -> NamedOutputs:
    if isinstance(model, Model):
        shape = x.shape if model.batched else x.shape[1:]
        model.fn.check_indexing("model", x=shape, theta=theta.shape)
    return model.named(x, theta)


def output_structure(model: AbstractModel, x: Float[Array, "n d"], parameters: int) -> NamedOutputs:
    """The shape and names of the outputs at `x`, from one cached trace that computes nothing."""
    return _checked_call.eval_shape(model, x, jax.ShapeDtypeStruct((parameters,), float))
