"""Search the whole prior for the posterior's modes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcalib._util.mapping import blocked
from jaxcalib.inference.density import Target
from jaxcalib.inference.laplace import Climb, Hill, precision_root
from jaxcalib.inference.mixture import Mixture


class Modes(NamedTuple):
    """Where each climb ended. Several may have found the same mode."""

    z: Float[Array, "S r"]
    log_density: Float[Array, " S"]
    information: Float[Array, "S r r"]

    def mixture(self, power: Array) -> Mixture:
        """A proposal for the posterior whose likelihood is raised to `power`."""
        roots = jax.vmap(precision_root)(power * self.information)
        unweighted = Mixture(self.z, roots, jnp.zeros(len(self.z)))
        finders = jnp.exp(-0.5 * unweighted.distances(self.z)).sum(axis=0)
        log_prior = -0.5 * (self.z**2).sum(axis=1)
        log_mass = power * self.log_density + (1 - power) * log_prior - unweighted.log_peak
        share = jax.nn.softmax(jnp.nan_to_num(log_mass - jnp.log(finders), nan=-jnp.inf))
        # Laplace's masses are rough, so lift the small ones.
        share = share + 0.3 * jnp.sqrt(share / finders)
        return Mixture(self.z, roots, jnp.log(share / share.sum()))


def find_modes(target: Target, z: Float[Array, "K r"], log_density: Float[Array, " K"]) -> Modes:
    """Climb from the best of the prior draws `z`, and from others: a needle's slopes look bad."""
    problem, each = target.problem, 16 + 2 * min(z.shape[1], 8)
    hill = Hill(
        target.gaussian,
        target.data.flat,
        problem.unknowns.latent_log_prob,
        problem.constant_covariance,
    )
    starts = jnp.concatenate([z[jnp.argsort(-log_density)[:each]], z[:each]])
    ends: Climb = blocked(
        lambda z: hill.summit(z, 1e-2, 60), starts, target.cost * (z.shape[1] + 1)
    )
    return Modes(ends.z, ends.log_density, ends.information)
