"""Fit length scales and a nugget by restricted maximum likelihood, from several starts."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcalib._util.mapping import lanes, one_by_one
from jaxcalib.optimize import minimize
from jaxcalib.surrogate.frame import Frame
from jaxcalib.surrogate.kernels import matern_slopes
from jaxcalib.surrogate.process import Sites, gram, least_nugget, solve

MAX_STARTS = 64
# Starts are compared on at most the first number of runs, and the winner is refined on at most the
# second. More would hardly move it, at a cost of their cube.
_SCREENING_RUNS, _REFINING_RUNS = 192, 3072
# The search sees log(nugget) divided by this, since it ranges far more widely than a length scale.
_NUGGET_STRIDE = 2.0
# The length scale of an input that the runs never varied, as a share of its range. It is short, so
# that the band soon grows to the outputs' whole spread away from the one value that was run.
_UNTRIED_SCALE = 0.25


def _unpack(frame: Frame, position: Array) -> tuple[Array, Array]:
    """A position holds log(length scale / the runs' spread) for each input, then the nugget."""
    assert frame.spread is not None
    scales = jnp.exp(position[:-1]) * frame.spread
    rates = 1 / jnp.where(frame.spread > 0, scales, _UNTRIED_SCALE)
    return rates, jnp.exp(_NUGGET_STRIDE * position[-1])


def _pack(frame: Frame, rates: Array, nugget: Array) -> Array:
    assert frame.spread is not None
    relative = jnp.where(rates * frame.spread > 0, rates * frame.spread, 1.0)
    return jnp.append(-jnp.log(relative), jnp.log(nugget) / _NUGGET_STRIDE)


def _penalty(position: Array, count: Array) -> Array:
    """Weak preferences that settle what the likelihood leaves open.

    They are against length scales below the runs' spacing (the process collapses to noise), against
    very long ones (an input is written off on no evidence), and against a nugget that gains under
    about three nats.
    """
    log_scales = position[:-1]
    collapse, write_off = jnp.exp(-log_scales) / count, 0.2 * jax.nn.softplus(log_scales)
    return (collapse + write_off).sum() + 0.12 * _NUGGET_STRIDE * position[-1]


def _refine(frame: Frame, sites: Sites, y: Array, start: Array) -> tuple[Array, Array]:
    count = sites.mask.sum()

    def loss(position: Array) -> Array:
        rates, nugget = _unpack(frame, position)
        matrix = gram(frame, sites, rates, nugget)
        held = jax.lax.stop_gradient(matrix)
        solved = solve(held, sites, y)
        # The likelihood's slope in the matrix has a closed form, far cheaper than differentiating
        # the factorisation. The last term is zero, with that slope.
        weights = solved.weights.reshape(len(y), -1)
        slope = solved.precision - weights @ weights.T / (solved.variance * weights.shape[1])
        if frame.kernel is None:
            slopes = matern_slopes(sites.unit * jax.lax.stop_gradient(rates)[None], slope * held)
            linear = 0.5 * (jnp.trace(slope) * nugget - slopes @ position[:-1])
        else:
            linear = 0.5 * jnp.vdot(slope, matrix)
        return (
            _penalty(position, count)
            - solved.log_likelihood
            + linear
            - jax.lax.stop_gradient(linear)
        )

    inputs = len(start) - 1
    low = jnp.append(
        jnp.full(inputs, -jnp.log(4 * count)), jnp.log(least_nugget(sites)) / _NUGGET_STRIDE
    )
    high = np.append(np.full(inputs, np.log(1e5)), np.log(10) / _NUGGET_STRIDE)
    tolerance = count * jnp.where(count > 128, 1e-3, 1e-4)
    best = minimize(loss, start, low, high, evaluations=120, tolerance=tolerance, first_step=1.0)
    return best.x, best.value


def fit_hyperparameters(
    key: PRNGKeyArray,
    frame: Frame,
    sites: Sites,
    y: Float[Array, "M *k"],
    first: tuple[Array, Array],
    starts: Array,
) -> tuple[Float[Array, " D"], Float[Array, ""]]:
    """The best `(rates, nugget)` found from `first` and from `starts - 1` other places."""
    inputs = sites.unit.shape[1]
    chance = jax.random.uniform(key, (MAX_STARTS, inputs + 1))
    log_scales = np.log(0.03 * inputs) + np.log(30) * chance[:, :-1]
    log_nuggets = np.log(1e-8) + np.log(1e7) * chance[:, -1:]
    positions = jnp.concatenate([log_scales, log_nuggets / _NUGGET_STRIDE], axis=1)
    positions = positions.at[0].set(_pack(frame, *first))

    def at_most(count: int) -> tuple[Sites, Array]:
        if len(y) <= count:
            return sites, y
        rows = jnp.argsort(jax.random.uniform(key, y.shape[:1]) - sites.mask)[:count]
        return jax.tree.map(lambda part: part[rows], (sites, y))

    screening = at_most(_SCREENING_RUNS)

    def attempt(index: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        position, value = _refine(frame, *screening, positions[index])
        return jnp.where(value < best[1], position, best[0]), jnp.minimum(value, best[1])

    # Among many runs the likelihood has few summits.
    starts = starts if len(y) <= _SCREENING_RUNS else (starts + 2) // 3
    edges, nothing = starts * np.arange(lanes() + 1) // lanes(), jnp.array(jnp.inf, float)
    ends, values = one_by_one(
        lambda own: jax.lax.fori_loop(own[0], own[1], attempt, (positions[0], nothing)),
        (edges[:-1], edges[1:]),
    )
    position = ends[values.argmin()]
    if len(y) > _SCREENING_RUNS:
        # Roughness may show only among all the runs, and a nugget at its floor has no slope to
        # climb by. So restart from one worth at least 1% of the output's sd.
        rates, nugget = _unpack(frame, position)
        variance = solve(gram(frame, screening[0], rates, nugget), *screening).variance
        restart = _pack(frame, rates, jnp.maximum(nugget, 1e-4 / jnp.maximum(variance, 1.0)))
        position, _ = _refine(frame, *at_most(_REFINING_RUNS), restart)
    rates, nugget = _unpack(frame, position)
    return rates, jnp.maximum(nugget, least_nugget(sites))
