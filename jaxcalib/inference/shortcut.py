"""Sample a posterior through a cheaper likelihood.

Replicates are pooled. Among many field points, a global surrogate's error is interpolated from a
few knots. Among many runs, its covariance is frozen: that takes `M` times the mean's arithmetic,
and hardly varies if the runs fill the space. Importance resampling then corrects the draws.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from scipy.special import logsumexp

from jaxcalib._util.arrays import leaf
from jaxcalib._util.keys import numpy_generator
from jaxcalib._util.mapping import blocked
from jaxcalib.gaussian import Gaussian
from jaxcalib.inference.density import Target, log_posterior
from jaxcalib.inference.posterior import Posterior
from jaxcalib.inference.sizes import check_field_points, check_likelihood
from jaxcalib.problem.model import AbstractModel
from jaxcalib.problem.replicates import pooled
from jaxcalib.surrogate.knots import choose_knots, spread_knots
from jaxcalib.surrogate.stationary import GlobalSurrogate, each

# Below this arithmetic for one likelihood, compiling a second one would cost more than it saves.
_DEAR = 10**6
# The measurements' variance must be within this factor of the frozen one, on all but a sliver of
# the prior, and the weights must keep this share of the draws effective.
_SLACK, _EFFECTIVE = 4.0, 0.4
# The weights take fewer likelihoods than the sampler does, by about this factor.
_FEWER_WEIGHTS = 32
# The covariance is averaged over so many draws from the prior.
_AVERAGED = 128


class _Frozen(AbstractModel):
    """A surrogate whose processes have one `covariance`, whatever theta is.

    That is at the field points, or at the surrogate's knots, with what `carries` it from there.
    """

    surrogate: GlobalSurrogate
    covariance: Float[Array, "G n n"]
    carries: tuple[Array, ...]

    @property
    def exact(self) -> bool:
        return False

    @property
    def cost(self) -> int:
        return self.surrogate.cost

    @property
    def knots(self) -> Array | None:
        return self.surrogate.knots

    def gaussian_cost(self, points: int, size: int) -> int:
        if self.carries:
            return self.cost + 2 * size
        return super().gaussian_cost(points, size)

    def mean(self, x: Array, theta: Array) -> Array:
        return self.surrogate.mean(x, theta)

    def gaussian(self, x: Array, theta: Array) -> Gaussian:
        mean, outputs = self.surrogate.process_means(x, theta), self.surrogate.outputs
        if self.carries:
            return outputs.interpolated(mean, self.covariance, *self.carries)
        return outputs.gaussian(mean, self.covariance)


@jax.jit
def _freeze(key: PRNGKeyArray, target: Target) -> tuple[Target, Array]:
    """The target at the prior's mean covariance, and how far the true variance exceeds that."""
    problem, data, surrogate = target.problem, target.data, target.problem.model
    assert isinstance(surrogate, GlobalSurrogate)
    x = data.x[np.unique(data.originals)] if data.originals else data.x
    frame, knots, z = (
        surrogate.frame,
        surrogate.knots,
        problem.unknowns.latent_sample(key, _AVERAGED),
    )
    theta = jax.vmap(problem.prior.theta)(z[:, : problem.prior.dimension])

    def parts(theta: Array) -> tuple[Array, ...]:
        if knots is None:
            return each(lambda own: own.at_theta(frame, x, theta)[1:], surrogate.process)
        return each(lambda own: own.at_knots(frame, x, knots, theta), surrogate.process)

    covariance = blocked(lambda theta: parts(theta)[0], theta, target.cost).mean(axis=0)
    model = _Frozen(surrogate, covariance, parts(theta[0])[1:])
    frozen = eqx.tree_at(lambda t: t.problem.model, target, model)

    def excess(z: Array) -> Array:
        return (target.gaussian(z).variance / frozen.gaussian(z).variance).mean()

    return frozen, jnp.sort(blocked(excess, z, target.cost))[-3]


def _with_knots(target: Target, knots: Array | None) -> Target:
    return eqx.tree_at(lambda t: t.problem.model.knots, target, knots, is_leaf=lambda v: v is None)


def _stand_ins(key: PRNGKeyArray, target: Target, knots: Array | None) -> Iterator[Target]:
    """Much cheaper targets that should be close to this one, the cheapest first."""
    model, points = target.problem.model, len(target.data)
    if not isinstance(model, GlobalSurrogate):
        return
    operations = points * model.covariance_operations
    if knots is not None:
        target = _with_knots(target, knots)
        operations = len(knots) * (model.covariance_operations + points * len(knots))
    if operations >= _DEAR:
        frozen, excess = _freeze(key, target)
        if excess < _SLACK:
            yield frozen
    if knots is not None:
        yield target


@jax.jit
def _log_weights(target: Target, held: Target, values: Float[Array, "K values"]) -> Array:
    def one(values: Array) -> Array:
        true, used = (log_posterior(own.problem, own.data, values) for own in (target, held))
        return true - used

    return blocked(one, values, target.cost)


def _corrected(key: PRNGKeyArray, rough: Posterior, judge: Target) -> Posterior | None:
    """The `judge`'s posterior from that of its stand-in; `None` if the two are too far apart."""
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
        values=leaf(np.take_along_axis(values, rows[..., None], axis=1)),
        log_evidence=float(rough.log_evidence + logsumexp(logs) - np.log(logs.size)),
    )


def by_shortcut(
    key: PRNGKeyArray, target: Target, draw: Callable[[Target], Posterior]
) -> Posterior:
    """The `target`'s posterior, from the cheapest target that serves to `draw` from."""
    problem, model = target.problem, target.problem.model
    judge = fewer = Target(problem, data := pooled(target.data, problem.noise))
    knots = None
    if isinstance(model, GlobalSurrogate):
        check_field_points(data, model.table.size)
        tried, enough = choose_knots(model, problem, data)
        if enough and (knots := tried) is not None:
            # The exact covariance is too costly even for the weights. Along a line, twice the knots
            # miss a thirtieth as much.
            judge = _with_knots(fewer, spread_knots(model, data, 2 * len(knots) - 1))
    check_likelihood(judge.problem, data, _FEWER_WEIGHTS)

    def drawn(own: Target) -> Posterior:
        # One factorisation serves a whole block of draws if their covariance is the same.
        known = problem.discrepancy is None and (problem.noise is None or problem.noise.constant)
        if not (known and isinstance(own.problem.model, _Frozen)):
            check_likelihood(own.problem, data)
        return draw(own)

    attempts = (_corrected(key, drawn(cheap), judge) for cheap in _stand_ins(key, fewer, knots))
    posterior = next(filter(None, attempts), None) or drawn(judge)
    return replace(posterior, problem=problem, data=target.data)
