"""How far a surrogate's error moves the posterior, and which runs lower that most.

To first order, the error adds `ℓ(θ) = g(θ)ᵀ e(θ)` to the log likelihood, where `e` is the error at
the field points and `g` the likelihood's slope. The divergence from the simulator's own posterior
is then half the variance of `ℓ` over the posterior. Since `ℓ` is linear in the process, both that
and the effect of a run on it have closed forms.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxcalib.inference.local.fitted import FittedProcess
from jaxcalib.surrogate.local.process import SeparableProcess, principal

# Draws that stand for the posterior: enough for a variance to about 12%.
NODES = 128
# The error across outputs is cut to its leading directions, since time grows with their number.
_DIRECTIONS = 6


class LikelihoodError(NamedTuple):
    """`ℓ` at each node, as a weighted sum of `k` independent copies of the process.

    Attributes:
        points, z: The scaled field points, and the nodes' whitened parameters.
        loadings: The weight of each copy at each field point.
        explained: The covariance of each copy's sum with the runs, whitened by their covariance.
    """

    process: SeparableProcess
    points: Float[np.ndarray, "n d"]
    z: Float[np.ndarray, "T p"]
    loadings: Float[np.ndarray, "T k n"]
    explained: Float[np.ndarray, "T k R"]

    @classmethod
    def at(cls, fitted: FittedProcess, draws: Float[np.ndarray, "T unknowns"]) -> "LikelihoodError":
        """The error over the posterior that these `draws` follow."""
        process, count = fitted.process, len(draws)
        _, points, point_of_row = fitted.setting.bins
        outputs = fitted.outputs(draws)
        gradient = fitted.target.likelihood.evaluate(outputs, draws).gradient
        slope = process.transform.slope(outputs.reshape(count, len(point_of_row), -1))
        by_row = np.nan_to_num(gradient.reshape(slope.shape) * slope) @ process.errors.T
        if by_row.shape[2] > _DIRECTIONS:
            by_row = by_row @ principal(by_row.reshape(-1, by_row.shape[2]).T, _DIRECTIONS)[1].T
        loadings = np.zeros((len(points), count, by_row.shape[2]))
        np.add.at(loadings, point_of_row, by_row.swapaxes(0, 1))
        loadings = np.moveaxis(loadings, 0, 2).copy()
        z = process.kernel.whitened(fitted.setting.unit(draws))
        in_x = _times(loadings, process.in_x(points))
        between = in_x * process.in_theta(z)[:, None]
        return cls(process, points, z, loadings, _times(between, process.whitener.T))

    def divergence(self) -> float:
        """The expected KL divergence, in nats, between this posterior and the simulator's own."""
        kernel, count = self.process.kernel, len(self.z)
        mixed = _times(self.loadings, kernel.in_x(self.points, self.points))
        in_x = mixed.reshape(count, -1) @ self.loadings.reshape(count, -1).T
        flat = self.explained.reshape(count, -1)
        covariance = in_x * kernel.in_theta(self.z, self.z) - flat @ flat.T
        return max(float(np.diag(covariance).mean() - covariance.mean()) / 2, 0.0)

    def choose(
        self, candidates: Float[np.ndarray, "C D"], made: np.ndarray, count: int, favour: Any = 1.0
    ) -> tuple[list[int], list[float]]:
        """The `count` candidates that lower the divergence most, in turn, and by how much.

        Rows are in units of their ranges. Those in `made` count as known, as do earlier choices.
        Each candidate's gain is multiplied by its `favour` when they are ranked.
        """
        process, kernel, known = self.process, self.process.kernel, len(made)
        unit = np.concatenate([made, candidates])
        x, theta = np.split(unit, [self.points.shape[1]], axis=1)
        favour = np.append(np.zeros(known), np.broadcast_to(favour, len(candidates)))
        z = kernel.whitened(theta)
        explained = process.explained(x, z)
        # The covariance of the centred `ℓ` with each run, scaled so that its squares sum to nats.
        cross = _times(self.loadings, kernel.in_x(self.points, x))
        cross *= kernel.in_theta(self.z, z)[:, None]
        cross -= _times(self.explained, explained.T)
        cross = (cross - cross.mean(axis=0)).reshape(-1, len(x)) / np.sqrt(2 * len(self.z))
        variance = np.maximum(kernel.diagonal(z) - (explained**2).sum(axis=1), 0.0)
        nugget, available = kernel.roughness(z) + kernel.scatter(unit), np.arange(len(x)) >= known
        chosen, gains = [], []
        for turn in range(known + min(count, len(candidates))):
            row = turn
            if turn >= known:
                merit = np.einsum("ij,ij->j", cross, cross) / (variance + nugget)
                row = int(np.where(available, np.nan_to_num(favour * merit), -1.0).argmax())
                chosen.append(row - known)
                gains.append(float(merit[row]))
            # Condition on this row, by one more step of a Cholesky factorisation.
            prior = kernel.in_x(x, x[[row]])[:, 0] * kernel.in_theta(z, z[[row]])[:, 0]
            sd = np.sqrt(variance[row] + nugget[row])
            column = (prior - explained @ explained[row]) / sd
            cross -= np.outer(cross[:, row] / sd, column)
            explained = np.column_stack([explained, column])
            variance = np.maximum(variance - column**2, 0.0)
            available[row] = False
        return chosen, gains


def _times(stacked: Float[np.ndarray, "T k a"], matrix: np.ndarray) -> Float[np.ndarray, "T k b"]:
    """`stacked @ matrix`, as one large product instead of many small ones."""
    return (stacked.reshape(-1, stacked.shape[2]) @ matrix).reshape(*stacked.shape[:2], -1)
