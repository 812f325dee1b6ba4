"""What a rule sees when it chooses a run: the posterior as weighted nodes, and the candidates."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcalib._util.mapping import blocked
from jaxcalib.acquisition.failures import Rows, best_row
from jaxcalib.data import Observations
from jaxcalib.inference.density import Target
from jaxcalib.problem.problem import Problem
from jaxcalib.surrogate.process import Process, Projection
from jaxcalib.surrogate.stationary import GlobalSurrogate, each
from jaxcalib.surrogate.training import TrainingSet

_GROUP = 16


class Outlook(eqx.Module):
    """The state of a calibration.

    Attributes:
        problem: Over a surrogate that already counts on the pending runs.
        x: The distinct field points, or a random part of them if they are many.
        theta: Candidate parameters.
        nodes: Latent draws from the prior times some likelihood, whose log is `log_drawn`.
        failed: Runs that failed.
    """

    problem: Problem
    data: Observations | None
    x: Float[Array, "X d"]
    theta: Float[Array, "T p"]
    nodes: Float[Array, "K latent"]
    log_drawn: Float[Array, " K"]
    failed: TrainingSet

    @property
    def surrogate(self) -> GlobalSurrogate:
        """The problem's model."""
        assert isinstance(self.problem.model, GlobalSurrogate)
        return self.problem.model

    @property
    def target(self) -> Target:
        """The posterior."""
        assert self.data is not None
        return Target(self.problem, self.data)

    @property
    def grid(self) -> Rows:
        """Every candidate theta at every field point; `x` varies fastest."""
        return jnp.tile(self.x, (len(self.theta), 1)), jnp.repeat(self.theta, len(self.x), axis=0)

    def best(self, rows: Rows, merit: Float[Array, " C"]) -> tuple[Array, Array]:
        """The row of highest `merit` among those that should not fail."""
        return best_row(self.surrogate, self.failed, rows, merit)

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

        For a run of variance `s²` whose covariance with the field outputs is `g`, and residuals
        `r`: `a = gᵀV⁻¹g / s²` is the share of its variance that the data explain, and
        `t = gᵀV⁻¹r / s` is how many sds they shift it by. Both are `[components, C]`. One
        factorisation for each node serves every row.
        """
        surrogate, target, prior = self.surrogate, self.target, self.problem.prior
        data, inputs = target.data, surrogate.inputs
        seen, variance = each(lambda process: process.at_rows(inputs, *rows), surrogate.process)
        # For each process, the loadings of its components: one, or all if the kernel is shared.
        loadings = surrogate.outputs.loadings.T.reshape(len(variance), -1, data.y.size // len(data))

        def at_node(z: Array, own: Array) -> Any:
            gaussian, theta = target.gaussian(z), prior.theta(z[: prior.dimension])
            residual = gaussian.whiten(data.flat - gaussian.mean)

            def of_process(
                process: Process, loadings: Array, seen: Projection, variance: Array
            ) -> tuple[Array, Array]:
                x, basis = data.x, jnp.eye(len(data))
                if surrogate.knots is not None:
                    x, basis = (
                        surrogate.knots,
                        process.at_knots(inputs, x, surrogate.knots, theta)[1],
                    )

                def of_component(loading: Array) -> tuple[Array, Array]:
                    white = gaussian.whiten(data.seen[:, None] * jnp.kron(basis, loading[:, None]))
                    # Only the part of the whitened space that this component reaches matters.
                    reach = white if len(white) == len(x) else jnp.linalg.qr(white, mode="r")
                    both = jnp.concatenate([reach, (residual @ white)[None]])
                    cross = process.cross(inputs, x, theta, rows, seen, both)
                    explained = (
                        sum(row**2 for row in cross[:-1])
                        if len(cross) <= 16
                        else (cross[:-1] ** 2).sum(axis=0)
                    )
                    share = jnp.clip(explained / variance, 0.0, 1 - 1e-12)
                    return share, cross[-1] / jnp.sqrt(variance)

                return each(of_component, loadings)

            a, t = each(of_process, surrogate.process, loadings, seen, variance)
            return fn(a.reshape(-1, len(rows[0])), t.reshape(-1, len(rows[0])), own)

        def add_up(terms: Any) -> Any:
            return jax.tree.map(lambda part: total(part, axis=0), terms)

        # Totals of small groups of nodes, so that the terms of all are never held at once.
        groups = self.nodes.reshape(-1, _GROUP, self.nodes.shape[1]), per_node.reshape(-1, _GROUP)
        points = len(data if surrogate.knots is None else surrogate.knots)
        cost = _GROUP * (variance.size * loadings.shape[1] * (points + 1) + target.cost)
        return add_up(blocked(lambda group: add_up(jax.vmap(at_node)(*group)), groups, cost))

    def information(self, rows: Rows) -> Float[Array, " C"]:
        """The nats that each run should reveal about the outputs that were measured."""
        weights = jnp.exp(self.node_log_weights()[0])
        return self.look_ahead(rows, lambda a, _, w: -0.5 * w * jnp.log1p(-a).sum(axis=0), weights)

    def information_left(self) -> Float[Array, ""]:
        """The nats that the simulator itself would reveal, on average over the nodes."""
        target = self.target
        exact = Target(self.problem.plug_in(), target.data)

        def gap(z: Array) -> Array:
            return target.gaussian(z).half_log_det - exact.gaussian(z).half_log_det

        return blocked(gap, self.nodes, target.cost).mean()
