"""Posteriors of one or two uniform parameters on a grid, as a yardstick."""

import jax
import numpy as np
from scipy.special import logsumexp

import jaxcalib as jc


@jax.jit
def _log_density(problem, data, points):
    return jax.lax.map(lambda v: jc.log_posterior(problem, data, v), points, batch_size=1000)


class Grid:
    """The middles of equal cells over the prior's box."""

    def __init__(self, prior, cells=None):
        box, cells = prior.box(), cells or (4000 if len(prior) == 1 else 200)
        shares = (np.arange(cells) + 0.5) / cells
        self.axes = [
            a + (b - a) * shares for a, b in zip(box.low.tolist(), box.high.tolist(), strict=True)
        ]
        self.points = np.stack(np.meshgrid(*self.axes, indexing="ij"), -1).reshape(-1, len(prior))

    def log_mass(self, problem, data):
        density = np.asarray(_log_density(problem, data, self.points))
        return density - logsumexp(density)

    def intervals(self, log_mass):
        """The lower and the upper ends of each parameter's central 95% interval."""
        mass, ends = np.exp(log_mass).reshape([len(axis) for axis in self.axes]), []
        for index, axis in enumerate(self.axes):
            marginal = np.moveaxis(mass, index, 0).reshape(len(axis), -1).sum(axis=1)
            ends.append(np.interp([0.025, 0.975], marginal.cumsum() - marginal / 2, axis))
        return np.transpose(ends)


def divergence(exact, other):
    """KL(exact ‖ other) between two log masses."""
    return float(np.exp(exact) @ (exact - other))
