"""Rules that choose the next run of an expensive cost. Adding a rule means adding one class."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcalib._util.mapping import blocked
from jaxcalib.acquisition.base import Alternate, Choice, Rule
from jaxcalib.gaussian import standard_log_prob
from jaxcalib.robust.environment import points_with_faces
from jaxcalib.robust.margin import Margin, PredictedCost, covariance, joined
from jaxcalib.robust.objectives import MostProbable, Objective, Threshold
from jaxcalib.robust.state import RobustState

__all__ = ["AKMCS", "PEI", "Alternate", "GoalOriented", "IntegratedVariance", "LookAhead", "Rule"]

# The candidate thetas of PEI in each environment.
_PEI_CANDIDATES = 16
# A fitted process is often overconfident, so a look-ahead multiplies its sd by at least this; and
# by more if that leaves fewer nodes than the second number within one sd of the boundary.
_SD_INFLATION, _UNCERTAIN_NODES = 2.0, 4
# Where `GoalOriented` looks, as shares of the way from the estimate to points all over the box.
_REACHES = np.concatenate([np.ones(32), np.geomspace(0.5, 0.01, 31), [0.0]])
# Its optimism is uniform up to this many sds, so that it explores and refines in turn.
_MAX_OPTIMISM = 2.5


class _RobustRule(Rule):
    state_type = RobustState


def log_improvement(z: Array) -> Array:
    """`log E(z + N(0, 1))₊`, by its asymptote where the plain formula would underflow."""
    plain = jnp.log(z * ndtr(z) + jnp.exp(standard_log_prob(z)))
    return jnp.where(z > -20, plain, standard_log_prob(z) - jnp.log(z**2 + 3))


class PEI(_RobustRule):
    """Profile expected improvement (Ginsbourger et al. 2014), which learns `θ*(u)` and `J*(u)`.

    It maximises `E(f(u) − Y(θ, u))₊`, where `f(u)` is the larger of `J*(u)` and the lowest run.
    """

    def choose(self, key: PRNGKeyArray, state: RobustState) -> Choice:
        point, (spread, rows) = state.point, state.spread(key, _PEI_CANDIDATES)
        runs = joined(spread, state.at(point.best_unit))
        least = jnp.append(point.least[rows], point.least)
        gain = jnp.maximum(least, state.surrogate.training.y.min()) - runs.mean
        sd = jnp.sqrt(runs.variance)
        return state.best(runs, jnp.log(sd) + log_improvement(gain / sd))


class AKMCS(_RobustRule):
    """Run where acceptability is least certain: the least `|m_Δ| / s_Δ` (Echard et al. 2011).

    The run goes to that point or to its environment's minimiser, whichever has more variance.
    """

    needs_threshold: ClassVar[bool] = True

    def choose(self, key: PRNGKeyArray, state: RobustState) -> Choice:
        nodes = state.boundary_nodes(key)[0]
        at_node = nodes.here.variance >= nodes.a**2 * nodes.best.variance
        allowed, merit = jnp.append(at_node, ~at_node), -jnp.tile(jnp.abs(nodes.score), 2)
        return state.best(joined(nodes.here, nodes.best), jnp.where(allowed, merit, -jnp.inf))


class IntegratedVariance(_RobustRule):
    """Run what most lowers the variance of the margin Δ, integrated over the whole space."""

    def choose(self, key: PRNGKeyArray, state: RobustState) -> Choice:
        nodes = state.even_nodes(key)
        runs = state.candidates(jax.random.fold_in(key, 1), nodes)
        return state.best(runs, nodes.variance @ nodes.removed(state.surrogate, runs))


def uncertainty_reduction(score: Array, share: Array) -> Array:
    """The expected fall in `π(1 − π)`, for `π = Φ(−score)`, if that `share` of variance is removed.

    It is `2T(h, 1) − 2T(h, √((1 − ρ)/(1 + ρ)))`: one integral of the integrand of Owen's T.
    """
    start, total = jnp.sqrt((1 - share) / (1 + share)), jnp.zeros(())
    for node, weight in zip(*np.polynomial.legendre.leggauss(4), strict=True):
        stretch = 1 + (start + (1 - start) * (node + 1) / 2) ** 2
        total += weight * jnp.exp(-0.5 * score**2 * stretch) / stretch
    return total * (1 - start) / (2 * np.pi)


def _look_ahead(state: RobustState, nodes: Margin, weight: Array, runs: PredictedCost) -> Choice:
    """The one of the `runs` that most lowers the weighted sum of `π(1 − π)` over the `nodes`."""
    inflation = jnp.maximum(_SD_INFLATION, jnp.sort(jnp.abs(nodes.score))[_UNCERTAIN_NODES - 1])
    removed = nodes.removed(state.surrogate, runs)
    return state.best(
        runs, weight @ uncertainty_reduction(nodes.score[:, None] / inflation, removed)
    )


def _most_informative(state: RobustState, nodes: Margin, runs: PredictedCost) -> Choice:
    """The one of the `runs` that most lowers the error of the objective over these `nodes`."""
    objective, count = state.objective, len(nodes.mean)
    if isinstance(objective, Threshold):
        return _look_ahead(state, nodes, jnp.ones(count), runs)
    # To first order, the objective is a weighted sum of the costs.
    weight = jax.grad(objective.value)(nodes.mean, jnp.full(count, 1 / count))
    shared = weight @ covariance(state.surrogate, nodes.here, runs)
    return state.best(runs, shared**2 / runs.variance)


class LookAhead(_RobustRule):
    """Stepwise uncertainty reduction for the acceptable region (Bect et al. 2012).

    It runs what most lowers the integral of `π(1 − π)` over the whole space, where π is the
    probability that a point is acceptable. This gives the best Γ curves.
    """

    needs_threshold: ClassVar[bool] = True

    def choose(self, key: PRNGKeyArray, state: RobustState) -> Choice:
        nodes, weight = state.boundary_nodes(key)
        runs = state.candidates(jax.random.fold_in(key, 1), nodes)
        return _look_ahead(state, nodes, weight, runs)


class GoalOriented(_RobustRule):
    """Pick promising parameters, then run what most lowers the error of their objective.

    The promising ones are the best once every cost is moved a random number of sds in their favour.
    """

    def _promising(self, key: PRNGKeyArray, state: RobustState) -> Float[Array, " p"]:
        objective, point = state.objective, state.point
        spread = points_with_faces(key, len(_REACHES), len(point.unit))
        trials = point.unit[None] + _REACHES[:, None] * (spread - point.unit[None])
        optimism = jax.random.uniform(jax.random.fold_in(key, 1), maxval=_MAX_OPTIMISM)
        best = state.at(point.best_unit)

        def rank(unit: Array) -> Array:
            margin = state.margin(state.at(unit), best)
            costs = objective.optimistic(margin.here.mean, optimism * jnp.sqrt(margin.variance))
            return objective.rank(objective.losses(costs, point.least))

        return trials[blocked(rank, trials, best.projection.explained.size).argmin()]

    def choose(self, key: PRNGKeyArray, state: RobustState) -> Choice:
        nodes = state.margin(state.at(self._promising(key, state)), state.at(state.point.best_unit))
        return _most_informative(state, nodes, state.candidates(jax.random.fold_in(key, 2), nodes))


class AtEstimate(_RobustRule):
    """Run the estimate itself, in the environment that tells most about its objective."""

    def choose(self, key: PRNGKeyArray, state: RobustState) -> Choice:
        nodes = state.margin(state.at(state.point.unit), state.at(state.point.best_unit))
        return _most_informative(state, nodes, nodes.here)


def rule_for(objective: Objective, rule: Rule | None, parameters: int) -> Rule:
    """The given `rule`, checked against the objective, or else the one that suits it."""
    if rule is None:
        if isinstance(objective, MostProbable):
            return Alternate(PEI(), IntegratedVariance())
        if not isinstance(objective, Threshold) or not objective.needs_minimizers:
            return GoalOriented()
        if objective.level is not None and parameters <= 2:
            return LookAhead()
        return Alternate(LookAhead(), GoalOriented())
    RobustState.check_family(rule)
    for turn in rule.turns:
        if turn.needs_threshold and not isinstance(objective, Threshold):
            raise ValueError(
                f"{type(turn).__name__} looks for the edge of an acceptable region, which "
                f"{objective!r} does not have. Leave rule= out, or use GoalOriented()."
            )
    return rule
