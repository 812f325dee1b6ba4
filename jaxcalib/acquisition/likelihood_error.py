"""How far a surrogate's error moves the posterior, and which runs lower that most.

To first order, the error adds `ℓ(θ) = g(θ)ᵀ e(θ)` to the log likelihood, where `e` is the error at
the field points and `g` the likelihood's slope. The divergence from the simulator's own posterior
is then half the variance of `ℓ` over the posterior. Since `ℓ` is linear in the process, both that
and the effect of a run on it have closed forms.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxcalib.inference.local.focus import Focus
from jaxcalib.surrogate.local.process import SeparableProcess, principal

# So many posterior draws stand for the posterior, and so many directions for the error.
NODES, _DIRECTIONS = 128, 6


class LikelihoodError(NamedTuple):
    """`ℓ` at each node `z`, as `loadings` on independent copies of the process at the `points`."""

    process: SeparableProcess
    points: Float[np.ndarray, "n d"]
    z: Float[np.ndarray, "T p"]
    loadings: Float[np.ndarray, "T k n"]
    explained: Float[np.ndarray, "T k M"]

    @classmethod
    def at(cls, focus: Focus, draws: Float[np.ndarray, "T unknowns"]) -> "LikelihoodError":
        """The error of `focus` over the posterior that these `draws` follow."""
        process, (_, points, places), count = focus.process, focus.setting.bins, len(draws)
        outputs = focus.outputs(draws)
        gradient = focus.target.likelihood.evaluate(outputs, draws).gradient
        slope = process.transform.slope(outputs.reshape(count, len(places), -1))
        by_row = np.nan_to_num(gradient.reshape(slope.shape) * slope) @ process.errors.T
        if by_row.shape[2] > _DIRECTIONS:
            by_row = by_row @ principal(by_row.reshape(-1, by_row.shape[2]).T, _DIRECTIONS)[1].T
        loadings = np.zeros((len(points), count, by_row.shape[2]))
        np.add.at(loadings, places, by_row.swapaxes(0, 1))
        loadings = np.moveaxis(loadings, 0, 2).copy()
        z = process.kernel.whitened(focus.setting.unit(draws))
        in_x = _times(loadings, process.kernel.in_x(points, process.x))
        between = in_x * process.kernel.in_theta(z, process.z)[:, None]
        return cls(process, points, z, loadings, _times(between, process.whitener.T))

    def divergence(self) -> float:
        """The expected nats between this posterior and the simulator's own."""
        kernel, count = self.process.kernel, len(self.z)
        mixed = _times(self.loadings, kernel.in_x(self.points, self.points))
        in_x = mixed.reshape(count, -1) @ self.loadings.reshape(count, -1).T
        flat = self.explained.reshape(count, -1)
        covariance = in_x * kernel.in_theta(self.z, self.z) - flat @ flat.T
        return max(float(np.diag(covariance).mean() - covariance.mean()) / 2, 0.0)

    def choose(
        self, candidates: Float[np.ndarray, "C D"], made: np.ndarray, count: int
    ) -> tuple[list[int], list[float]]:
        """The `count` candidates that lower the divergence most, in turn, and by how much.

        Rows are in units of their ranges. Those in `made` count as known, as do earlier choices.
        """
        process, kernel, known = self.process, self.process.kernel, len(made)
        x, theta = np.split(np.concatenate([made, candidates]), [self.points.shape[1]], axis=1)
        z = kernel.whitened(theta)
        explained = process.explained(x, z)
        link = _times(self.loadings, kernel.in_x(self.points, x))
        link *= kernel.in_theta(self.z, z)[:, None]
        link -= _times(self.explained, explained.T)
        link = (link - link.mean(axis=0)).reshape(-1, len(x)) / np.sqrt(2 * len(self.z))
        variance = np.maximum(kernel.diagonal(z) - (explained**2).sum(axis=1), 0.0)
        roughness, open_rows = kernel.roughness(z), np.arange(len(x)) >= known
        chosen, gains = [], []
        for turn in range(known + min(count, len(x) - known)):
            row = turn
            if turn >= known:
                merit = np.einsum("ij,ij->j", link, link) / (variance + roughness)
                row = int(np.where(open_rows, np.nan_to_num(merit), -1.0).argmax())
                chosen.append(row - known)
                gains.append(float(merit[row]))
            before = kernel.in_x(x, x[[row]])[:, 0] * kernel.in_theta(z, z[[row]])[:, 0]
            sd = np.sqrt(variance[row] + roughness[row])
            shared = (before - explained @ explained[row]) / sd
            link -= np.outer(link[:, row] / sd, shared)
            explained, open_rows[row] = np.column_stack([explained, shared]), False
            variance = np.maximum(variance - shared**2, 0.0)
        return chosen, gains


def _times(stacked: Float[np.ndarray, "T k a"], matrix: np.ndarray) -> Float[np.ndarray, "T k b"]:
    """`stacked @ matrix`, as one large product instead of many small ones."""
    return (stacked.reshape(-1, stacked.shape[2]) @ matrix).reshape(*stacked.shape[:2], -1)
