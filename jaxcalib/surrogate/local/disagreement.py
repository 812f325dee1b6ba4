"""Whether Jacobians agree with the runs, judged without any surrogate.

Between neighbouring runs the outputs should change by the mean of the two Jacobians times the step.
That rule's error is less than the difference between what the two predict, if this is small.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.spatial import KDTree

from jaxcalib._util.names import Names

# A pair is judged if its two predictions differ by less than this share of the change.
_STRAIGHT = 0.2
# It disagrees if it misses by that difference, this share of the change and this many noise sds.
_SHARE, _SDS = 0.1, 0.02
# Runs this near, as a root mean square share of the ranges, can hide no step between them.
NEAR = 0.05
# Farther pairs settle it only if this many are judged, and this share of them disagree.
_FEWEST_PAIRS, _MOST = 3, 0.75
# A parameter is named if rescaling its column alone removes this share of the squared misses.
_EXPLAINED = 0.9
# Controls count this many times in the distance, so that a run pairs with one at its own point.
_APART = 1e6


class Agreement(NamedTuple):
    """A `disagreement` in words, or `""`; and whether a run beside another would settle a doubt."""

    disagreement: str
    doubtful: bool


def agreement(
    unit: Float[np.ndarray, "M D"],
    y: Float[np.ndarray, "M q"],
    slopes: Float[np.ndarray, "M p q"],
    noise_sd: Float[np.ndarray, " q"],
    names: Names,
) -> Agreement:
    """That of runs with these scaled inputs and `slopes`, for the parameters of these `names`."""
    known, d = np.flatnonzero(np.isfinite(slopes).all(axis=(1, 2))), unit.shape[1] - len(names)
    if len(known) < 2:
        return Agreement("", False)
    places = unit[known] * np.where(np.arange(unit.shape[1]) < d, _APART, 1.0)
    pairs = np.unique(np.sort(known[KDTree(places).query(places, 2)[1]], axis=1), axis=0)
    a, b = pairs[(unit[pairs[:, 0], :d] == unit[pairs[:, 1], :d]).all(axis=1)].T
    steps, change = unit[b, d:] - unit[a, d:], (y[b] - y[a]) / noise_sd
    first, second = (steps[:, :, None] * slopes[end] / noise_sd for end in (a, b))
    terms, lengths = (first + second) / 2, np.sqrt((steps**2).mean(axis=1))
    missed = change - terms.sum(axis=1)
    vectors = change, terms.sum(axis=1), (first - second).sum(axis=1), missed
    real, predicted, bend, miss = np.linalg.norm(vectors, axis=2)
    size = np.maximum(real, predicted)
    judged = np.flatnonzero((bend < _STRAIGHT * size) & (size > _SDS))
    wrong, near = (miss > bend + _SHARE * size + _SDS)[judged], lengths[judged] < NEAR
    # Near pairs have the say, if there are any.
    votes = wrong[near] if near.any() else wrong
    if not ((near.any() or len(votes) >= _FEWEST_PAIRS) and votes.mean() >= _MOST):
        return Agreement("", not (lengths < NEAR).any() and (wrong.any() or not len(wrong)))

    rows = judged[near] if near.any() else judged
    share = np.median(miss[rows] / size[rows])
    missed, terms = missed[rows] / size[rows, None], terms[rows] / size[rows, None, None]
    text = f"between neighbouring runs it misses {share:.0%} of the change"
    overlap, squares = np.einsum("nq,npq->p", missed, terms), (terms**2).sum(axis=(0, 2)) + 1e-300
    blamed = np.flatnonzero(overlap**2 / squares > _EXPLAINED * (missed**2).sum())
    if len(blamed) == 1:
        factor = 1 + (overlap / squares)[blamed[0]]
        text += f", and its column for {names[blamed[0]]} would fit if multiplied by {factor:.2g}"
    return Agreement(text, False)
