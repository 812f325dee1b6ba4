"""Propose the next runs of an expensive cost."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcalib._util.arrays import check_count, is_traced, leaf
from jaxcalib._util.keys import as_key
from jaxcalib._util.limits import MAX_BATCH
from jaxcalib.acquisition.failures import Inputs, failure_table, inputs_of, likely_to_fail
from jaxcalib.robust.cost import Cost, as_cost
from jaxcalib.robust.effort import Effort
from jaxcalib.robust.environment import (
    Environments,
    Record,
    as_source,
    sample_environments,
)
from jaxcalib.robust.estimation import check_positive_runs
from jaxcalib.robust.minimizers import find_minima
from jaxcalib.robust.objectives import Objective, RelativeRegret
from jaxcalib.robust.prospect import Prospect, Run
from jaxcalib.robust.rules import AtEstimate, Rule, rule_for
from jaxcalib.robust.search import Point, search
from jaxcalib.robust.verbs import check_question
from jaxcalib.space.box import Box
from jaxcalib.space.prior import Prior
from jaxcalib.surrogate.fit import as_global
from jaxcalib.surrogate.surrogate import Surrogate

_EFFORT = Effort(samples=256, scan=64, block=64, starts=1, finalists=1, stages=3)


@jax.jit
def _choose(key: PRNGKeyArray, rule: Rule, prospect: Prospect) -> Run:
    chosen = rule.choose(key, prospect)
    if not isinstance(prospect.objective, RelativeRegret) or isinstance(rule, AtEstimate):
        return chosen
    # Where J* may be near or below 0 the ratio is meaningless, so that is settled first.
    best = prospect.at(prospect.point.best_unit)
    failing = likely_to_fail(prospect.surrogate, prospect.failed, best.rows)
    sd = jnp.sqrt(best.variance)
    alarming = (best.mean < jnp.minimum(sd, 0.3 * prospect.surrogate.training.y.min())) & ~failing
    lowest = prospect.best(best, jnp.where(alarming, sd - best.mean, -jnp.inf))
    return jax.tree.map(lambda a, b: jnp.where(alarming.any(), a, b), lowest, chosen)


def _standing(
    key: PRNGKeyArray, cost: Cost, environments: Environments, objective: Objective
) -> Point:
    """A quick estimate, with the minimisers of a small sample of environments."""
    if environments.recorded and len(environments) > _EFFORT.samples:
        rows = jax.random.choice(key, len(environments), (_EFFORT.samples,), replace=False)
        environments = eqx.tree_at(lambda e: e.u, environments, environments.u[rows])
    minima = find_minima(key, cost, environments, _EFFORT, False)
    return search(cost, environments, minima, objective, _EFFORT)


def propose(
    key: PRNGKeyArray,
    surrogate: Surrogate,
    box: Box,
    source: Prior | Record,
    objective: Objective,
    count: int,
    rule: Rule,
    pending: Inputs,
    failed: Inputs,
    theta: Float[Any, " p"] | None = None,
) -> Inputs:
    """`propose_runs` on checked input. The rule takes `theta`, if given, for the estimate."""
    surrogate = as_global(surrogate)
    if isinstance(objective, RelativeRegret):
        check_positive_runs(surrogate)
    failures, chosen = failure_table(*failed, surrogate), []
    environments = sample_environments(key, source, _EFFORT.samples, objective.extreme)
    # Pending runs leave the mean as it is, so one estimate serves the whole batch.
    point = _standing(key, as_cost(surrogate, box, source), environments, objective)
    if theta is not None:
        point = point._replace(unit=leaf(box.to_unit(theta)))
    # Doubt that only a failing run could settle is not worth chasing.
    pending = np.concatenate([pending[0], failed[0]]), np.concatenate([pending[1], failed[1]])
    for index in range(count):
        surrogate = surrogate.kriging_believer(*pending) if len(pending[0]) else surrogate
        turn = rule.turns[surrogate.training.size % len(rule.turns)]
        prospect = Prospect(as_cost(surrogate, box, source), objective, point, failures)
        chosen.append(jax.device_get(_choose(jax.random.fold_in(key, index + 2), turn, prospect)))
        pending = chosen[-1][0][None], chosen[-1][1][None]
    return np.array([u for u, _ in chosen]), np.array([theta for _, theta in chosen])


def propose_runs(
    key: PRNGKeyArray,
    surrogate: Surrogate,
    box: Box,
    environment: Any,
    objective: Objective,
    count: int = 1,
    *,
    rule: Rule | None = None,
    pending: Any = None,
    failed: Any = None,
) -> tuple[Float[Array, "count d"], Float[Array, "count p"]]:
    """The `(u, theta)` of the `count` runs that should improve the robust estimate most.

    Args:
        surrogate: Fitted to `jc.Runs(u, theta, cost)`.
        rule: One of `jc.robust.rules`; by default, one that suits the objective.
        pending, failed: `(u, theta)` of runs that are under way, and of runs that failed.

    >>> u, theta = jc.robust.propose_runs(key, surrogate, prior, domain, jc.robust.Mean(), 2)
    >>> u.shape, theta.shape
    ((2, 1), (2, 1))
    """
    if not isinstance(surrogate, Surrogate):
        raise TypeError("Runs are chosen to improve a surrogate of the cost; fit one first.")
    if is_traced((key, surrogate, objective)):
        raise TypeError("propose_runs adapts on the host, and cannot be called under jit.")
    source = check_question(as_source(environment, surrogate), objective)
    rule = rule_for(objective, rule, len(box))
    count = check_count(count, "count", most=MAX_BATCH)
    others = inputs_of(pending, "pending", surrogate), inputs_of(failed, "failed", surrogate)
    u, theta = propose(as_key(key), surrogate, box, source, objective, count, rule, *others)
    return leaf(u), leaf(theta)
