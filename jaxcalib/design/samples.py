"""Random numbers that are held fixed, so that a criterion is a smooth function of the design."""

from itertools import islice
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcalib._util.arrays import table
from jaxcalib.data import Observations
from jaxcalib.design.budget import Budget
from jaxcalib.design.experiment import Experiment
from jaxcalib.inference.density import Target
from jaxcalib.inference.sample import populations
from jaxcalib.inference.smc import PARTICLES
from jaxcalib.problem.problem import Problem
from jaxcalib.space.sobol import normal_points


class Samples(NamedTuple):
    """Latent `draws` of the truth with their standardised errors `normal`, and latent `nodes`.

    Draws and nodes follow the prior, or the posterior of given data whose evidence is
    `exp(log_evidence)`. `seed` makes any further random numbers.
    """

    seed: Array
    draws: Float[Array, "N latent"]
    normal: Float[Array, "N m"]
    nodes: Float[Array, "K latent"]
    log_evidence: Float[Array, ""]

    @property
    def key(self) -> PRNGKeyArray:
        """The `seed` as a key. JAX cannot differentiate a `cond` whose branch holds a key."""
        return jax.random.key(self.seed)

    def first(self, budget: Budget) -> "Samples":
        """As many as `budget` asks for. The start of a Sobol sequence is evenly spread too."""
        draws, normal = self.draws[: budget.draws], self.normal[: budget.draws]
        return self._replace(draws=draws, normal=normal, nodes=self.nodes[: budget.nodes])


class Source(NamedTuple):
    """The parts of `Samples` that are known beforehand; the `key` makes the rest."""

    key: PRNGKeyArray
    draws: Array | None = None
    normal: Array | None = None
    nodes: Array | None = None
    log_evidence: Array | None = None

    def samples(self, experiment: Experiment, budget: Budget) -> Samples:
        """Fill in what is missing, from the prior."""
        unknowns, keys = experiment.problem.unknowns, jax.random.split(self.key, 3)
        r, size = unknowns.dimension, experiment.size if budget.nodes else 0
        draws, normal, nodes = self.draws, self.normal, self.nodes
        if draws is None or normal is None:
            joint = normal_points(keys[0], budget.draws, r + size)
            draws = unknowns.latent_draws(keys[0], joint[:, :r]) if draws is None else draws
            normal = joint[:, r:] if normal is None else normal
        if size and normal.shape != (len(draws), size):
            raise ValueError(f"draws[1] has shape {normal.shape}; expected {(len(draws), size)}.")
        if nodes is None:
            nodes = unknowns.latent_sample(keys[1], budget.nodes) if budget.nodes else draws[:0]
        evidence = jnp.zeros(()) if self.log_evidence is None else self.log_evidence
        return Samples(jax.random.bits(keys[2], dtype=jnp.uint32), draws, normal, nodes, evidence)


def source_for(
    key: PRNGKeyArray, problem: Problem, given: Observations | None, budget: Budget
) -> Source:
    """The source of samples from the prior, or from the posterior of `given`."""
    if given is None:
        return Source(key)
    runs = populations(key, Target(problem, given))
    draws, nodes = (list(islice(runs, -(-n // PARTICLES))) for n in (budget.draws, budget.nodes))
    return _pooled(key, draws, nodes or draws, budget)


@jax.jit(static_argnames="budget")
def _pooled(key: PRNGKeyArray, draws: list, nodes: list, budget: Budget) -> Source:
    def shuffled(runs: list) -> Array:
        return jax.random.permutation(key, jnp.concatenate([run.z for run in runs]))

    evidence = jnp.stack([run.log_evidence for run in draws + nodes]).mean()
    pools = shuffled(draws)[: budget.draws], shuffled(nodes)[: budget.nodes]
    return Source(jax.random.fold_in(key, 1), pools[0], None, pools[1], evidence)


def own_latent(problem: Problem, values: Any, name: str) -> Float[Array, "rows latent"]:
    """The latent coordinates of a user's samples, whose columns are `problem.names`."""
    values = table(values, f"{name}, whose columns are {problem.names},", problem.names)
    return _to_latent(problem, values)


@jax.jit
def _to_latent(problem: Problem, values: Array) -> Array:
    return jax.vmap(problem.unknowns.to_latent)(values)
