"""A model, a prior and the noise, which together give the Gaussian of the observations."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcalib._util.arrays import is_traced, require_float64, table
from jaxcalib._util.callables import renewed
from jaxcalib._util.names import grouped
from jaxcalib.data import Observations
from jaxcalib.gaussian import Gaussian, independent_sum
from jaxcalib.problem.discrepancy import Discrepancy, ReferenceScales
from jaxcalib.problem.distributions import Distributions
from jaxcalib.problem.families.continuous import NormalFamily
from jaxcalib.problem.matching import NEEDS_NORMAL_ERRORS, check_controls, check_outputs
from jaxcalib.problem.measurements import Measurements
from jaxcalib.problem.model import AbstractModel, Model, output_structure
from jaxcalib.problem.noise import NoiseModel
from jaxcalib.problem.replicates import Pooled, Rows, once_a_point
from jaxcalib.space.box import Box
from jaxcalib.space.prior import Prior, as_prior
from jaxcalib.space.sobol import fixed_points

# Without data, the outputs' spread is judged at this many points and prior draws. It only sets the
# scale of a wide prior, so few suffice.
_REFERENCE_POINTS, _REFERENCE_DRAWS = 16, 8


class Problem(eqx.Module):
    """What is being calibrated, and how it is measured.

    Its methods take `values`: the free parameters, then any nuisances, in the order of `names`.

    Args:
        model: A JAX function or callable pytree `(x[d], theta[p]) -> scalar or [q]`, a `Model`, a
            `black_box`, a surrogate, or `surrogate.mean_only()`.
        prior: The parameters' prior.
        noise_sd: A number; a function `(x, mean, theta) -> sd`; a NumPyro distribution, which makes
            it unknown; or a list of these, one for each output, or a dict by the outputs' names. It
            may be left out if the observations carry their own errors.
        likelihood: For other errors, in place of `noise_sd`: one of `jc.likelihoods`; a function
            `(x, mean, theta) -> NumPyro distribution`; or a list or dict of these, by output.
        domain: The controls' ranges, to check points against. A surrogate brings its own.
        discrepancy: A `Discrepancy`, if the model may be biased.
        output_coordinates: Passed on to the `discrepancy`.

    >>> problem = jc.Problem(lambda x, theta: theta[0] * x[0], prior, noise_sd=dist.HalfNormal(1))
    >>> problem.names
    ('a', 'noise_sd')
    """

    model: AbstractModel
    prior: Prior
    noise: NoiseModel | None
    domain: Box | None
    discrepancy: Discrepancy | None

    def __init__(
        self,
        model: Any,
        prior: Prior | Box,
        noise_sd: Any = None,
        *,
        likelihood: Any = None,
        domain: Box | None = None,
        discrepancy: Discrepancy | None = None,
        output_coordinates: Any = None,
    ) -> None:
        require_float64()
        model = renewed(model) if isinstance(model, Model) else model
        self.model = model if isinstance(model, AbstractModel) else Model(model)
        self.prior = as_prior(prior)
        self.domain = self.model.check_spaces(domain, self.prior)
        self.model = self.model.for_domain(self.domain)
        noise = NoiseModel.of(noise_sd, likelihood)
        self.noise = noise and noise.arranged(self.model.output_names).for_domain(self.domain)
        if not isinstance(discrepancy, Discrepancy | None):
            raise TypeError(f"discrepancy= takes jc.Discrepancy() or None; got {discrepancy!r}.")
        if discrepancy is not None and output_coordinates is not None:
            arguments = discrepancy.stored() | {"output_coordinates": output_coordinates}
            discrepancy = Discrepancy(**arguments)
        self.discrepancy = discrepancy and renewed(discrepancy).for_domain(self.domain)
        if discrepancy is not None and noise is not None and not noise.gaussian:
            raise ValueError(NEEDS_NORMAL_ERRORS)
        # Joining the priors refuses a parameter that has the name of a nuisance.
        _joint_prior(self.prior, self.noise, self.discrepancy)
        if not self.prior.free:
            raise ValueError("Every parameter is fixed; give at least one a range or distribution.")

    def __repr__(self) -> str:
        return f"Problem({type(self.model).__name__}; unknowns: {', '.join(self.names)})"

    def points(self, x: Any, name: str = "x", data: Observations | None = None) -> Array:
        """`x` as checked rows of controls; `None` is the one point of a model without controls.

        Without a domain, named columns are put in the order of the `data`'s.
        """
        x, names = np.zeros((1, 0)) if x is None else x, None if data is None else data.columns.x
        x = table(x, name, names) if self.domain is None else self.domain.rows(x, name)
        self.prepare(x)
        return x

    def prepare(self, x: Float[Array, "n d"]) -> None:
        """Let a black box learn the shape of its output, if `x` is known."""
        if not is_traced((x, self.prior)):
            self.model.prepare(x, self.prior)

    def check(self, data: Observations) -> Observations:
        """`data` with its columns in the model's order. Data that do not fit raise an error."""
        data = check_controls(data, self.domain)
        self.model.check_varied(self.prior.free)
        outputs = output_structure(self.model, self.points(data.x), len(self.prior))
        return check_outputs(data, outputs, self.noise, self.discrepancy)

    def need_gradients(self, task: str) -> None:
        """Refuse the `task` if the model has no gradients."""
        if not self.model.differentiable:
            raise TypeError(
                f"{task} needs gradients, which a black_box model lacks. Fit a surrogate to it "
                "with jc.fit_surrogate, or write it with jax.numpy."
            )

    @property
    def unknowns(self) -> Prior:
        """The joint prior of the parameters and then the nuisances, such as an unknown noise."""
        return _joint_prior(self.prior, self.noise, self.discrepancy)

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the `values`: the free parameters, then the nuisances."""
        return self.unknowns.free

    @property
    def places(self) -> dict[str, int | slice]:
        """Where each name lies among the `values`, with a vector parameter as one."""
        free = self.prior.free
        return grouped(free) | {name: i for i, name in enumerate(self.names) if i >= len(free)}

    @property
    def independent(self) -> bool:
        """Whether the measurement noise is the only error."""
        return self.model.exact and self.discrepancy is None

    def plain(self, data: Observations | None = None) -> bool:
        """Whether the noise is normal, additive and independent, and no `data` are censored."""
        return (self.noise is None or self.noise.plain) and not (data is not None and data.censored)

    @property
    def constant_covariance(self) -> bool:
        """Whether the observations' covariance is the same for all `values`."""
        return self.independent and (self.noise is None or self.noise.constant)

    def plug_in(self) -> "Problem":
        """The same problem with a surrogate's mean taken as exact."""
        model = self.model.mean_only()
        return self if model is self.model else eqx.tree_at(lambda p: p.model, self, model)

    def unbiased(self) -> "Problem":
        """The same problem without its discrepancy."""
        return (
            self if self.discrepancy is None else eqx.tree_at(lambda p: p.discrepancy, self, None)
        )

    def output_shape(self, x: Float[Array, "n d"]) -> tuple[int, ...]:
        """The shape of the outputs at `x`: `(n,)` or `(n, q)`."""
        return output_structure(self.model, x, len(self.prior)).outputs.shape

    def size(self, x: Float[Array, "n d"]) -> int:
        """How many numbers are measured at `x`."""
        return int(np.prod(self.output_shape(x)))

    def cost(self, x: Float[Array, "n d"]) -> int:
        """Roughly how many numbers one Gaussian at `x` holds in memory, which sets block sizes."""
        size = self.size(x)
        if self.discrepancy is None:
            return self.model.gaussian_cost(len(x), size)
        if self.model.exact and self.discrepancy.is_quasiseparable(x):
            rank = 16  # The numbers in one row of a quasiseparable factor.
        else:
            rank = min(size, self.discrepancy.rank(len(x)))
        return len(x) * self.model.cost + size * rank

    def theta(self, values: Float[Array, " unknowns"]) -> Float[Array, " p"]:
        """The parameters that the model receives: the fixed ones too, and no nuisances."""
        return self.prior.complete(values[: len(self.prior.free)])

    def distributions(
        self, x: Array, mean: Float[Array, "n *q"], values: Array, data: Observations | None = None
    ) -> Distributions:
        """The distribution of each measurement at `x`, where the model predicts `mean`.

        The first rows of `x` may be those of `data`, whose own sds and limits then apply to them.
        """
        if self.noise is None:
            family = NormalFamily(mean, jnp.zeros(mean.shape))
            result = Distributions((family,), (tuple(range(mean[0].size)),))
        else:
            unknown, measured = values[len(self.prior.free) :], len(data or ())
            result = self.noise.distributions(x, mean, self.theta(values), unknown, measured)
        return result if data is None else result.of_data(data)

    def noise_sd(self, x: Array, mean: Float[Array, "n *q"], values: Array) -> Float[Array, "n *q"]:
        """The sd of a measurement of each output, where the model predicts `mean`."""
        sd = self.distributions(x, mean, values).map(lambda family: family.spread)
        return sd.reshape(mean.shape)

    def log_likelihood(self, data: Observations, values: Float[Array, " unknowns"]) -> Array:
        """The log density of the `data`."""
        if not self.plain(data):
            measurements = self.measurements(data.x, values, data.seen, data)
            if measurements.independent:
                return measurements.log_probs(data.readings).sum()
            return data.log_likelihood(measurements.gaussian(data.readings, data.flat))
        return data.log_likelihood(self.observed(data, values))

    def observed(self, data: Observations, values: Float[Array, " unknowns"]) -> Gaussian:
        """A Gaussian whose density at `data.flat` is the likelihood of the `values`."""
        return self.gaussian(data.x, values, data.seen, data)

    def gain(self, data: Observations, values: Float[Array, " unknowns"]) -> Float[Array, " m"]:
        """How much each number of `observed` moves with the model's output there."""
        if self.plain(data):
            return data.seen
        return self.measurements(data.x, values, data.seen, data).gain(data.readings)

    def measurements(
        self,
        x: Float[Array, "n d"],
        values: Float[Array, " unknowns"],
        weight: Float[Array, " m"] | None = None,
        data: Observations | None = None,
        apart: bool = False,
    ) -> Measurements:
        """The measurements at `x` under any likelihood. The arguments are those of `gaussian`.

        If they are `apart`, the errors in the rows after the `data` are part of no series.
        """
        theta, shape = self.theta(values), self.output_shape(x)
        weight = jnp.ones(self.size(x)) if weight is None else weight
        outputs, bias = None, None
        if self.model.exact:
            mean = self.model.gaussian(x, theta).mean
        else:
            outputs = once_a_point(lambda rows: self.model.gaussian(x[rows], theta), len(x), data)
            mean = outputs.mean
        used = weight > 0
        mean = jnp.where(used | jnp.isfinite(mean), mean, 1.0)
        distributions = self.distributions(x, mean.reshape(shape), values, data)
        if self.model.approximate:
            distributions = distributions.for_surrogate(outputs, data)
        else:
            distributions = distributions.inside(jnp.zeros(len(mean)), kept=used)
        if self.discrepancy is not None:
            by_row = mean.reshape(shape)
            bias = once_a_point(lambda r: self._bias(x[r], by_row[r], values, data), len(x), data)
        if self.noise is None or not self.noise.serial:
            return Measurements(distributions, weight, outputs, bias, None)
        if data is not None and data.links is not None and len(x) == len(data):
            links = data.links
        else:
            linked = used & (np.arange(len(used)) < data.y.size) if apart and data else used
            links = self.noise.links(x, linked.reshape(len(x), -1))
        return Measurements(distributions, weight, outputs, bias, links, self.noise.separate)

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
        may be those of `data`, whose `sd` or `cov` then applies to them. Unless the noise is
        `plain`, this is the working Gaussian of `measurements.py`.
        """
        if not self.plain(data):
            known = (jnp.zeros(0),) * 2 if data is None else (data.readings, data.flat)
            return self.measurements(x, values, weight, data).gaussian(*known)
        reality = self._reality(x, values, data)
        size, mean = len(reality.mean), reality.mean.reshape(self.output_shape(x))
        noise_sd = self.noise_sd(x, mean, values).ravel()
        sd = data.sd_of_means(noise_sd) if isinstance(data, Pooled) else noise_sd
        if data is not None and (data.sd is not None or data.cov is not None):
            data_sd = jnp.zeros(data.y.size) if data.sd is None else data.sd.ravel()
            data_sd = jnp.where(jnp.isnan(data_sd), sd[: data.y.size], data_sd)
            sd = jnp.concatenate([data_sd, sd[data.y.size :]])
        if weight is None:
            measured = reality.measured(jnp.ones(size), sd**2)
        else:
            # The inner `where` keeps the gradient finite at a weight of 0.
            used = weight > 0
            gain = jnp.where(used, jnp.sqrt(jnp.where(used, weight, 1.0)), 0.0)
            reality = reality.with_mean(jnp.where(used, reality.mean, 0.0))
            measured = reality.measured(gain, jnp.where(used, sd, 1.0) ** 2)
        if data is not None and data.cov is not None:
            cov = data.cov * jnp.outer(data.seen, data.seen)
            return measured.plus(jnp.pad(cov, (0, size - len(cov))))
        return data.with_scatter(measured, noise_sd) if isinstance(data, Pooled) else measured

    def _reality(self, x: Array, values: Array, data: Observations | None) -> Gaussian:
        """The model plus the discrepancy at `x`, without noise."""

        def biased_model(rows: Rows) -> Gaussian:
            outputs = self.model.gaussian(x[rows], self.theta(values))
            if self.discrepancy is None:
                return outputs
            mean = outputs.mean.reshape(self.output_shape(x[rows]))
            return independent_sum(outputs, self._bias(x[rows], mean, values, data))

        return once_a_point(biased_model, len(x), None if self.independent else data)

    def _bias(self, x: Array, mean: Array, values: Array, data: Observations | None) -> Gaussian:
        assert self.discrepancy is not None
        nuisances = values[len(values) - len(self.discrepancy.prior.free) :]
        scales = self._reference_scales(x, data)
        if self.noise is not None and not self.noise.plain:
            logs = self.noise.logs(scales.outputs.shape[1])[None]
            outputs = jnp.log(jnp.where(scales.outputs > 0, scales.outputs, jnp.nan))
            scales = scales._replace(outputs=jnp.where(logs, outputs, scales.outputs))
        return self.discrepancy.gaussian(x, mean, self.theta(values), nuisances, scales)

    def _reference_scales(self, x: Array, data: Observations | None) -> ReferenceScales:
        """The scales of the data or, without data, of the model over the domain and the prior."""
        if data is not None:
            y = data.unpooled_y if isinstance(data, Pooled) else data.y.reshape(len(data), -1)
            return ReferenceScales(self.domain, data.x, y)
        if self.domain is not None and len(self.domain):
            # Sorted, since a model that solves an ODE needs its times in order.
            unit = fixed_points(_REFERENCE_POINTS, len(self.domain))
            x = self.domain.from_unit(jnp.asarray(unit[unit[:, 0].argsort()]))
        elif self.domain is not None:
            x = x[:1]
        theta = jax.vmap(self.prior.theta)(self.prior.fixed_latent_sample(_REFERENCE_DRAWS))
        outputs = jax.vmap(self.model.mean, (None, 0))(x, theta).reshape(len(theta) * len(x), -1)
        return jax.lax.stop_gradient(ReferenceScales(self.domain, x, outputs))


def _joint_prior(prior: Prior, *nuisances: NoiseModel | Discrepancy | None) -> Prior:
    for part in nuisances:
        prior = prior if part is None else prior.join(part.prior)
    return prior
