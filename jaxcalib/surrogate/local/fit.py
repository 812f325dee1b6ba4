"""Fit a separable process to the runs near the posterior, and choose its output transform."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from jaxcalib._util.arrays import padded
from jaxcalib._util.compiling import host_jit
from jaxcalib.gaussian import cholesky
from jaxcalib.optimize import minimize
from jaxcalib.surrogate.local.kernel import Kernel, log_prior, restarted, search_space
from jaxcalib.surrogate.local.process import SeparableProcess, principal
from jaxcalib.surrogate.local.transform import OutputTransform

# The kernel is fitted to the leading directions of what a linear fit leaves: at most this many, and
# none smaller than this share of the first.
_DIRECTIONS, _SMALLEST_DIRECTION = 6, 0.03
# A random simulator's directions count if their variance is this many times the last one's.
_ABOVE_SCATTER = 2.0
# The search for hyperparameters sees at most this many runs, since its cost is cubic in them.
SEARCHED_RUNS = 256
# Evaluations of a search that starts afresh, and of one that goes on from an earlier fit.
_COLD_EVALUATIONS, _WARM_EVALUATIONS = 60, 16
# A transform must lower the judged runs' log squared errors by this much in all, or it may be luck.
_TRANSFORM_MARGIN = 6.0
# The covariance between outputs has this rank at most; the rest is kept on its diagonal.
ERROR_RANK = 32
# Errors in new directions are given this multiple of their leave-one-out variance, which is too
# small for a kernel fitted to the same runs. With less, intervals from tables of runs undercover.
_UNSEEN = 4.0
# The prior sd of the change in the log of the scatter's variance, over one sd of the core's inputs.
_TILT = 0.7


class WeightedRuns(NamedTuple):
    """Runs in order of their posterior density, highest first.

    Attributes:
        unit, y: Their inputs, in units of the declared ranges, and their outputs.
        remoteness: 0 for a run at the posterior, and growing away from it.
        core: How many of them set the centre and the scales of the inputs.
        judged: The rows whose leave-one-out errors choose the transform and set the error bars.
        noise_sd: Each output's measurement error; infinite if it is not measured.
        controls: How many of the inputs are controls.
        random: Whether repeated runs differ.
    """

    unit: Float[np.ndarray, "M D"]
    y: Float[np.ndarray, "M q"]
    remoteness: Float[np.ndarray, " M"]
    core: int
    judged: np.ndarray
    noise_sd: Float[np.ndarray, " q"]
    controls: int
    random: bool = False


class Fit(NamedTuple):
    """A process, its transform's name, and where each transform's latest search ended."""

    process: SeparableProcess
    transform: str
    positions: Mapping[str, np.ndarray]


@host_jit
def _search(
    start: Array,
    centre: Array,
    whitener: Array,
    tilt_unit: Array,
    unit: Float[Array, "M D"],
    remoteness: Float[Array, " M"],
    mask: Float[Array, " M"],
    y: Float[Array, "M k"],
    evaluations: Array,
) -> Array:
    """Maximise the mean log likelihood of the columns of `y`, each with its own variance."""
    used, count = (y != 0).any(axis=0), mask.sum()
    share = used / jnp.maximum(used.sum(), 1)

    def loss(position: Array) -> Array:
        matrix = Kernel.at(position, centre, whitener, tilt_unit).gram(unit, remoteness)
        matrix = jnp.where(jnp.outer(mask, mask) > 0, matrix, np.eye(len(mask)))
        lower = cholesky(jax.lax.stop_gradient(matrix))
        inverse = solve_triangular(lower, np.eye(len(mask)), lower=True)
        white = inverse @ y
        variance = (white**2).sum(axis=0) / count + 1e-200
        value = count / 2 * share @ jnp.log(variance) + jnp.log(jnp.diag(lower)).sum()
        # The likelihood's gradient in the matrix has a closed form. `linear` has that gradient, so
        # JAX need not differentiate the factorisation.
        weights = inverse.T @ white
        slope = inverse.T @ inverse - (weights * (share / variance)[None]) @ weights.T
        linear = 0.5 * jnp.vdot(slope, matrix)
        return value + (linear - jax.lax.stop_gradient(linear)) - share.max() * log_prior(position)

    low, _, high = search_space(len(centre) - len(whitener), len(whitener))
    return minimize(
        loss, start, low, high, evaluations=evaluations, tolerance=0.01, first_step=0.5
    ).x


def _whitener(theta: Float[np.ndarray, "M p"]) -> Float[np.ndarray, "p p"]:
    """The symmetric inverse root of the rows' covariance, and 0 for a column that is constant."""
    varies = np.ptp(theta, axis=0) > 0
    offsets = (theta - theta.mean(axis=0)) * varies
    sizes, axes = np.linalg.eigh(offsets.T @ offsets / len(theta))
    # Too few runs span only some directions. The others get the narrowest of their widths.
    spanned = sizes > 1e-15 * sizes[-1]
    sizes = np.where(spanned, sizes, sizes[spanned].min(initial=1.0))
    return axes / np.sqrt(sizes) @ axes.T * np.outer(varies, varies)


def _directions(runs: WeightedRuns, scaled: np.ndarray, z: np.ndarray) -> Float[np.ndarray, "k q"]:
    """The directions in which the core's `scaled` outputs depart most from a linear fit."""
    weight = (1 + 1e3 * runs.remoteness[: runs.core, None]) ** -0.5
    terms = np.column_stack([np.ones(runs.core), z[: runs.core]])
    terms = terms if runs.core > terms.shape[1] + 1 else terms[:, :1]
    basis, values = np.linalg.qr(terms * weight)[0], scaled[: runs.core] * weight
    left = values - basis @ (basis.T @ values)
    squares, mixes = principal(left, min(_DIRECTIONS, max(runs.core - terms.shape[1] - 1, 1)))
    kept = squares >= _SMALLEST_DIRECTION**2 * squares[0]
    if runs.random:
        # What a linear fit leaves is then mostly scatter, so the kernel follows the outputs.
        left = values - weight * (weight.T @ values) / (weight**2).sum()
        squares, mixes = principal(left, _DIRECTIONS)
        kept = squares >= min(_ABOVE_SCATTER * squares[-1], squares[0])
    return mixes[kept] @ left


def _unseen_errors(
    errors: np.ndarray, core: np.ndarray, scale: np.ndarray, most: int
) -> np.ndarray:
    """More rows for a root of the errors' covariance, for directions in which no error was seen.

    Their size is the part of each of the `errors` that the others do not span. They lie along the
    `most` leading directions of the `core`'s outputs, where an error would move the estimates.
    """
    gram = (errors * scale) @ (errors * scale).T
    gram += (1e-12 * np.trace(gram) + 1e-200) * np.eye(len(gram))
    unspanned = (1 / np.diag(np.linalg.inv(gram))).sum()
    sizes, mixes = principal(core * scale, most)
    kept = sizes > 1e-14 * sizes[0]
    return mixes[kept] @ core * np.sqrt(_UNSEEN * unspanned / (kept.sum() * sizes[kept]))[:, None]


def _fit_with(
    runs: WeightedRuns, name: str, start: np.ndarray | None, capacity: int
) -> tuple[float, SeparableProcess, np.ndarray]:
    """With one transform: the mean log leave-one-out error, the process, and its position."""
    d, judged = runs.controls, runs.judged
    transform = OutputTransform.named(name, runs.y[: runs.core], runs.noise_sd)
    t = transform.forward(runs.y)
    offset = t[: runs.core].mean(axis=0) if d else t[0]
    scale = transform.slope(np.sqrt((runs.y[judged] ** 2).mean(axis=0))) / runs.noise_sd
    centre, whitener = runs.unit[: runs.core].mean(axis=0), _whitener(runs.unit[: runs.core, d:])
    scaled = (t - offset) * scale
    leading = scaled @ _directions(runs, scaled, (runs.unit - centre)[:, d:] @ whitener).T
    leading = padded(leading.T / (np.abs(leading).max(axis=0)[:, None] + 1e-300), _DIRECTIONS).T

    widths = runs.unit[: runs.core].std(axis=0)
    tilt_unit = runs.random * _TILT / np.where(widths > 0, widths, np.inf)
    size = min(capacity, SEARCHED_RUNS)
    searched = (runs.unit, runs.remoteness, np.ones(len(t)), leading)
    position = _search(
        search_space(d, len(whitener), runs.random)[1] if start is None else restarted(start),
        centre,
        whitener,
        tilt_unit,
        *(padded(part[:size], size) for part in searched),
        np.int64(_COLD_EVALUATIONS if start is None else _WARM_EVALUATIONS),
    )
    position, nothing = np.asarray(position), 0 * offset
    kernel = Kernel.at(position, centre, whitener, tilt_unit)
    process = SeparableProcess.condition(
        kernel, transform, runs.unit, runs.remoteness, runs.y, offset, nothing[None], nothing
    )
    missed, variance = (part[judged] for part in process.leave_one_out())
    standard = missed / np.sqrt(len(judged) * variance[:, None])
    core = t[: runs.core] - t[: runs.core].mean(axis=0)
    # Scatter shows itself in every direction that it has.
    if not runs.random:
        unseen = _unseen_errors(standard, core, scale, len(whitener) + 1)
        standard = np.concatenate([standard, unseen])
    errors = principal(standard * scale, ERROR_RANK)[1] @ standard
    rest = np.maximum((standard**2).sum(axis=0) - (errors**2).sum(axis=0), 0.0)
    error = (transform.inverse(t[judged] - missed) - runs.y[judged]) / runs.noise_sd
    score = np.log((error**2).sum(axis=1) + 1e-12).mean()
    score += transform.curved * _TRANSFORM_MARGIN / len(judged)
    return score, process._replace(errors=errors, rest=rest), position


def fit_separable(
    runs: WeightedRuns,
    transforms: Iterable[str],
    positions: Mapping[str, np.ndarray],
    capacity: int,
) -> Fit:
    """The process, among those of the `transforms`, that best predicts the runs that are judged.

    A search goes on from its transform's entry in `positions`, if it has one. Fits with the same
    `capacity`, which is no less than the number of runs, share their compiled search.
    """
    # A fit that took scatter for detail would hold on to that, so each of these starts afresh.
    starts = {} if runs.random else positions
    fits = {name: _fit_with(runs, name, starts.get(name), capacity) for name in transforms}
    best = min(fits, key=lambda name: np.nan_to_num(fits[name][0], nan=np.inf))
    return Fit(fits[best][1], best, {**positions} | {name: fit[2] for name, fit in fits.items()})
