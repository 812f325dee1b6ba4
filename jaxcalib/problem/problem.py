"""A model, a prior and the noise: together, the Gaussian of the observations."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcalib._util.arrays import is_traced, require_float64, table
from jaxcalib._util.callables import renewed
from jaxcalib._util.names import listed
from jaxcalib.data import Observations
from jaxcalib.gaussian import Gaussian, independent_sum
from jaxcalib.problem.black_box import BlackBox
from jaxcalib.problem.discrepancy import Discrepancy, Yardstick
from jaxcalib.problem.matching import outputs_in_order
from jaxcalib.problem.model import AbstractModel, Model, Returned
from jaxcalib.problem.noise import Noise
from jaxcalib.problem.replicates import Pooled
from jaxcalib.space.box import Box
from jaxcalib.space.prior import Prior, as_prior
from jaxcalib.space.sobol import unit_points
from jaxcalib.surrogate.coverage import refuse_constant, warn_of_wide_prior
from jaxcalib.surrogate.surrogate import Surrogate, surrogate_of


class Problem(eqx.Module):
    """What is being calibrated, and how it is measured.

    Args:
        model: A JAX function or callable pytree `(x[d], theta[p]) -> scalar or [q]`, a `Model`, a
            `black_box`, a surrogate, or `surrogate.mean_only()`.
        prior: The parameters' prior.
        noise_sd: A number; a function `(x, mean, theta) -> sd`; a NumPyro distribution, which makes
            it unknown; or a list of these, one for each output, or a dict by the outputs' names. It
            may be left out if the observations carry their own errors.
        domain: The controls' ranges, to check points against. A surrogate brings its own.
        discrepancy: A `Discrepancy`, if the model may be biased.
        output_coordinates: As for `Discrepancy`, for one that has none of its own.

    >>> problem = jc.Problem(lambda x, theta: theta[0] * x[0], prior, noise_sd=dist.HalfNormal(1))
    >>> problem.names
    ('a', 'noise_sd')
    """

    model: AbstractModel
    prior: Prior
    noise: Noise | None
    domain: Box | None
    discrepancy: Discrepancy | None

    def __init__(
        self,
        model: Any,
        prior: Prior | Box,
        noise_sd: Any = None,
        *,
        domain: Box | None = None,
        discrepancy: Discrepancy | None = None,
        output_coordinates: Any = None,
    ) -> None:
        require_float64()
        model = renewed(model) if isinstance(model, Model) else model
        self.model = model if isinstance(model, AbstractModel) else Model(model)
        self.prior = as_prior(prior)
        self.noise = None if noise_sd is None else Noise(noise_sd).arranged(self.model.output_names)
        if (fitted := surrogate_of(model)) is not None:
            domain = fitted.domain if domain is None else domain
            check_names("parameters", fitted.parameters.names, self.prior.names)
            check_names("controls", fitted.domain.names, domain.names)
            warn_of_wide_prior(fitted.table, self.prior, mean_only=model is not fitted)
        self.domain = domain
        if not isinstance(discrepancy, Discrepancy | None):
            raise TypeError(f"discrepancy= takes jc.Discrepancy() or None; got {discrepancy!r}.")
        if discrepancy is not None and output_coordinates is not None:
            given = discrepancy.given | {"output_coordinates": output_coordinates}
            discrepancy = Discrepancy(**given)
        self.discrepancy = discrepancy and renewed(discrepancy).over(domain)
        _joined(self.prior, self.noise, self.discrepancy)  # Refuses a name that a nuisance has.
        if not self.prior.free:
            raise ValueError("Every parameter is fixed; give at least one a range or distribution.")

    def __repr__(self) -> str:
        return f"Problem({type(self.model).__name__}; unknowns: {', '.join(self.names)})"

    @property
    def unknowns(self) -> Prior:
        """The joint prior of the parameters and then the nuisances, such as an unknown noise."""
        return _joined(self.prior, self.noise, self.discrepancy)

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the `values`: the free parameters, then the nuisances."""
        return self.unknowns.free

    @property
    def constant_covariance(self) -> bool:
        """Whether the observations' covariance is the same for all `values`."""
        return self.independent and (self.noise is None or self.noise.constant)

    @property
    def independent(self) -> bool:
        """Whether the noise is the only error."""
        return self.model.exact and self.discrepancy is None

    def points(self, x: Any, name: str = "x", data: Observations | None = None) -> Array:
        """`x` as checked rows of controls; `None` is the one point of a model without controls.

        Without a domain, named columns follow those of the `data`.
        """
        x, names = np.zeros((1, 0)) if x is None else x, None if data is None else data.columns.x
        x = table(x, name, names) if self.domain is None else self.domain.rows(x, name)
        self.prepare(x)
        return x

    def prepare(self, x: Float[Array, "n d"]) -> None:
        """Let a black box learn the shape of its output, if `x` is known."""
        if isinstance(self.model, BlackBox) and not is_traced((x, self.prior)):
            self.model.probe(x, self.prior)

    def plug_in(self) -> "Problem":
        """The same problem with a surrogate's mean taken as exact."""
        if not isinstance(self.model, Surrogate):
            return self
        return eqx.tree_at(lambda problem: problem.model, self, self.model.mean_only())

    def need_gradients(self, task: str) -> None:
        """Refuse a `task` that the model is too opaque for."""
        if not self.model.differentiable:
            raise TypeError(
                f"{task} needs gradients, which a black_box model lacks. Fit a surrogate to it "
                "with jc.fit_surrogate, or write it with jax.numpy."
            )

    def output_shape(self, x: Float[Array, "n d"]) -> tuple[int, ...]:
        """The shape of the outputs at `x`: `(n,)` or `(n, q)`."""
        return self._returned(x).outputs.shape

    def _returned(self, x: Float[Array, "n d"]) -> Returned:
        return _returned.eval_shape(self.model, x, jax.ShapeDtypeStruct((len(self.prior),), float))

    def size(self, x: Float[Array, "n d"]) -> int:
        """How many numbers are measured at `x`."""
        return int(np.prod(self.output_shape(x)))

    def cost(self, x: Float[Array, "n d"]) -> int:
        """About how many numbers one Gaussian at `x` holds, which sets block sizes."""
        size = self.size(x)
        if self.discrepancy is None:
            return self.model.gaussian_cost(len(x), size)
        if self.model.exact and self.discrepancy.is_markov(x):
            return len(x) * self.model.cost + 16 * size
        return len(x) * self.model.cost + size * min(size, self.discrepancy.rank(len(x)))

    def check(self, data: Observations) -> Observations:
        """`data` with its columns in the model's order, unless this problem cannot describe it."""
        if not isinstance(data, Observations):
            raise TypeError(f"Expected jc.Observations(x, y); got {type(data).__name__}.")
        if (fitted := surrogate_of(self.model)) is not None:
            refuse_constant(fitted.table, fitted.input_names, self.prior.free)
        data = data.arranged(None if self.domain is None else self.domain.names)
        returned = self._returned(self.points(data.x))
        if not returned.ordered and data.columns.y is None and len(returned.names or ()) > 1:
            raise ValueError(
                f"The model names its outputs {listed(returned.names or ())}, but y has no names. "
                "Give y by name too, or return an array."
            )
        data = outputs_in_order(data, returned.names, self.noise, self.discrepancy)
        if np.prod(shape := returned.outputs.shape) != data.y.size:
            raise ValueError(f"y has shape {data.y.shape}, but the model gives shape {shape}.")
        gaps = data.sd is None or (not is_traced(data.sd) and np.isnan(np.asarray(data.sd)).any())
        if self.noise is None and data.cov is None and gaps:
            raise ValueError(
                "The measurement error is missing: give Problem(..., noise_sd=...), or an sd for "
                "every measurement with Observations(..., sd=...)."
            )
        return data

    def theta(self, values: Float[Array, " unknowns"]) -> Float[Array, " p"]:
        """What the model receives."""
        return self.prior.complete(values[: len(self.prior.free)])

    def noise_sd(self, x: Array, mean: Float[Array, "n *q"], values: Array) -> Float[Array, "n *q"]:
        """The sd of a measurement of each output, where the model predicts `mean`."""
        if self.noise is None:
            return jnp.zeros(mean.shape)
        return self.noise.sd(x, mean, self.theta(values), values[len(self.prior.free) :])

    def _yardstick(self, x: Array, data: Observations | None) -> Yardstick:
        """The data, or before there are any, the model over the domain and the prior."""
        if data is not None:
            y = data.every_y if isinstance(data, Pooled) else data.y.reshape(len(data), -1)
            return Yardstick(self.domain, data.x, y)
        if self.domain is not None:
            x = self.domain.from_unit(unit_points(jax.random.key(0), 16, len(self.domain)))
            x = x[jnp.argsort(x[:, 0])] if len(self.domain) else x[:1]
        outputs = jax.vmap(self.model.mean, (None, 0))(x, self.prior.sample(jax.random.key(0), 8))
        found = Yardstick(self.domain, x, outputs.reshape(8 * len(x), -1))
        return jax.lax.stop_gradient(found)

    def _outputs(self, x: Array, values: Array, data: Observations | None) -> Gaussian:
        """Reality at `x`, before it is measured. Replicates are computed once."""
        if data is not None and data.originals and not self.independent:
            originals = np.append(data.originals, np.arange(len(data), len(x))).astype(int)
            distinct, places = np.unique(originals, return_inverse=True)
            outputs = self._distinct_outputs(x[distinct], values, data)
            return outputs.repeated(
                np.arange(len(outputs.mean)).reshape(len(distinct), -1)[places].ravel()
            )
        return self._distinct_outputs(x, values, data)

    def _distinct_outputs(self, x: Array, values: Array, data: Observations | None) -> Gaussian:
        outputs = self.model.gaussian(x, theta := self.theta(values))
        if self.discrepancy is None:
            return outputs
        own = values[len(values) - len(self.discrepancy.prior.free) :]
        mean, yardstick = outputs.mean.reshape(self.output_shape(x)), self._yardstick(x, data)
        return independent_sum(outputs, self.discrepancy.gaussian(x, mean, theta, own, yardstick))

    def gaussian(
        self,
        x: Float[Array, "n d"],
        values: Float[Array, " unknowns"],
        weight: Float[Array, " m"] | None = None,
        data: Observations | None = None,
    ) -> Gaussian:
        """The distribution of the measurements at `x`, flattened row by row, given `values`.

        A measurement of `weight` w has w times the usual precision. It is returned multiplied by
        √w, so that one of weight 0 is standard normal whatever the `values`. The first rows of `x`
        may be those of `data`, whose own errors then apply.
        """
        outputs = self._outputs(x, values, data)
        size, mean = len(outputs.mean), outputs.mean.reshape(self.output_shape(x))
        noise_sd = self.noise_sd(x, mean, values).ravel()
        sd = data.sd_of_means(noise_sd) if isinstance(data, Pooled) else noise_sd
        if data is not None and (data.sd is not None or data.cov is not None):
            own = jnp.zeros(data.y.size) if data.sd is None else data.sd.ravel()
            sd = jnp.concatenate([jnp.where(jnp.isnan(own), sd[: len(own)], own), sd[len(own) :]])
        if weight is None:
            measured = outputs.measured(jnp.ones(size), sd**2)
        else:
            used = weight > 0
            gain = jnp.where(used, jnp.sqrt(jnp.where(used, weight, 1.0)), 0.0)
            outputs = eqx.tree_at(lambda g: g.mean, outputs, jnp.where(used, outputs.mean, 0.0))
            measured = outputs.measured(gain, jnp.where(used, sd, 1.0) ** 2)
        if data is not None and data.cov is not None:
            cov = data.cov * jnp.outer(data.seen, data.seen)
            return measured.plus(jnp.pad(cov, (0, size - len(cov))))
        return data.with_scatter(measured, noise_sd) if isinstance(data, Pooled) else measured

    def observed(self, data: Observations, values: Float[Array, " unknowns"]) -> Gaussian:
        """The distribution of `data.flat` given `values`."""
        return self.gaussian(data.x, values, data.seen, data)


def _joined(prior: Prior, *nuisances: Noise | Discrepancy | None) -> Prior:
    for part in nuisances:
        prior = prior if part is None else prior.join(part.prior)
    return prior


@jax.jit
def _returned(model: AbstractModel, x: Array, theta: Array) -> Returned:
    if isinstance(model, Model):
        shape = x.shape if model.batched else x.shape[1:]
        model.fn.check_indexing("model", x=shape, theta=theta.shape)
    return model.returned(x, theta)


def check_names(kind: str, expected: tuple[str, ...], given: tuple[str, ...]) -> None:
    """Refuse variables that are not those expected, in that order."""
    if expected != given:
        raise ValueError(f"Expected the {kind} {expected}, in that order; got {given}.")
