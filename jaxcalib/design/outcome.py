"""One simulated experiment and its posterior, as weighted nodes."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcalib.design.likelihoods import fast_exp


class Nodes(NamedTuple):
    """Latent points, their finite log likelihoods, and their log weights less a shift."""

    z: Float[Array, "K latent"]
    log_likelihood: Float[Array, " K"]
    log_weight: Float[Array, " K"]

    @property
    def weight(self) -> Float[Array, " K"]:
        """The weights, up to a common factor."""
        return fast_exp(self.log_weight)


def _sum(terms: Array) -> Array:
    # As a product with ones, XLA's CPU backend sums a block's rows on all cores.
    return terms @ jnp.ones(len(terms))


class Outcome(NamedTuple):
    """A simulated `truth` and the posterior that its measurements lead to.

    Attributes:
        truth: The latent coordinates that the measurements were simulated at.
        groups: The shared nodes, then any local ones.
        shift: What was taken off the log weights, which would else sum to the evidence.
        truth_log_likelihood: The log likelihood at the truth.
        truth_log_weight: The log weight that the truth would have as a node, less the shift, had
            no fit started there.
    """

    truth: Float[Array, " latent"]
    groups: tuple[Nodes, ...]
    shift: Float[Array, ""]
    truth_log_likelihood: Float[Array, ""]
    truth_log_weight: Float[Array, ""]

    @property
    def total(self) -> Float[Array, ""]:
        """The sum of the weights."""
        return sum((_sum(group.weight) for group in self.groups), jnp.zeros(()))

    @property
    def log_evidence(self) -> Float[Array, ""]:
        """The log density of the measurements, whatever the parameters."""
        return self.shift + jnp.log(self.total)

    @property
    def ess(self) -> Float[Array, ""]:
        """The effective number of nodes."""
        return self.total**2 / sum(_sum(group.weight**2) for group in self.groups)

    @property
    def lost(self) -> Float[Array, ""]:
        """About 1 if the truth lies where the nodes alone would not have looked, else about 0.

        The truth is an exact posterior draw, so the mean of this is the posterior mass that the
        nodes miss: a whole mode, say, which leaves the effective number of nodes looking fine.
        """
        return jax.nn.sigmoid(2 * (self.truth_log_weight - jnp.log(self.total)))

    def expect(self, fn: Callable[[Array], Array]) -> Array:
        """The posterior mean of a scalar or vector function of the latent coordinates."""
        parts = (group.weight @ jax.vmap(fn)(group.z) for group in self.groups)
        return sum(parts, jnp.zeros(())) / self.total

    def information(self, nested: bool) -> Float[Array, ""]:
        """The divergence of the posterior from the prior, or a draw that has the same mean."""
        if nested:
            return self.truth_log_likelihood - self.log_evidence
        weighted = sum(_sum(group.weight * group.log_likelihood) for group in self.groups)
        return weighted / self.total - self.log_evidence
