"""Hand a posterior to other libraries."""

from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxcalib._util.arrays import warn
from jaxcalib._util.keys import as_key
from jaxcalib._util.limits import MAX_PREDICTED
from jaxcalib.inference.pointwise import pointwise_cost, pointwise_log_likelihood
from jaxcalib.inference.posterior import Posterior
from jaxcalib.inference.prediction import replicated
from jaxcalib.io.archive import CodeNeeded

# With correlated errors, a draw may take the inverse of a covariance of about 1,000 numbers.
_MAX_NUMBERS_A_DRAW = 2**20


def _by_measurement(key: PRNGKeyArray, posterior: Posterior) -> dict[str, Any]:
    """The groups that hold a number for each draw and measurement, if they can be had."""
    problem, data, draws = posterior.problem, posterior.data, posterior.pooled
    if data.y.size * len(draws) > MAX_PREDICTED:
        warn(
            f"The log likelihood and the predictive draws are left out: {len(draws):,} draws of "
            f"{data.y.size:,} measurements are above the limit of {MAX_PREDICTED:,} numbers."
        )
        return {}
    # A surrogate that followed the posterior had a frozen covariance, so its mean is used alone.
    scored = problem.plug_in() if posterior.check else problem
    try:
        if pointwise_cost(scored, data) > _MAX_NUMBERS_A_DRAW and not scored.independent:
            warn(
                "The log likelihood and the predictive draws are left out: with a discrepancy or a "
                f"surrogate's error, {data.y.size:,} measurements would take too long."
            )
            return {}
        return {
            "log_likelihood": pointwise_log_likelihood(scored, scored.check(data), draws),
            "posterior_predictive": replicated(key, problem, data, draws),
        }
    except CodeNeeded as error:
        warn(f"The log likelihood and the predictive draws are left out. {error}")
        return {}


def to_arviz(posterior: Posterior, key: PRNGKeyArray | None = None) -> Any:
    """The draws, the observations, their pointwise log likelihood and predictive draws, for ArviZ.

    So `az.loo`, `az.compare` and the predictive plots work. If `y` has gaps, it becomes one row of
    what was measured, whose coordinates are the places in `y.ravel()`. `key` seeds the predictive
    draws. Needs the `arviz` extra.

    >>> jc.to_arviz(posterior).log_likelihood["y"].shape
    (4, 1000, 2)
    """
    if taken := {"chain", "draw"} & set(posterior.names):
        raise ValueError(f"ArviZ would drop the parameter {min(taken)!r}; give it another name.")
    try:
        import arviz
    except ImportError as error:
        raise ImportError("to_arviz needs ArviZ: pip install arviz") from error
    y, options = np.asarray(posterior.data.y), dict[str, Any]()
    measured = np.flatnonzero(~np.isnan(y))
    if len(measured) < y.size:
        y = y.ravel()[measured]
        options = {"dims": {"y": ["measurement"]}, "coords": {"measurement": measured}}
    groups: Any = {
        "posterior": {name: np.asarray(draws) for name, draws in posterior.samples.items()},
        "observed_data": {"y": y},
    }
    key = jax.random.key(0) if key is None else as_key(key)
    for name, table in _by_measurement(key, posterior).items():
        shape = *posterior.values.shape[:2], *y.shape
        groups[name] = {"y": np.asarray(table)[:, measured].reshape(shape)}
    return arviz.from_dict(groups, **options)
