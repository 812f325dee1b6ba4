"""Test residuals for correlation along whatever orders them.

Each ordering makes some residuals neighbours. The statistic is Moran's, `eᵀWe / eᵀe`, which along
one line is Durbin and Watson's. A fit removes the part of the errors that lies along its slopes,
and with it some correlation, so the statistic's distribution is worked out for those slopes.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse
from scipy.linalg import orth
from scipy.special import ndtr, ndtri
lazy from scipy.spatial import KDTree
lazy from scipy.stats import pearson3

from jaxcalib._util.result import saved

OUTPUT_ORDER, ROW_ORDER = "the outputs", "the order of the rows"
# Fewer residuals in a line cannot show a pattern, and fewer outputs are unlikely to be a series.
_SHORTEST = 8
# A wide neighbourhood, which finds a weak but slow drift, reaches this far.
_WIDE = 12
# The outputs may be up to this many series, interleaved.
_INTERLEAVED = 4
# Immediate neighbours get this many times the false alarms of each other ordering.
_MAIN_WEIGHT = 15.0
# Residuals whose squares sum to less cannot move an estimate by more than 2 sds, however regular.
_NEGLIGIBLE = 4.0
# Correlation that widens intervals by less than this factor is not worth a finding.
_HARMLESS = 1.1
# A pattern counts above the first normal score. Above the second, which noise passes 2 times in
# 100, it counts only if it would widen intervals by the third number.
_CERTAIN, _LIKELY, _HARMFUL = 3.0, 2.1, 1.4
# The allowance for the fit raises no correlation above this.
_MOST_CORRELATED = 0.95

Pairs = Int[np.ndarray, "2 pairs"]


@saved("pattern", "z", "along", "correlation", "widening")
class Pattern(NamedTuple):
    """The strongest agreement among neighbouring residuals.

    Attributes:
        z: Its significance as a normal score, allowing for the number of orderings tried.
        along: What orders the residuals, in words.
        correlation: That of neighbours.
        widening: About how many times too narrow it makes the intervals, at least.
    """

    z: float = 0.0
    along: str = ""
    correlation: float = 0.0
    widening: float = 1.0

    @property
    def significant(self) -> bool:
        """Whether the residuals are too regular to be independent noise."""
        return self.z > (_LIKELY if self.widening > _HARMFUL else _CERTAIN)


class _Ordering(NamedTuple):
    along: str
    pairs: Pairs
    main: bool = False


def _within(lines: Int[np.ndarray, "lines length"], lags: Sequence[int]) -> Pairs:
    """The pairs that lie so far apart on one of the `lines`, whose gaps are negative."""
    line, place = np.nonzero(lines >= 0)
    both = np.stack([lines[line, place], line])
    steps = [(both[:, :-lag], both[:, lag:]) for lag in lags]
    return np.hstack([np.stack([a[0], b[0]])[:, a[1] == b[1]] for a, b in steps])


def _along(name: str, lines: Int[np.ndarray, "lines length"]) -> Iterator[_Ordering]:
    yield _Ordering(name, _within(lines, [1]), main=True)
    if (reach := min(_WIDE, lines.shape[1] // _SHORTEST)) > 2:
        yield _Ordering(name, _within(lines, range(1, reach + 1)))


def _nearest(x: np.ndarray, index: Int[np.ndarray, "n q"]) -> Iterator[_Ordering]:
    scaled = x / np.ptp(x, axis=0)
    near = KDTree(scaled).query(scaled, k=min(_WIDE, len(x) // 3) + 1)[1]
    for count, main in (3, True), (near.shape[1], False):
        rows = np.stack([np.repeat(np.arange(len(x)), count), near[:, :count].ravel()])
        rows = np.unique(np.sort(rows[:, rows[0] != rows[1]], axis=0), axis=1)
        pairs = index[rows].reshape(2, -1)
        yield _Ordering("the controls", pairs[:, (pairs >= 0).all(axis=0)], main)


def _orderings(
    x: np.ndarray, seen: Bool[np.ndarray, "n q"], names: Sequence[str]
) -> Iterator[_Ordering]:
    """The ways in which measurements are neighbours. They are numbered without their gaps."""
    index, (n, q) = np.where(seen, seen.cumsum().reshape(seen.shape) - 1, -1), seen.shape
    if q >= _SHORTEST:
        yield from _along(OUTPUT_ORDER, index)
        for lag in range(2, min(_INTERLEAVED, q // _SHORTEST) + 1):
            yield _Ordering(OUTPUT_ORDER, _within(index, [lag]))
    if n < _SHORTEST:
        return
    varying = np.flatnonzero(np.ptp(x, axis=0)).tolist()
    # Each control in turn runs fastest, as time does at each of several wells.
    orders = {tuple(np.arange(n)): ROW_ORDER}
    for turn in range(len(varying)):
        keys = x[:, np.roll(varying, -turn)].T
        order = np.lexsort(keys)
        # Scattered points share no value of the slowest control, and so are ordered by that one.
        scattered = len(np.unique(keys[-1])) > n / 2
        orders[tuple(order)] = names[varying[turn - 1 if scattered else turn]]
    for rows, name in orders.items():
        lines = index[list(rows)].T
        yield from _along(name, lines)
        if 1 < q < _SHORTEST:
            yield from (_Ordering(name, _within(line[None], [1])) for line in lines)
    if len(varying) > 1:
        yield from _nearest(x[:, varying], index)


def _tail(neighbours: sparse.csr_array, basis: np.ndarray, ratio: float) -> float:
    """`P(eᵀ(W − ratio·I)e > 0)` for noise `e` with `basis` projected out, by three cumulants."""
    form = neighbours - ratio * sparse.eye_array(len(basis), format="csr")
    once = form @ basis
    first, second = basis.T @ once, once.T @ once
    mean = form.trace() - np.trace(first)
    variance = 2 * (form.power(2).sum() - 2 * np.trace(second) + (first**2).sum())
    if variance <= 0 or mean > -np.sqrt(variance):
        return float(ndtr(mean / np.sqrt(max(variance, 1e-300))))
    cubes = (form @ form).multiply(form).sum() - 3 * (once * (form @ once)).sum()
    cubes += 3 * (first * second).sum() - (first * (first @ first)).sum()
    # Where the fitted law ends short of the statistic, the normal tail is used.
    tail = pearson3.sf(0, 8 * cubes / variance**1.5, mean, np.sqrt(variance))
    return float(tail or ndtr(mean / np.sqrt(variance)))


def _tested(ordering: _Ordering, white: np.ndarray, slopes: np.ndarray, share: float) -> Pattern:
    """The pattern along one ordering, which has that `share` of the false alarms."""
    rows, pairs = np.unique(ordering.pairs, return_inverse=True)
    basis, (a, b) = orth(slopes[rows], 1e-6), pairs.reshape(2, -1)
    errors = white[rows] - basis @ (white[rows] @ basis)
    if len(rows) - basis.shape[1] < 3 or errors @ errors < _NEGLIGIBLE:
        return Pattern()
    neighbours = sparse.csr_array((np.full(len(a), 0.5), (a, b)), shape=(len(rows),) * 2)
    ratio = errors[a] @ errors[b] / (errors @ errors)
    observed = 2 * errors[a] @ errors[b] / (errors[a] @ errors[a] + errors[b] @ errors[b] + 1e-300)
    # Fitting k slopes lowers a correlation ρ among m residuals by about (k + (k + 2) ρ) / m.
    m, k = basis.shape
    correlation = (m * observed + k) / max(m - k - 2, m / 2)
    correlation = float(np.clip(correlation, 0, max(min(observed, 0.999), _MOST_CORRELATED)))
    # The first term holds for a chain of first order, and the second for any neighbourhood.
    widening = np.sqrt(max((1 + correlation) / (1 - correlation), 1 + 2 * ratio))
    if widening < _HARMLESS:
        return Pattern()
    chance = _tail(neighbours + neighbours.T, basis, ratio) / share
    z = -ndtri(np.clip(chance, 1e-300, 0.5))
    return Pattern(float(z), ordering.along, correlation, float(widening))


def strongest_pattern(
    x: Float[np.ndarray, "n d"],
    seen: Bool[np.ndarray, "n q"],
    white: Float[np.ndarray, " m"],
    slopes: Float[np.ndarray, "m p"] | None = None,
    names: Sequence[str] | None = None,
) -> Pattern:
    """The pattern in whitened residuals, at a fit with these whitened `slopes`, by control `names`.

    They are ordered by each control, by nearness in several, by their rows, and by their outputs.
    """
    slopes = np.zeros((len(white), 1)) if slopes is None else slopes
    names = names or (["x"] if x.shape[1] == 1 else [f"x[{j}]" for j in range(x.shape[1])])
    orderings = [each for each in _orderings(x, seen, names) if each.pairs.size]
    weights = np.array([_MAIN_WEIGHT if each.main else 1.0 for each in orderings])
    measured = white[seen.ravel()], slopes[seen.ravel()]
    patterns = [
        _tested(ordering, *measured, weight / weights.sum())
        for ordering, weight in zip(orderings, weights, strict=True)
    ]
    return max(
        patterns,
        key=lambda each: (each.significant, min(each.z, _CERTAIN), each.widening),
        default=Pattern(),
    )
