"""Rules that choose the next simulator run for a posterior. Adding a rule means adding one class.

Their formulas use the `a` and `t` of `PosteriorState.look_ahead`, and `E` is over the posterior.
"""

from dataclasses import replace
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.special import logsumexp, ndtri
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxcalib._util.mapping import blocked
from jaxcalib.acquisition.base import Alternate, Choice, Rows, Rule
from jaxcalib.acquisition.state import PosteriorState
from jaxcalib.space.sobol import normal_points, unit_points
from jaxcalib.surrogate.training import TrainingSet

__all__ = [
    "EIVAR",
    "Alternate",
    "ExpectedImprovement",
    "Information",
    "MaxVariance",
    "ParameterGain",
    "Rule",
]

# Candidates for `MaxVariance`, which has the whole domain to cover.
_DOMAIN_CANDIDATES = 4096
# The share of the prior that counts as plausible: wide enough to hold a mode that was missed.
_PLAUSIBLE_SHARE = 0.125
# An overconfident surrogate can hide the true mode, so one run in this many inflates its variance.
INFLATION_PERIOD, INFLATION = 5, 16.0
# EIVAR caps the prior density at this quantile, since a pole's square has no finite integral.
_DENSITY_CAP = 0.95
# Draws of the surrogate that estimate an expected improvement, and of the prior for a variance.
_SURROGATE_DRAWS, _PRIOR_DRAWS = 128, 256
# The temperature of the softplus that stands for (·)₊, so that hopeless candidates are ranked too.
_TEMPERATURE = 0.01


class _PosteriorRule(Rule):
    state_type = PosteriorState


def _relative_variance(state: PosteriorState, rows: Rows) -> Float[Array, " C"]:
    """The surrogate's variance at each row, summed over outputs in units of their scales."""
    variance = state.surrogate.marginals(*rows)[1].reshape(len(rows[0]), -1)
    return variance @ state.surrogate.outputs.scale**-2


class MaxVariance(_PosteriorRule):
    """Run where the surrogate is least certain, anywhere in the domain. It needs no data.

    >>> rule = jc.rules.MaxVariance()
    >>> jc.propose_runs(key, jc.Problem(surrogate, prior), None, rule=rule).x.shape
    (1, 1)
    """

    needs_data: ClassVar[bool] = False

    def choose(self, key: PRNGKeyArray, state: PosteriorState) -> Choice:
        domain, prior = state.surrogate.domain, state.problem.prior
        unit = unit_points(key, _DOMAIN_CANDIDATES, len(domain) + prior.dimension)
        z = prior.latent_draws(key, ndtri(unit[:, len(domain) :]))
        rows = domain.from_unit(unit[:, : len(domain)]), jax.vmap(prior.theta)(z)
        return state.best(rows, _relative_variance(state, rows))


class PlausibleVariance(_PosteriorRule):
    """Run where the surrogate is least certain, in the part of the prior that fits best."""

    def choose(self, key: PRNGKeyArray, state: PosteriorState) -> Choice:
        prior = state.problem.prior
        draws = prior.latent_sample(key, len(state.nodes))
        # The nodes supply any unknown noise and discrepancy.
        z = state.nodes.at[:, : prior.dimension].set(draws)
        best = jnp.argsort(-state.target.log_parts(z)[:, 1])[: int(_PLAUSIBLE_SHARE * len(z))]
        rows = replace(state, theta=jax.vmap(prior.theta)(draws[best])).grid
        return state.best(rows, _relative_variance(state, rows))


class Information(_PosteriorRule):
    """Run what reveals most about the measured outputs: the greatest `E[−log(1 − a)]`.

    >>> jc.rules.Information().needs_data
    True
    """

    seeks_information: ClassVar[bool] = True

    def choose(self, key: PRNGKeyArray, state: PosteriorState) -> Choice:
        return state.best(state.grid, state.information(state.grid))


class _InflatingRule(_PosteriorRule):
    """A rule that multiplies the surrogate's variance by `caution` now and then."""

    seeks_information: ClassVar[bool] = True
    caution: float = eqx.field(static=True, default=INFLATION)

    def __check_init__(self) -> None:
        if not self.caution >= 1:
            raise ValueError(f"caution must be 1 or more; got {self.caution!r}.")

    def variance_inflation(self, runs: int) -> float:
        return float(self.caution) if runs % INFLATION_PERIOD == 0 else 1.0


class ParameterGain(_InflatingRule):
    """Run what is expected to change the posterior most. This is the default.

    It maximises the mutual information between the run's output and the parameters,
    `½ log(E[1 − a] + Var t) − ½ E log(1 − a)`, which is the expected fall in the divergence from
    the exact posterior. So as not to lock onto a wrong mode, every fifth run is chosen with the
    surrogate's variance multiplied by `caution`.

    >>> [jc.rules.ParameterGain(caution=4).variance_inflation(runs) for runs in (19, 20, 21)]
    [1.0, 4.0, 1.0]
    """

    def choose(self, key: PRNGKeyArray, state: PosteriorState) -> Choice:
        def terms(a: Array, t: Array, weight: Array) -> tuple[Array, ...]:
            return weight * t, weight * (t**2 - a), weight * jnp.log1p(-a)

        weights = jnp.exp(state.node_log_weights()[0])
        mean_shift, mean_excess, mean_log = state.look_ahead(state.grid, terms, weights)
        merit = jnp.log1p(mean_excess - mean_shift**2) - mean_log
        return state.best(state.grid, merit.sum(axis=0))


class EIVAR(_InflatingRule):
    """Run what most lowers the integrated variance of the posterior density (Sürer et al.).

    It maximises `∫ prior² · likelihood² · exp(t² / (1 + a)) / √(1 − a²)`. `caution` is as for
    `ParameterGain`.

    >>> jc.rules.EIVAR(caution=1).variance_inflation(20)  # The rule as published.
    1.0
    """

    def choose(self, key: PRNGKeyArray, state: PosteriorState) -> Choice:
        prior, box = state.problem.prior, state.surrogate.parameters

        def log_prior(z: Array) -> Array:
            """The prior's log density in the surrogate's coordinates, some of which are logs."""
            theta = prior.theta(z[: prior.dimension])
            log_jacobian = jnp.log(jnp.where(jnp.array(box.log), theta, 1.0)).sum()
            return prior.log_prob(prior.free_values(theta)) + log_jacobian

        def log_reduction(a: Array, t: Array, log_weight: Array) -> Array:
            log_ratio = (t**2 / (1 + a) - 0.5 * jnp.log1p(-(a**2))).sum(axis=0)
            return log_weight + log_ratio + jnp.log(-jnp.expm1(-log_ratio) + 1e-300)

        log_priors = jax.vmap(log_prior)(state.nodes)
        log_priors = jnp.minimum(log_priors, jnp.quantile(log_priors, _DENSITY_CAP))
        log_weights, log_likelihood = state.node_log_weights()
        log_weights += log_likelihood + log_priors
        merit = state.look_ahead(state.grid, log_reduction, log_weights, logsumexp)
        return state.best(state.grid, merit)


class ExpectedImprovement(_PosteriorRule):
    """Run the theta expected to improve most on the least sum of squares (Damblin et al. 2018).

    Args:
        points: Where to run it. `"variance"`: at the one field point where the surrogate is least
            certain. `"tradeoff"`: where that variance times the prior variance of its mean is
            largest. `"all"`: at every field point, before moving to another theta.

    >>> jc.rules.ExpectedImprovement().points
    'variance'
    """

    points: str = eqx.field(static=True, default="variance")

    def __check_init__(self) -> None:
        if self.points not in ("variance", "tradeoff", "all"):
            raise ValueError(f'points= takes "variance", "tradeoff" or "all"; got {self.points!r}.')

    def choose(self, key: PRNGKeyArray, state: PosteriorState) -> Choice:
        if self.points == "all":
            return _at_all_points(key, state)
        surrogate, x = state.surrogate, state.x
        theta = _most_improving(key, state, surrogate.training.mask > 0)
        rows = x, jnp.tile(theta, (len(x), 1))
        merit = _relative_variance(state, rows)
        if self.points == "tradeoff":
            draws = state.problem.prior.sample(key, _PRIOR_DRAWS)
            means = jax.vmap(surrogate.mean, (None, 0))(x, draws)
            merit *= means.var(axis=0).reshape(len(x), -1) @ surrogate.outputs.scale**-2
        return state.best(rows, merit)


def _most_improving(
    key: PRNGKeyArray, state: PosteriorState, incumbents: Bool[Array, " M"]
) -> Float[Array, " p"]:
    """The candidate theta of greatest expected improvement on the best of the `incumbents`."""
    problem, data, runs = state.problem, state.target.data, state.surrogate.training
    free = len(problem.prior.free)
    nuisance = jax.vmap(problem.unknowns.from_latent)(state.nodes)[:, free:].mean(axis=0)
    normal = normal_points(key, _SURROGATE_DRAWS, data.y.size)

    def sums_of_squares(theta: Array) -> Array:
        """One for each draw of the surrogate, in units of the noise."""
        values = jnp.append(problem.prior.free_values(theta), nuisance)
        noise = problem.plug_in().observed(data, values)
        outputs = state.surrogate.gaussian(data.x, theta)
        outputs = outputs.measured(problem.plug_in().gain(data, values), 1e-10 * noise.variance)
        outputs = outputs.with_mean(noise.mean)
        residuals = data.flat[:, None] - jax.vmap(outputs.sample)(normal).T
        return (noise.whiten(residuals) ** 2).sum(axis=0)

    memory = state.target.cost + normal.size
    draws = blocked(sums_of_squares, jnp.concatenate([runs.theta, state.theta]), memory)
    at_runs, at_candidates = jnp.split(draws, [len(runs.theta)])
    least = jnp.where(incumbents, at_runs.mean(axis=1), jnp.inf).min()
    gain = (least - at_candidates) / _TEMPERATURE
    log_gain = jnp.where(gain < -30, gain, jnp.log(jax.nn.softplus(gain)))  # Without underflow.
    return state.best(state.grid, jnp.repeat(logsumexp(log_gain, axis=1), len(state.x)))[1]


def _at_all_points(key: PRNGKeyArray, state: PosteriorState) -> Choice:
    """The last run's theta at its next field point; or a new theta, if none is left."""
    x, runs = state.target.data.x, state.surrogate.training

    def points_run(table: TrainingSet, theta: Array) -> Bool[Array, " n"]:
        same = (table.theta == theta[None]).all(axis=1) & (table.mask > 0)
        return ((x[:, None] == table.x[None]).all(axis=2) & same[None]).any(axis=1)

    # Only a theta that was run at every point has an exact sum of squares.
    complete = jax.vmap(lambda theta: points_run(runs, theta).all())(runs.theta) & (runs.mask > 0)
    new_theta = _most_improving(key, state, jnp.where(complete.any(), complete, runs.mask > 0))
    last_theta = runs.theta[runs.mask.sum().astype(int) - 1]
    done = points_run(runs, last_theta)
    to_do = ~done & ~points_run(state.failed, last_theta)
    unfinished = done.any() & to_do.any()
    return x[jnp.where(unfinished, to_do.argmax(), 0)], jnp.where(unfinished, last_theta, new_theta)
