"""The acquisition state of a posterior: weighted nodes, candidate runs, and a run's effect."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcalib._util.mapping import blocked
from jaxcalib.acquisition.base import AcquisitionState, Rows
from jaxcalib.data import Observations
from jaxcalib.inference.density import Target
from jaxcalib.problem.problem import Problem
from jaxcalib.surrogate.process import Process, Projection
from jaxcalib.surrogate.stationary import GlobalSurrogate, each

# Nodes are summed in groups of this size, so that the terms of all are never held at once.
_GROUP = 16
# Up to this many rows, XLA adds squares faster as one expression than as a reduction.
_UNROLLED_ROWS = 16


class PosteriorState(AcquisitionState):
    """What a rule knows when it chooses a run to improve a posterior.

    Attributes:
        problem: Its model is the surrogate.
        x: The distinct field points, or a random subset if they are many.
        theta: Candidate parameters.
        nodes: Importance samples for the posterior, in latent coordinates.
        log_drawn: The log of the density that the nodes were drawn from, relative to the prior.
    """

    goal: ClassVar[str] = "a posterior"
    example_rule: ClassVar[str] = "jc.rules.EIVAR()"

    problem: Problem
    data: Observations | None
    x: Float[Array, "X d"]
    theta: Float[Array, "T p"]
    nodes: Float[Array, "K latent"]
    log_drawn: Float[Array, " K"]

    @property
    def surrogate(self) -> GlobalSurrogate:
        assert isinstance(self.problem.model, GlobalSurrogate)
        return self.problem.model

    @property
    def target(self) -> Target:
        """The posterior density."""
        assert self.data is not None
        return Target(self.problem, self.data)

    @property
    def grid(self) -> Rows:
        """Every candidate theta at every field point; `x` varies fastest."""
        return jnp.tile(self.x, (len(self.theta), 1)), jnp.repeat(self.theta, len(self.x), axis=0)

    def node_log_weights(self) -> tuple[Float[Array, " K"], Float[Array, " K"]]:
        """Each node's normalised log weight under the posterior, and its log likelihood."""
        log_likelihood = self.target.log_parts(self.nodes)[:, 1]
        return jax.nn.log_softmax(log_likelihood - self.log_drawn), log_likelihood

    def look_ahead(
        self,
        rows: Rows,
        fn: Callable[[Array, Array, Array], Any],
        per_node: Float[Array, " K"],
        total: Callable[..., Array] = jnp.sum,
    ) -> Any:
        """The `total` over the nodes of `fn(a, t, per_node[k])`, for a run at each of the `rows`.

        Let the run have variance `s²` and covariance `g` with the outputs at the field points, and
        let the data have residuals `r` and covariance `V`. Then `a = gᵀV⁻¹g / s²` is the share of
        the run's variance that the data explain, and `t = gᵀV⁻¹r / s` is how many sds they shift
        its mean by. Both are `[components, C]`. One factorisation of `V` serves every row.
        """
        surrogate, target, prior = self.surrogate, self.target, self.problem.prior
        data, inputs, knots = target.data, surrogate.inputs, surrogate.knots
        projected, variance = each(
            lambda process: process.at_rows(inputs, *rows), surrogate.process
        )
        # For each process, the loadings of its components: one, or all if the kernel is shared.
        loadings = surrogate.outputs.loadings.T.reshape(len(variance), -1, data.y.size // len(data))

        def at_node(z: Array, node_value: Array) -> Any:
            gaussian, theta = target.gaussian(z), prior.theta(z[: prior.dimension])
            residual = gaussian.whiten(data.flat - gaussian.mean)
            gain = self.problem.gain(data, self.problem.unknowns.from_latent(z))

            def of_process(
                process: Process, loadings: Array, projected: Projection, variance: Array
            ) -> tuple[Array, Array]:
                x, basis = data.x, jnp.eye(len(data))
                if knots is not None:
                    x, basis = knots, process.at_knots(inputs, x, knots, theta)[1]

                def of_component(loading: Array) -> tuple[Array, Array]:
                    white = gaussian.whiten(gain[:, None] * jnp.kron(basis, loading[:, None]))
                    # Only whiteᵀwhite matters for `a`, so a square factor of it will do.
                    factor = white if len(white) == len(x) else jnp.linalg.qr(white, mode="r")
                    stacked = jnp.concatenate([factor, (residual @ white)[None]])
                    cross = process.cross(inputs, x, theta, rows, projected, stacked)
                    a = jnp.clip(_sum_of_squares(cross[:-1]) / variance, 0.0, 1 - 1e-12)
                    return a, cross[-1] / jnp.sqrt(variance)

                return each(of_component, loadings)

            a, t = each(of_process, surrogate.process, loadings, projected, variance)
            return fn(a.reshape(-1, len(rows[0])), t.reshape(-1, len(rows[0])), node_value)

        def add_up(terms: Any) -> Any:
            return jax.tree.map(lambda term: total(term, axis=0), terms)

        groups = self.nodes.reshape(-1, _GROUP, self.nodes.shape[1]), per_node.reshape(-1, _GROUP)
        points = len(data if knots is None else knots)
        memory = _GROUP * (variance.size * loadings.shape[1] * (points + 1) + target.cost)
        return add_up(blocked(lambda group: add_up(jax.vmap(at_node)(*group)), groups, memory))

    def information(self, rows: Rows) -> Float[Array, " C"]:
        """The expected information, in nats, that each run gives on the measured outputs."""
        weights = jnp.exp(self.node_log_weights()[0])
        return self.look_ahead(rows, lambda a, _, w: -0.5 * w * jnp.log1p(-a).sum(axis=0), weights)

    def information_left(self) -> Float[Array, ""]:
        """The information that knowing the simulator exactly would give, averaged over nodes."""
        target = self.target
        exact = Target(self.problem.plug_in(), target.data)

        def entropy_gap(z: Array) -> Array:
            return target.gaussian(z).half_log_det - exact.gaussian(z).half_log_det

        return blocked(entropy_gap, self.nodes, target.cost).mean()


def _sum_of_squares(rows: Float[Array, "n C"]) -> Float[Array, " C"]:
    if len(rows) < _UNROLLED_ROWS:
        return sum((row**2 for row in rows[1:]), rows[0] ** 2)
    return (rows**2).sum(axis=0)
