"""Sample a global surrogate's posterior through a cheaper likelihood.

Among many field points, the error is interpolated from a few knots. Among many runs, the covariance
is frozen: it takes `M` times the mean's arithmetic, and hardly varies if the runs fill the space.
Importance resampling then corrects the draws.
"""

from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from scipy.special import logsumexp

from jaxcalib.arrays import leaf
from jaxcalib.gaussian import Gaussian
from jaxcalib.inference.density import Target, log_posterior
from jaxcalib.inference.posterior import Posterior
from jaxcalib.keys import numpy_generator
from jaxcalib.mapping import blocked
from jaxcalib.model import AbstractModel
from jaxcalib.surrogate.knots import choose_knots, spread_knots
from jaxcalib.surrogate.stationary import GlobalSurrogate, each

# Below this arithmetic for one likelihood, compiling a second one would cost more than it saves.
_DEAR = 10**6
# The held variance must be within this factor of the true one, on all but a sliver of the prior,
# and the weights must keep this share of the draws effective.
_SLACK, _EFFECTIVE = 4.0, 0.4


class _Held(AbstractModel):
    """A surrogate whose processes have one `covariance` at the field points, whatever theta is."""

    surrogate: GlobalSurrogate
    covariance: Float[Array, "G n n"]

    @property
    def exact(self) -> bool:
        return False

    @property
    def cost(self) -> int:
        return self.surrogate.cost

    def mean(self, x: Array, theta: Array) -> Array:
        return self.surrogate.mean(x, theta)

    def gaussian(self, x: Array, theta: Array) -> Gaussian:
        mean = self.surrogate.process_means(x, theta)
        return self.surrogate.outputs.gaussian(mean, self.covariance)


@jax.jit
def _hold(key: PRNGKeyArray, target: Target) -> tuple[Target, Array]:
    """The target at the prior's mean covariance, and how far the true variance exceeds that."""
    problem, data, surrogate = target.problem, target.data, target.problem.model
    assert isinstance(surrogate, GlobalSurrogate)
    x = data.x[np.unique(data.originals)] if data.originals else data.x

    def covariance(theta: Array) -> Array:
        return each(lambda own: own.at_theta(surrogate.frame, x, theta)[1], surrogate.process)

    covariances = blocked(covariance, problem.prior.sample(key, 128), target.cost)
    variances = jnp.diagonal(covariances, axis1=2, axis2=3)
    variances = jax.vmap(surrogate.outputs.expand_variance)(variances)
    excess = (variances / variances.mean(axis=0, keepdims=True)).mean(axis=(1, 2))
    held = _Held(surrogate, covariances.mean(axis=0))
    return eqx.tree_at(lambda t: t.problem.model, target, held), jnp.sort(excess)[-3]


def _with_knots(target: Target, knots: Array | None) -> Target:
    return eqx.tree_at(lambda t: t.problem.model.knots, target, knots, is_leaf=lambda v: v is None)


def stand_in(key: PRNGKeyArray, target: Target) -> Target | None:
    """A much cheaper target that should be close to this one, if there is one."""
    model = target.problem.model
    if not isinstance(model, GlobalSurrogate):
        return None
    knots, enough = choose_knots(model, target.problem, target.data)
    if enough:
        return _with_knots(target, knots)
    if len(target.data) * model.covariance_operations < _DEAR:
        return None
    held, excess = _hold(key, target)
    return held if excess < _SLACK else None


@jax.jit
def _log_weights(target: Target, held: Target, values: Float[Array, "K values"]) -> Array:
    def one(values: Array) -> Array:
        true, used = (log_posterior(own.problem, own.data, values) for own in (target, held))
        return true - used

    return blocked(one, values, target.cost)


def corrected(key: PRNGKeyArray, rough: Posterior, target: Target) -> Posterior | None:
    """The `target`'s posterior from that of its stand-in; `None` if the two are too far apart."""
    judge, model = target, rough.problem.model
    if isinstance(model, GlobalSurrogate) and model.knots is not None:
        # The exact covariance is too costly even for the weights. Along a line, twice the knots
        # miss a thirtieth as much.
        judge = _with_knots(target, spread_knots(model, target.data, 2 * len(model.knots) - 1))
    values, held = np.asarray(rough.values), Target(rough.problem, rough.data)
    logs = np.asarray(_log_weights(judge, held, rough.pooled)).reshape(values.shape[:2])
    weights = np.exp(logs - logs.max())
    if not weights.mean() ** 2 > _EFFECTIVE * (weights**2).mean():
        return None
    # Each chain keeps its order, so that repeated draws show in its effective size.
    marks = (np.arange(values.shape[1]) + numpy_generator(key).random()) / values.shape[1]
    rows = np.array([np.searchsorted(own.cumsum(), marks * own.sum()) for own in weights])
    return replace(
        rough,
        problem=target.problem,
        values=leaf(np.take_along_axis(values, rows[..., None], axis=1)),
        log_evidence=float(rough.log_evidence + logsumexp(logs) - np.log(logs.size)),
    )
