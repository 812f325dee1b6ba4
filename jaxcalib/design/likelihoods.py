"""The log likelihood of any data set at every shared node, as one matrix product.

`log N(y; μ, V)` is linear in the features `[y yᵀ, y, 1]`, so each node is a column of coefficients
and a block of data sets is a block of rows.
"""

from abc import abstractmethod

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcalib._util.mapping import blocked
from jaxcalib.design.experiment import Experiment
from jaxcalib.design.forecast import Forecast
from jaxcalib.gaussian import Diagonal, Gaussian, standard_log_prob
from jaxcalib.problem.families.counts import CountFamily

# Beyond this many measured numbers the quadratic features cost more than direct solves.
_MAX_FEATURED = 128
# The best of this many nodes is usually near enough to the best of all for `exp` not to overflow.
_PILOT_NODES = 64
# It is, if no log likelihood can exceed it by more than this: squared weights then stay finite.
_SAFE_EXCESS = 300


class NodeLikelihoods(eqx.Module):
    """Every node's log likelihood as a function of the new measurements.

    `ceiling` is an upper bound on all of them. `log_given` is each node's log likelihood of the
    given data.
    """

    ceiling: Float[Array, ""]
    log_given: Float[Array, " K"]

    @abstractmethod
    def __call__(self, y: Float[Array, " m"], count: int | None = None) -> Float[Array, " K"]:
        """The log likelihood of `y` at all the nodes, or at the first `count`."""

    @property
    def footprint(self) -> int:
        """About how many numbers one call keeps in memory."""
        return len(self.log_given)

    def shifts(self, y: Float[Array, "N m"]) -> Float[Array, " N"]:
        """For each data set, a number to subtract from its log likelihoods before `exp`."""
        fixed, y = jax.lax.stop_gradient((self, y))
        nodes = len(self.log_given)
        pilot = min(_PILOT_NODES, nodes)
        guess = blocked(lambda y: fixed(y, pilot).max(), y, self.footprint * pilot // nodes)
        return jax.lax.cond(
            (fixed.ceiling - guess < _SAFE_EXCESS).all(),
            lambda: guess,
            lambda: blocked(lambda y: fixed(y).max(), y, self.footprint),
        )


class _CommonCovariance(NodeLikelihoods):
    """One covariance for all nodes: the features are the whitened data, their norm² and 1."""

    centred: Gaussian
    coefficients: Float[Array, "features K"]

    def __call__(self, y: Array, count: int | None = None) -> Array:
        white = self.centred.whiten(y - self.centred.mean)
        features = jnp.concatenate([white, jnp.stack([white @ white, jnp.ones(())])])
        return features @ self.coefficients[:, :count]


class _NodeCovariances(NodeLikelihoods):
    """The features are products of pairs, or only squares if the covariances are diagonal."""

    centre: Float[Array, " m"]
    coefficients: Float[Array, "features K"]
    diagonal: bool = eqx.field(static=True)

    def __call__(self, y: Array, count: int | None = None) -> Array:
        y = y - self.centre
        pairs = y**2 if self.diagonal else jnp.outer(y, y)[np.triu_indices(len(y))]
        return jnp.concatenate([pairs, y, jnp.ones(1)]) @ self.coefficients[:, :count]


class _Counts(NodeLikelihoods):
    """Counts whose numbers are known: the log of a ratio to one `reference` node is linear in y."""

    reference: Forecast
    coefficients: Float[Array, "features K"]

    @classmethod
    def of(cls, forecasts: Forecast, log_given: Array) -> "_Counts":
        def column(forecast: Forecast) -> Array:
            measurements = forecast.measurements
            natural = measurements.distributions.map(lambda family: family.natural)
            natural = jnp.where(measurements.weight > 0, natural, 0.0)
            return jnp.append(natural, forecast.log_prob(jnp.zeros(len(natural))))

        columns, reference = jax.vmap(column)(forecasts), jax.tree.map(lambda a: a[0], forecasts)
        return cls(jnp.zeros(()), log_given, reference, (columns - columns[:1]).T)

    def __call__(self, y: Array, count: int | None = None) -> Array:
        return jnp.append(y, 1.0) @ self.coefficients[:, :count] + self.reference.log_prob(y)


class _Direct(NodeLikelihoods):
    """No features: a log density for each node and data set."""

    distributions: Gaussian | Forecast
    size: int = eqx.field(static=True)

    def __call__(self, y: Array, count: int | None = None) -> Array:
        distributions = jax.tree.map(lambda part: part[:count], self.distributions)
        return jax.vmap(lambda distribution: distribution.log_prob(y))(distributions)

    @property
    def footprint(self) -> int:
        # Capped, to keep the blocks of data sets large: each block factorises every node again.
        return min(len(self.log_given) * self.size, 2**16)


def node_likelihoods(experiment: Experiment, nodes: Float[Array, "K latent"]) -> NodeLikelihoods:
    """Evaluate and factorise the model once at each node."""
    log_given, gaussians = blocked(experiment.forecast, nodes, experiment.footprint)
    if isinstance(gaussians, Forecast):
        families = gaussians.measurements.distributions.families
        if experiment.problem.constant_covariance and all(
            isinstance(f, CountFamily) for f in families
        ):
            return _Counts.of(gaussians, log_given)
        ceiling = jax.vmap(lambda forecast: forecast.ceiling)(gaussians).max()
        return _Direct(ceiling, log_given, gaussians, experiment.size)
    means, m = gaussians.mean, experiment.size
    constant = standard_log_prob(jnp.zeros(m)).sum()

    if experiment.problem.constant_covariance:
        first = jax.tree.map(lambda part: part[0], gaussians)
        centred = eqx.tree_at(lambda g: g.mean, first, jax.lax.stop_gradient(means.mean(axis=0)))
        white = centred.whiten((means - centred.mean[None]).T)
        peak = constant - first.half_log_det
        rest = jnp.stack([jnp.full(len(nodes), -0.5), peak - 0.5 * (white**2).sum(axis=0)])
        return _CommonCovariance(peak, log_given, centred, jnp.concatenate([white, rest]))

    diagonal = isinstance(gaussians, Diagonal)
    if m > _MAX_FEATURED and not diagonal:
        peaks = constant - blocked(lambda g: g.half_log_det, gaussians, 32 * m)
        return _Direct(peaks.max(), log_given, gaussians, m)

    # Centre where the nodes are most precise: that keeps the terms that cancel smallest.
    precision = 1 / jax.vmap(lambda g: g.variance)(gaussians)
    centre = jax.lax.stop_gradient((precision * means).sum(axis=0) / precision.sum(axis=0))

    def column(gaussian: Gaussian) -> tuple[Array, Array]:
        offset, peak = gaussian.mean - centre, constant - gaussian.half_log_det
        if diagonal:
            pairs, linear = -0.5 / gaussian.variance, offset / gaussian.variance
        else:
            root = gaussian.whiten(jnp.eye(m))
            inverse = root.T @ root
            pairs = (inverse * (0.5 * np.eye(m) - 1))[np.triu_indices(m)]
            linear = inverse @ offset
        return jnp.concatenate([pairs, linear, (peak - 0.5 * offset @ linear)[None]]), peak

    columns, peaks = blocked(column, gaussians, m if diagonal else m * m)
    return _NodeCovariances(peaks.max(), log_given, centre, columns.T, diagonal)
