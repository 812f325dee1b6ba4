"""The likelihood of some parameters, with the other unknowns integrated out."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp
from jaxtyping import Array, Float

from jaxcalib.design.budget import Budget
from jaxcalib.design.estimators import Trial
from jaxcalib.design.local import with_local_nodes
from jaxcalib.gaussian import Gaussian
from jaxcalib.inference.laplace import Hill


def marginal_nodes(budget: Budget) -> int:
    """How many prior nodes each draw's integral takes: every one costs a model evaluation."""
    return min(max(budget.nodes // 32, 16), budget.nodes, 256)


def marginal_log_likelihood(
    trial: Trial, truth: Array, held: tuple[str, ...], nodes: Array, budget: Budget
) -> Float[Array, ""]:
    """`log p(y | held parameters at their true values, given data)`.

    `nodes` are latent draws from the prior. Independence between the prior's blocks, and normality
    within those that `held` splits, make their projections draws from the conditional prior.
    """
    experiment, unknowns = trial.experiment, trial.experiment.problem.unknowns
    directions = unknowns.directions(held)
    anchor, nodes = truth - directions @ (truth @ directions), nodes @ directions
    # Latent terms along the held directions, which the conditional density must not count.
    moving = jnp.any(directions != 0, axis=1)
    extra = (moving.sum() - directions.shape[1]) * 0.5 * np.log(2 * np.pi)

    def log_prior(t: Array) -> Array:
        return jnp.where(moving, unknowns.latent_log_terms(directions @ t), 0.0).sum() + extra

    def log_evidence(count: int) -> Array:
        """The log density of the first `count` measured numbers."""
        y = experiment.all_y(trial.y)

        def gaussian(t: Array) -> Gaussian:
            joint = experiment.joint(unknowns.from_latent(anchor + directions @ t))
            return joint if count == len(y) else joint.split(y[:count])[0]

        def log_parts(t: Array) -> tuple[Array, Array]:
            return log_prior(t), gaussian(t).log_prob(y[:count])

        node_parts = jax.vmap(log_parts)(nodes)
        if not budget.starts:
            return logsumexp(node_parts[1]) - np.log(len(nodes))
        hill = Hill(gaussian, y[:count], log_prior, experiment.problem.constant_covariance)
        student = trial.student[:, : directions.shape[1]]
        start = truth @ directions
        return with_local_nodes(
            hill, log_parts, start, nodes, node_parts, student, budget
        ).log_evidence

    earlier = 0 if experiment.given is None else experiment.given.y.size
    return log_evidence(earlier + len(trial.y)) - (log_evidence(earlier) if earlier else 0.0)
