"""Rules for choosing the next simulator run. Adding a rule means adding one class."""

from abc import abstractmethod
from dataclasses import replace
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.special import logsumexp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcalib._util.mapping import blocked
from jaxcalib.acquisition.failures import Rows
from jaxcalib.acquisition.outlook import Outlook
from jaxcalib.inference.density import Target
from jaxcalib.space.sobol import normal_points, unit_points
from jaxcalib.surrogate.training import TrainingSet

__all__ = ["EIVAR", "ExpectedImprovement", "Information", "MaxVariance", "ParameterGain", "Rule"]

Run = tuple[Float[Array, " d"], Float[Array, " p"]]
# The share of the prior that counts as plausible: wide enough to hold a mode that was missed.
_PLAUSIBLE = 0.125


class Rule(eqx.Module):
    """Chooses one run from an `Outlook`.

    >>> class Lowest(jc.rules.Rule):
    ...     def choose(self, key, outlook):
    ...         return outlook.best(outlook.grid, -outlook.grid[1][:, 0])
    """

    needs_data: ClassVar[bool] = True
    # Whether a run is chosen for what it reveals, so that one that reveals nothing may be replaced.
    seeks_information: ClassVar[bool] = False

    @abstractmethod
    def choose(self, key: PRNGKeyArray, outlook: Outlook) -> Run:
        """The `(x, theta)` to run next."""

    def doubt(self, runs: int) -> float:
        """By how much to multiply the surrogate's variance, after so many runs."""
        return 1.0


def _relative_variance(outlook: Outlook, rows: Rows) -> Float[Array, " C"]:
    surrogate = outlook.surrogate
    variance = surrogate.marginals(*rows)[1].reshape(len(rows[0]), -1)
    return variance @ surrogate.outputs.scale**-2


class MaxVariance(Rule):
    """Run where the surrogate is least certain, anywhere in the domain. It needs no data.

    >>> rule = jc.rules.MaxVariance()
    >>> jc.propose_runs(key, jc.Problem(surrogate, prior), None, rule=rule).x.shape
    (1, 1)
    """

    needs_data: ClassVar[bool] = False

    def choose(self, key: PRNGKeyArray, outlook: Outlook) -> Run:
        domain, prior = outlook.surrogate.domain, outlook.problem.prior
        unit = unit_points(key, 4096, len(domain) + prior.dimension)
        z = prior.latent_draws(key, jax.scipy.special.ndtri(unit[:, len(domain) :]))
        rows = domain.from_unit(unit[:, : len(domain)]), jax.vmap(prior.theta)(z)
        return outlook.best(rows, _relative_variance(outlook, rows))


class PlausibleVariance(Rule):
    """Run where the surrogate is least certain, in the part of the prior that fits best."""

    def choose(self, key: PRNGKeyArray, outlook: Outlook) -> Run:
        prior, target = outlook.problem.prior, outlook.target
        drawn = prior.latent_sample(key, len(outlook.nodes))
        z = outlook.nodes.at[:, : prior.dimension].set(drawn)
        best = jnp.argsort(-target.log_parts(z)[:, 1])[: int(_PLAUSIBLE * len(z))]
        rows = replace(outlook, theta=jax.vmap(prior.theta)(drawn[best])).grid
        return outlook.best(rows, _relative_variance(outlook, rows))


class Information(Rule):
    """Run what reveals most about the measured outputs, on average over the posterior.

    It maximises `E[−log(1 − a)]`; see `Outlook.look_ahead` for `a`, and for `t` below.

    >>> rule = jc.rules.Information()
    """

    seeks_information: ClassVar[bool] = True

    def choose(self, key: PRNGKeyArray, outlook: Outlook) -> Run:
        return outlook.best(outlook.grid, outlook.information(outlook.grid))


class _Cautious(Rule):
    """A rule that, trusting the surrogate too far, could lock onto a wrong mode."""

    seeks_information: ClassVar[bool] = True
    caution: float = eqx.field(static=True, default=16.0)

    def __check_init__(self) -> None:
        if not self.caution >= 1:
            raise ValueError(f"caution must be 1 or more; got {self.caution!r}.")

    def doubt(self, runs: int) -> float:
        return self.caution if runs % 5 == 0 else 1.0


class ParameterGain(_Cautious):
    """Run what is expected to change the posterior most: the default.

    It maximises the mutual information between the run's output and the parameters,
    `½ log(E[1 − a] + Var t) − ½ E log(1 − a)`, which is by how much the run should lower the
    divergence from the exact posterior. Against locking onto a wrong mode, every fifth run is
    chosen with the surrogate's variance multiplied by `caution`.

    >>> rule = jc.rules.ParameterGain(caution=4)
    """

    def choose(self, key: PRNGKeyArray, outlook: Outlook) -> Run:
        def terms(a: Array, t: Array, weight: Array) -> tuple[Array, ...]:
            return weight * t, weight * (t**2 - a), weight * jnp.log1p(-a)

        weights = jnp.exp(outlook.node_log_weights()[0])
        shift, growth, log_left = outlook.look_ahead(outlook.grid, terms, weights)
        return outlook.best(outlook.grid, (jnp.log1p(growth - shift**2) - log_left).sum(axis=0))


class EIVAR(_Cautious):
    """Run what most lowers the integrated variance of the posterior density (Sürer et al.).

    It maximises `∫ prior² · likelihood² · exp(t² / (1 + a)) / √(1 − a²)`. `caution` is as for
    `ParameterGain`.

    >>> rule = jc.rules.EIVAR(caution=1)  # The rule as published.
    """

    def choose(self, key: PRNGKeyArray, outlook: Outlook) -> Run:
        prior, box = outlook.problem.prior, outlook.surrogate.parameters

        def log_prior(z: Array) -> Array:
            """The prior's density in the surrogate's coordinates, where a log scale is flat."""
            theta = prior.theta(z[: prior.dimension])
            stretch = jnp.log(jnp.where(jnp.array(box.log), theta, 1.0)).sum()
            return prior.log_prob(prior.free_values(theta)) + stretch

        def log_reduction(a: Array, t: Array, log_weight: Array) -> Array:
            growth = (t**2 / (1 + a) - 0.5 * jnp.log1p(-(a**2))).sum(axis=0)
            return log_weight + growth + jnp.log(-jnp.expm1(-growth) + 1e-300)

        # Capped, since the square of a density with a pole has no finite integral.
        height = jax.vmap(log_prior)(outlook.nodes)
        height = jnp.minimum(height, jnp.quantile(height, 0.95))
        log_weights, log_likelihood = outlook.node_log_weights()
        merit = outlook.look_ahead(
            outlook.grid, log_reduction, log_weights + log_likelihood + height, logsumexp
        )
        return outlook.best(outlook.grid, merit)


class ExpectedImprovement(Rule):
    """Run the theta expected to improve most on the least sum of squares (Damblin et al. 2018).

    Args:
        points: Where to run it. `"variance"`: at the one field point where the surrogate is least
            certain. `"tradeoff"`: where that variance times the prior variance of its mean is
            largest. `"all"`: at every field point, before moving to another theta.

    >>> rule = jc.rules.ExpectedImprovement(points="tradeoff")
    """

    points: str = eqx.field(static=True, default="variance")

    def __check_init__(self) -> None:
        if self.points not in ("variance", "tradeoff", "all"):
            raise ValueError(f'points= takes "variance", "tradeoff" or "all"; got {self.points!r}.')

    def _theta(self, key: PRNGKeyArray, outlook: Outlook, complete: Array) -> Array:
        problem, data, table = outlook.problem, outlook.target.data, outlook.surrogate.training
        free = len(problem.prior.free)
        nuisance = jax.vmap(problem.unknowns.from_latent)(outlook.nodes)[:, free:].mean(axis=0)
        normal = normal_points(key, 128, data.y.size)

        def squares(theta: Array) -> Array:
            """Draws of the sum of squares, in units of the noise."""
            values = jnp.append(problem.prior.free_values(theta), nuisance)
            noise = problem.plug_in().observed(data, values)
            error = outlook.surrogate.gaussian(data.x, theta).measured(
                data.seen, 1e-10 * noise.variance
            )
            return (noise.whiten(data.flat[:, None] - jax.vmap(error.sample)(normal).T) ** 2).sum(
                axis=0
            )

        cost = Target(problem, data).cost + normal.size
        draws = blocked(squares, jnp.concatenate([table.theta, outlook.theta]), cost)
        visited, candidates = jnp.split(draws, [len(table.theta)])
        counted = jnp.where(complete.any(), complete, table.mask > 0)
        least = jnp.where(counted, visited.mean(axis=1), jnp.inf).min()
        # The log of a softened (least − squares)₊, which still ranks candidates far from improving.
        gain = (least - candidates) / 0.01
        merit = logsumexp(jnp.where(gain < -30, gain, jnp.log(jax.nn.softplus(gain))), axis=1)
        return outlook.best(outlook.grid, jnp.repeat(merit, len(outlook.x)))[1]

    def choose(self, key: PRNGKeyArray, outlook: Outlook) -> Run:
        surrogate, x = outlook.surrogate, outlook.x
        if self.points == "all":
            x = outlook.target.data.x
            made, last = surrogate.training, surrogate.training.mask.sum().astype(int) - 1

            def run_at(runs: TrainingSet, theta: Array) -> Array:
                same = (runs.theta == theta[None]).all(axis=1) & (runs.mask > 0)
                return ((x[:, None] == runs.x[None]).all(axis=2) & same[None]).any(axis=1)

            complete = jax.vmap(lambda theta: run_at(made, theta).all())(made.theta) & (
                made.mask > 0
            )
            done = run_at(made, made.theta[last])
            todo = ~done & ~run_at(outlook.failed, made.theta[last])
            unfinished = done.any() & todo.any()
            theta = jnp.where(unfinished, made.theta[last], self._theta(key, outlook, complete))
            return x[jnp.where(unfinished, todo.argmax(), 0)], theta

        theta = self._theta(key, outlook, jnp.zeros(len(surrogate.training.mask), bool))
        rows = x, jnp.tile(theta, (len(x), 1))
        merit = _relative_variance(outlook, rows)
        if self.points == "tradeoff":
            means = jax.vmap(surrogate.mean, (None, 0))(x, outlook.problem.prior.sample(key, 256))
            merit *= means.var(axis=0).reshape(len(x), -1) @ surrogate.outputs.scale**-2
        return outlook.best(rows, merit)
