"""The checks by which the robust verbs refuse a cost. Under a caller's `jit`, they give NaN."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcalib._util.arrays import is_traced
from jaxcalib.robust.cost import Cost
from jaxcalib.robust.environment import Environments
from jaxcalib.robust.minimizers import Minima, lowest_cost
from jaxcalib.robust.objectives import RelativeRegret
from jaxcalib.robust.results import Estimate, undefined_cost
from jaxcalib.space.prior import Prior
from jaxcalib.space.record import Record
from jaxcalib.surrogate.surrogate import Surrogate, surrogate_of

# A surrogate may put J* at or below 0 in this share of the environments, which count as missed.
_STRAY = 0.02
_ADDITIVE = "Use jc.robust.AdditiveRegret, which takes any cost"


def check_spread(cost: Cost, source: Prior | Record) -> None:
    """Refuse a surrogate whose runs never changed an input that varies: it would look robust."""
    if (fitted := surrogate_of(cost.source)) is None or is_traced((fitted, source)):
        return
    if isinstance(source, Prior):
        varies = [name in source.free for name in source.names]
    else:
        varies = list(np.ptp(source.u, axis=0) > 0)
    needed = (*compress(fitted.domain.names, varies), *fitted.parameters.names)
    fitted.check_varied(needed)


def _where(names: Sequence[str], u: Array | np.ndarray) -> str:
    return ", ".join(f"{name} = {value:.4g}" for name, value in zip(names, u.tolist(), strict=True))


def _refuse_nonpositive(lowest: float, where: str) -> None:
    """Raise if a cost that was really reached makes the ratio meaningless."""
    if lowest < 0:
        raise ValueError(
            f"Relative regret needs a positive cost, but it is {lowest:.4g} at {where}. "
            f"{_ADDITIVE}."
        )
    if lowest == 0:
        raise ValueError(
            f"The least cost J* reaches 0 at {where}, as in a perfect twin experiment, so the "
            f"ratio J/J* means nothing. {_ADDITIVE}."
        )


def check_positive_runs(surrogate: Surrogate) -> float:
    """The lowest cost among the runs, which must be positive."""
    costs, u = np.asarray(surrogate.training.y), np.asarray(surrogate.training.x)
    _refuse_nonpositive(costs.min(), _where(surrogate.domain.names, u[costs.argmin()]))
    return float(costs.min())


def ratio_defined(
    cost: Cost, environments: Environments, minima: Minima, extreme: bool, names: Sequence[str]
) -> Float[Array, ""]:
    """Whether J* stays positive. Outside `jit`, it raises if not."""
    surrogate = cost.source
    if not isinstance(surrogate, Surrogate):
        lowest, u = lowest_cost(cost, environments, minima)
        if not is_traced(lowest):
            _refuse_nonpositive(float(lowest), _where(names, u))
        return lowest > 0
    share, allowed = (minima.least <= 0).mean(), 0.0 if extreme else _STRAY
    if is_traced((share, surrogate)):
        return (share <= allowed) & (surrogate.training.y.min() > 0)
    lowest_run = check_positive_runs(surrogate)
    if share > allowed:
        raise ValueError(
            f"The surrogate predicts a least cost J* ≤ 0 in {share:.1%} of the environments, where "
            f"the ratio J/J* means nothing; its lowest run has {lowest_run:.4g}. {_ADDITIVE}, or "
            "make more runs if J* is really positive."
        )
    return jnp.array(True)


def checked(estimate: Estimate, defined: Array | bool, minima: Minima) -> Estimate:
    """The finished estimate. If it is not `defined` or not finite, an error; under `jit`, NaN."""
    xp: Any = jnp if is_traced(minima) else np
    undefined = xp.asarray(1 - xp.isfinite(minima.table).mean())
    estimate = replace(estimate, undefined=undefined)
    if estimate.check and isinstance(estimate.objective, RelativeRegret):
        stray = xp.asarray((xp.asarray(minima.least) <= 0).mean())
        estimate = replace(estimate, check=estimate.check._replace(stray=stray))
    if is_traced((estimate, defined)):
        good = defined & jnp.isfinite(estimate.value)
        spoilt = jax.tree.map(lambda part: jnp.where(good, part, jnp.nan), estimate)
        return eqx.tree_at(lambda e: e.objective, spoilt, estimate.objective)
    if undefined == 1 or not np.isfinite(float(estimate.value)):
        raise ValueError(
            f"{undefined_cost(undefined)}, and no parameters have a finite "
            f"{estimate.objective.label}. Narrow the ranges, or mend the cost there."
        )
    if estimate.shares is None or estimate.modes is None:
        return estimate
    count = int(np.count_nonzero(estimate.shares))
    trimmed = estimate.modes[:count], estimate.shares[:count]
    return eqx.tree_at(lambda e: (e.modes, e.shares), estimate, trimmed)
