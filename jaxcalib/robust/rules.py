"""Rules for choosing the next run of an expensive cost. Adding a rule means adding one class."""

from abc import abstractmethod
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcalib._util.callables import notice_changes
from jaxcalib._util.mapping import blocked
from jaxcalib.gaussian import standard_log_prob
from jaxcalib.robust.delta import Delta, Seen, covariance, joined
from jaxcalib.robust.environment import to_the_ends
from jaxcalib.robust.objectives import MostProbable, Objective, Threshold
from jaxcalib.robust.prospect import Prospect, Run

__all__ = ["AKMCS", "PEI", "Alternate", "GoalOriented", "IntegratedVariance", "LookAhead", "Rule"]


class Rule(eqx.Module):
    """Chooses one run from a `Prospect`.

    >>> class Doubtful(jc.robust.rules.Rule):
    ...     def choose(self, key, prospect):
    ...         runs = prospect.spread(key, 16)[0]
    ...         return prospect.best(runs, runs.variance)
    """

    needs_threshold: ClassVar[bool] = False

    @abstractmethod
    def choose(self, key: PRNGKeyArray, prospect: Prospect) -> Run:
        """The `(u, theta)` to run next."""

    @property
    def turns(self) -> tuple["Rule", ...]:
        """The rules that choose successive runs."""
        return (self,)


class Alternate(Rule):
    """Let several rules take turns.

    >>> rules = jc.robust.rules
    >>> len(rules.Alternate(rules.LookAhead(), rules.PEI()).turns)
    2
    """

    rules: tuple[Rule, ...]

    def __init__(self, first: Rule, *others: Rule) -> None:
        self.rules = (first, *others)

    def choose(self, key: PRNGKeyArray, prospect: Prospect) -> Run:
        return self.rules[0].choose(key, prospect)

    @property
    def turns(self) -> tuple[Rule, ...]:
        return sum((rule.turns for rule in self.rules), ())


def log_improvement(z: Array) -> Array:
    """`log E(z + N(0, 1))₊`, which still ranks candidates far from improving."""
    plain = jnp.log(z * ndtr(z) + jnp.exp(standard_log_prob(z)))
    return jnp.where(z > -20, plain, standard_log_prob(z) - jnp.log(z**2 + 3))


class PEI(Rule):
    """Profile expected improvement (Ginsbourger et al. 2014): learn `θ*(u)` and `J*(u)`.

    It maximises `E(f(u) − Y(θ, u))₊`, where `f(u)` is the larger of `J*(u)` and the lowest run.

    >>> rule = jc.robust.rules.PEI()
    """

    def choose(self, key: PRNGKeyArray, prospect: Prospect) -> Run:
        point, (spread, rows) = prospect.point, prospect.spread(key, 16)
        runs = joined(spread, prospect.at(point.best_unit))
        least = jnp.append(point.least[rows], point.least)
        gain = jnp.maximum(least, prospect.surrogate.training.y.min()) - runs.mean
        sd = jnp.sqrt(runs.variance)
        return prospect.best(runs, jnp.log(sd) + log_improvement(gain / sd))


class AKMCS(Rule):
    """Run where acceptability is most in doubt: the least `|m_Δ| / s_Δ` (Echard et al. 2011).

    The run goes to that point or to its environment's minimiser, whichever is the less certain.

    >>> rule = jc.robust.rules.AKMCS()
    """

    needs_threshold: ClassVar[bool] = True

    def choose(self, key: PRNGKeyArray, prospect: Prospect) -> Run:
        nodes = prospect.boundary(key, weigh=True)[0]
        own = nodes.here.variance >= nodes.a**2 * nodes.best.variance
        merit = jnp.where(jnp.append(own, ~own), -jnp.tile(jnp.abs(nodes.score), 2), -jnp.inf)
        return prospect.best(joined(nodes.here, nodes.best), merit)


class IntegratedVariance(Rule):
    """Run what most lowers the variance of the margin Δ, over the whole space.

    >>> rule = jc.robust.rules.IntegratedVariance()
    """

    def choose(self, key: PRNGKeyArray, prospect: Prospect) -> Run:
        nodes = prospect.boundary(key, weigh=False)[0]
        runs = prospect.candidates(jax.random.fold_in(key, 1), nodes)
        return prospect.best(runs, nodes.variance @ nodes.removed(prospect.surrogate, runs))


def doubt_removed(score: Array, share: Array) -> Array:
    """The expected fall in `π(1 − π)`, for `π = Φ(−score)`, once that `share` of variance goes.

    It is `2T(h, 1) − 2T(h, √((1 − ρ)/(1 + ρ)))`: one integral of the integrand of Owen's T.
    """
    start, total = jnp.sqrt((1 - share) / (1 + share)), jnp.zeros(())
    for node, weight in zip(*np.polynomial.legendre.leggauss(4), strict=True):
        stretch = 1 + (start + (1 - start) * (node + 1) / 2) ** 2
        total += weight * jnp.exp(-0.5 * score**2 * stretch) / stretch
    return total * (1 - start) / (2 * np.pi)


def _look_ahead(prospect: Prospect, nodes: Delta, weight: Array, runs: Seen) -> Run:
    # A fitted process is often too sure of itself, and the nodes are too few for a thin boundary.
    score = nodes.score / jnp.maximum(2.0, jnp.sort(jnp.abs(nodes.score))[3])
    gain = doubt_removed(score[:, None], nodes.removed(prospect.surrogate, runs))
    return prospect.best(runs, weight @ gain)


def _settling(prospect: Prospect, nodes: Delta, runs: Seen) -> Run:
    """The one of the `runs` that most lowers the error of the figure over these `nodes`."""
    objective, count = prospect.objective, len(nodes.mean)
    if isinstance(objective, Threshold):
        return _look_ahead(prospect, nodes, jnp.ones(count), runs)
    # To first order the figure is a weighted sum of the costs.
    weight = jax.grad(objective.value)(nodes.mean, jnp.full(count, 1 / count))
    shared = weight @ covariance(prospect.surrogate, nodes.here, runs)
    return prospect.best(runs, shared**2 / runs.variance)


class LookAhead(Rule):
    """Run what is expected to settle most of the acceptable region, over the whole space.

    It lowers the integral of `π(1 − π)`, where π is the chance that a point is acceptable (Bect et
    al. 2012). This gives the best Γ curves.

    >>> rule = jc.robust.rules.LookAhead()
    """

    needs_threshold: ClassVar[bool] = True

    def choose(self, key: PRNGKeyArray, prospect: Prospect) -> Run:
        nodes, weight = prospect.boundary(key, weigh=True)
        runs = prospect.candidates(jax.random.fold_in(key, 1), nodes)
        return _look_ahead(prospect, nodes, weight, runs)


class GoalOriented(Rule):
    """Pick promising parameters, then run what most lowers the doubt about their figure.

    They are the best once every cost is moved a random number of sds in their favour.

    >>> rule = jc.robust.rules.GoalOriented()
    """

    def _promising(self, key: PRNGKeyArray, prospect: Prospect, best: Seen) -> Float[Array, " p"]:
        objective, point = prospect.objective, prospect.point
        spread = to_the_ends(key, 64, len(point.unit))
        reach = np.concatenate([np.ones(32), np.geomspace(0.5, 0.01, 31), [0.0]])[:, None]
        trials = point.unit[None] + reach * (spread - point.unit[None])
        hope = jax.random.uniform(jax.random.fold_in(key, 1), maxval=2.5)

        def rank(unit: Array) -> Array:
            delta = prospect.delta(prospect.at(unit), best)
            costs = objective.hopeful(delta.here.mean, hope * jnp.sqrt(delta.variance))
            return objective.rank(objective.losses(costs, point.least))

        return trials[blocked(rank, trials, best.projection.explained.size).argmin()]

    def choose(self, key: PRNGKeyArray, prospect: Prospect) -> Run:
        best = prospect.at(prospect.point.best_unit)
        nodes = prospect.delta(prospect.at(self._promising(key, prospect, best)), best)
        return _settling(prospect, nodes, prospect.candidates(jax.random.fold_in(key, 2), nodes))


class AtEstimate(Rule):
    """Run the estimate itself, in the environment that tells most about its figure."""

    def choose(self, key: PRNGKeyArray, prospect: Prospect) -> Run:
        point = prospect.point
        nodes = prospect.delta(prospect.at(point.unit), prospect.at(point.best_unit))
        return _settling(prospect, nodes, nodes.here)


def rule_for(objective: Objective, rule: Rule | None, parameters: int) -> Rule:
    """The given `rule`, checked against the objective, or else the one that suits it."""
    notice_changes(rule)
    if rule is None:
        if isinstance(objective, MostProbable):
            return Alternate(PEI(), IntegratedVariance())
        if not isinstance(objective, Threshold) or not objective.needs_minimizers:
            return GoalOriented()
        if objective.level is not None and parameters <= 2:
            return LookAhead()
        return Alternate(LookAhead(), GoalOriented())
    if not isinstance(rule, Rule):
        raise TypeError(f"Expected a rule such as jc.robust.rules.LookAhead(); got {rule!r}.")
    for turn in rule.turns:
        if turn.needs_threshold and not isinstance(objective, Threshold):
            raise ValueError(
                f"{type(turn).__name__} looks for the edge of an acceptable region, which "
                f"{objective!r} does not have. Leave rule= out, or use GoalOriented()."
            )
    return rule
