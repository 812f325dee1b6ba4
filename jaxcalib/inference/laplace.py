"""Climb to a nearby mode by damped Gauss-Newton steps, and fit a Gaussian there.

Slopes come from finite differences scaled to the posterior's own width. So the climb needs no
gradient of the model, and can itself be differentiated in reverse mode. Its results only guide
samplers whose weights are exact.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Float

from jaxcalib.gaussian import Gaussian, cholesky


class Climb(NamedTuple):
    """The best point so far, the log density's shape there, and the step to try next."""

    z: Float[Array, " r"]
    log_density: Float[Array, ""]
    gradient: Float[Array, " r"]
    information: Float[Array, "r r"]
    damping: Float[Array, ""]
    step: Float[Array, " r"]

    @classmethod
    def at(cls, z: Array) -> "Climb":
        """The state before the first step, which evaluates `z` itself."""
        zero = jnp.zeros_like(z)
        return cls(z, jnp.array(-jnp.inf, float), zero, jnp.diag(zero), jnp.zeros(()), zero)

    @property
    def promise(self) -> Float[Array, ""]:
        """About twice the gain that the next step should bring."""
        return self.gradient @ self.step


class Hill(NamedTuple):
    """The density `N(y; gaussian(z)) · exp(log_prior(z))`, for a prior of about unit precision."""

    gaussian: Callable[[Array], Gaussian]
    y: Float[Array, " m"]
    log_prior: Callable[[Array], Array]
    constant_covariance: bool

    def _shape(self, z: Array, probes: Array) -> tuple[Array, Array, Array]:
        """The log density, its gradient and the Fisher information at `z`."""
        points = z[None] + jnp.concatenate([jnp.zeros((1, len(z))), jnp.diag(probes)])
        nearby = jax.vmap(self.gaussian)(points)
        here = jax.tree.map(lambda part: part[0], nearby)
        slopes = (nearby.mean[1:] - here.mean[None]) / probes[:, None]
        white = here.whiten(jnp.column_stack([self.y - here.mean, slopes.T]))
        residual, jacobian = white[:, 0], white[:, 1:]
        log_prior, gradient = jax.value_and_grad(self.log_prior)(z)
        gradient += residual @ jacobian
        information = jacobian.T @ jacobian
        if not self.constant_covariance:
            # How the covariance alone changes the density, with the residual held.
            held = jax.vmap(lambda g: g.log_prob(self.y - here.mean + g.mean))(nearby)
            gradient += (held[1:] - held[0]) / probes
            log_variance = jnp.log(jax.vmap(lambda g: g.variance)(nearby))
            widening = (log_variance[1:] - log_variance[:1]) / probes[:, None]
            information += 0.5 * widening @ widening.T
        return log_prior - 0.5 * residual @ residual - here.half_log_det, gradient, information

    def step(self, state: Climb, probe: float = 0.01) -> Climb:
        """Try the pending step; keep it if it climbs, else damp it."""
        z, first = state.z + state.step, jnp.isinf(state.log_density)
        probes = jnp.where(first, 1e-4, probe * jax.lax.rsqrt(1 + jnp.diag(state.information)))
        shape = self._shape(z, probes)
        finite = jnp.isfinite(shape[0] + shape[1].sum() + shape[2].sum())
        # A step too small to matter is always kept, so that rounding does not decide the path.
        climbs = finite & (shape[0] >= state.log_density - 1e-3)
        curvature = state.promise / (state.step @ state.step + 1e-100)
        state = optax.tree.where(
            climbs,
            Climb(z, *shape, state.damping / 6, state.step),
            state._replace(damping=state.damping + 2 * curvature),
        )
        root = precision_root(state.information, 1 + state.damping)
        step = cho_solve((root, True), state.gradient)
        return state._replace(step=step * jax.lax.rsqrt(1 + (step @ step / 9) ** 2) ** 0.5)

    def climb(self, start: Array, steps: int) -> Climb:
        """Take a fixed number of steps, which can be differentiated."""
        return jax.lax.scan(lambda s, _: (self.step(s), None), Climb.at(start), length=steps)[0]

    def summit(self, start: Array, tolerance: float, steps: int, probe: float = 0.01) -> Climb:
        """Climb until the promised gain is below `tolerance`, or for `steps` at most."""

        def going(carry: tuple[Array, Climb]) -> Array:
            count, state = carry
            return (count < 2) | ((count < steps) & (state.promise > tolerance))

        first = jnp.zeros((), int), Climb.at(start)
        return jax.lax.while_loop(going, lambda c: (c[0] + 1, self.step(c[1], probe)), first)[1]


def precision_root(information: Float[Array, "r r"], prior: Array | float = 1.0) -> Array:
    """The Cholesky factor of `information + prior · I`, safe however ill-conditioned that is."""
    return cholesky(information + jnp.diag(prior + 1e-14 * jnp.diag(information)))
