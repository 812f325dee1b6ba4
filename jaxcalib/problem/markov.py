"""A Matérn 5/2 process along one axis, at a cost linear in the number of points.

With its first two derivatives the process is Markov, so a Kalman filter gives the exact Cholesky
factor of its covariance (Hartikainen and Särkkä 2010).
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcalib.gaussian import Blocks, Gaussian

# The covariance of the state with the process, where the state is in units of the decay rate.
_STATIONARY = np.array([1, 0, -1 / 3])
# About the arithmetic of one step of the filter, counted as that of a dense factorisation is.
_STEP = 13_000


def _transition(step: Array) -> Float[Array, "3 3"]:
    t, half = step, step**2 / 2
    rows = [
        [1 + t + half, t + 2 * half, half],
        [-half, 1 + t - 2 * half, t - half],
        [half - t, 2 * half - 3 * t, 1 - 2 * t + half],
    ]
    return jnp.exp(-t) * jnp.array(rows)


def _moved(transition: Float[Array, "3 3"], state: Float[Array, "3 *rest"]) -> Array:
    """`transition @ state` along the first axis, spelled out so that it fuses into one pass."""
    columns = transition.T.reshape(3, 3, *[1] * (state.ndim - 1))
    return columns[0] * state[:1] + columns[1] * state[1:2] + columns[2] * state[2:]


class _Filter(NamedTuple):
    """For each point in order along the axis: what carries the state there, and what updates it."""

    transition: Float[Array, "n 3 3"]
    scale: Float[Array, "n q"]
    sd: Float[Array, "n q"]
    gain: Float[Array, "n 3 q"]


class Markov(Gaussian):
    """A diagonal covariance plus, for each output, `scale` times a process of unit variance.

    `places` are those of the points, in length scales and in any order.
    """

    diagonal: Float[Array, " m"]
    scale: Float[Array, " m"]
    places: Float[Array, " n"]

    def _sorted(self, array: Array) -> Float[Array, "n q *k"]:
        return array.reshape(len(self.places), -1, *array.shape[1:])[jnp.argsort(self.places)]

    @jax.jit
    def _filter(self) -> _Filter:
        places, scale = np.sqrt(5) * jnp.sort(self.places), self._sorted(self.scale)
        transitions = jax.vmap(_transition)(jnp.diff(places, prepend=places[:1]))

        def step(
            explained: Array, point: tuple[Array, Array, Array]
        ) -> tuple[Array, tuple[Array, Array]]:
            transition, scale, diagonal = point
            explained = _moved(transition, _moved(transition, explained).swapaxes(0, 1))
            link = scale[None] * (_STATIONARY[:, None] - explained[0])
            sd = jnp.sqrt(scale * link[0] + diagonal)
            gain = link / sd[None]
            return explained + gain[:, None] * gain[None], (sd, gain)

        points = transitions, scale, self._sorted(self.diagonal)
        updates = jax.lax.scan(step, jnp.zeros((3, 3, scale.shape[1])), points)[1]
        return _Filter(transitions, scale, *updates)

    def _sweep(self, array: Array, fn: Callable[..., tuple[Array, Array]]) -> Array:
        """Run the filter. `fn(given, predicted, sd)` is a point's innovation, and its result."""

        def step(state: Array, point: tuple[_Filter, Array]) -> tuple[Array, Array]:
            own, given = point
            state = _moved(own.transition, state)
            innovation, result = fn(given, own.scale[:, None] * state[0], own.sd[:, None])
            return state + own.gain[..., None] * innovation[None], result

        columns = self._sorted(array.reshape(len(array), -1))
        first = jnp.zeros((3, *columns.shape[1:]))
        results = jax.lax.scan(step, first, (self._filter(), columns))[1]
        return results[jnp.argsort(jnp.argsort(self.places))].reshape(array.shape)

    @jax.jit
    def whiten(self, residual: Array) -> Array:
        def standardised(given: Array, predicted: Array, sd: Array) -> tuple[Array, Array]:
            return (innovation := (given - predicted) / sd), innovation

        return self._sweep(residual, standardised)

    @jax.jit
    def sample(self, normal: Array) -> Array:
        return self.mean + self._sweep(normal, lambda given, mean, sd: (given, mean + sd * given))

    @property
    def half_log_det(self) -> Array:
        return jnp.log(self._filter().sd).sum()

    @property
    def operations(self) -> int:
        return _STEP * len(self.mean)

    @property
    def variance(self) -> Array:
        return self.diagonal + self.scale**2

    @property
    def _dense(self) -> Gaussian:
        r = np.sqrt(5) * jnp.abs(self.places[:, None] - self.places[None])
        scale = self.scale.reshape(len(r), -1)
        matrices = jnp.einsum("ia,ij,ja->aij", scale, (1 + r + r**2 / 3) * jnp.exp(-r), scale)
        return Blocks(self.mean, matrices).measured(jnp.ones(len(self.mean)), self.diagonal)

    @property
    def covariance(self) -> Array:
        return self._dense.covariance

    def split(self, head: Array) -> tuple[Gaussian, Gaussian]:
        return self._dense.split(head)

    def measured(self, gain: Array, variance: Array) -> "Markov":
        diagonal = gain**2 * self.diagonal + variance
        return Markov(gain * self.mean, diagonal, gain * self.scale, self.places)

    def repeated(self, rows: np.ndarray) -> "Markov":
        q = len(self.mean) // len(self.places)
        by_number = self.mean[rows], self.diagonal[rows], self.scale[rows]
        return Markov(*by_number, self.places[rows[::q] // q])
