"""Criteria that spread the points out, without looking at any posterior."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcalib._util.mapping import blocked
from jaxcalib.design.criteria.base import Criterion, Temperature, soft_min
from jaxcalib.design.estimators import CriterionValue
from jaxcalib.design.experiment import Experiment
from jaxcalib.design.samples import Samples, SampleSizes


def distances(a: Float[Array, "n d"], b: Float[Array, "m d"]) -> Float[Array, "n m"]:
    """Euclidean distances, with a finite gradient where points coincide."""
    return jnp.sqrt(((a[:, None] - b[None]) ** 2).sum(axis=2) + 1e-290)


class Maximin(Criterion):
    """The least distance from a planned point to any other, given ones included. Higher is better.

    Distances are in your own units, or in shares of each range with `scale="domain"`.

    >>> jc.score_design(key, problem, [0.0, 0.25, 1.0], jc.criteria.Maximin()).value
    0.25
    """

    scale: str | None = eqx.field(static=True, default=None, kw_only=True)

    def __check_init__(self) -> None:
        if self.scale not in (None, "domain"):
            raise ValueError(f'scale= takes "domain", or None for your units; got {self.scale!r}.')

    maximize = True
    random = False
    smooth = False

    def estimate(
        self, experiment: Experiment, samples: Samples, sizes: SampleSizes, temperature: Temperature
    ) -> CriterionValue:
        points, n, domain = experiment.all_x, len(experiment.x), experiment.problem.domain
        if self.scale:
            if domain is None:
                raise ValueError('scale="domain" needs Problem(..., domain=...).')
            points = domain.to_unit(points)
        used = jnp.ones(n) if experiment.weight is None else experiment.weight
        used = jnp.concatenate([jnp.ones(len(points) - n), used]) > 0
        # Each planned point is paired with every point before it, if both are in use.
        pairs = np.tri(n, len(points), len(points) - n - 1, bool) & jnp.outer(used[-n:], used)
        gaps = jnp.where(pairs, distances(points[-n:], points), 1e150)
        least = gaps.min() if temperature is None else jnp.exp(soft_min(jnp.log(gaps), temperature))
        return CriterionValue(jnp.where(pairs.any(), least, 1.0))


class CodeVariation(Maximin):
    """`(mean prior variance of the model at the points)^½ · (least distance)^½`. Higher is better.

    >>> round(jc.score_design(key, problem, [0.0, 1.0], jc.criteria.CodeVariation()).value, 2)
    0.41
    """

    random = True

    def estimate(
        self, experiment: Experiment, samples: Samples, sizes: SampleSizes, temperature: Temperature
    ) -> CriterionValue:
        problem, x = experiment.problem, experiment.x
        theta = jax.vmap(problem.prior.theta)(samples.draws[:, : problem.prior.dimension])
        means = blocked(lambda theta: problem.model.mean(x, theta), theta, problem.cost(x))
        variance = means.var(axis=0).reshape(len(x), -1).mean(axis=1)
        spread = jnp.average(variance, weights=experiment.weight)
        least = super().estimate(experiment, samples, sizes, temperature).value
        return CriterionValue(jnp.sqrt(spread * least + 1e-300))
