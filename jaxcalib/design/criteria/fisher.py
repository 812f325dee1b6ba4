"""Criteria on the Fisher information: cheap, and right where the model is close to linear."""

from collections.abc import Callable, Iterable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcalib._util.arrays import labelled, leaf
from jaxcalib._util.mapping import blocked
from jaxcalib.design.budget import Budget
from jaxcalib.design.criteria.base import ParameterCriterion, soft_least
from jaxcalib.design.criteria.psi import Psi, inverse_root
from jaxcalib.design.estimators import Estimate
from jaxcalib.design.experiment import Experiment
from jaxcalib.design.samples import Samples
from jaxcalib.gaussian import cholesky
from jaxcalib.optimize import minimize
from jaxcalib.problem.problem import Problem
from jaxcalib.space.prior import Prior
from jaxcalib.space.sobol import unit_points


def _jacobian(fn: Callable[[Array], Array], point: Array) -> Array:
    try:
        return jax.jacfwd(fn)(point)
    except TypeError:  # A model with a custom reverse rule, such as an ODE's adjoint.
        return jax.jacrev(fn)(point)


def _prior_precision(prior: Prior, values: Array, widths: Array) -> Array:
    """`−∇² log prior`, with negative eigenvalues set to zero in units of the prior's widths."""
    if prior.plain:
        return jnp.zeros((len(values),) * 2)
    units = jnp.outer(widths, widths)
    curvature = jnp.nan_to_num(-jax.hessian(prior.log_prob)(values) * units, posinf=0, neginf=0)
    # Holding the axes keeps the gradient finite where eigenvalues repeat.
    strength, axes = jnp.linalg.eigh(jax.lax.stop_gradient(curvature))
    keep = (axes * (strength > 0)[None]) @ axes.T
    return keep @ curvature @ keep / units


def information(experiment: Experiment, values: Float[Array, " values"]) -> Float[Array, "p p"]:
    """`JᵀV⁻¹J + M₀` over the free parameters, for the planned and the given measurements."""
    prior = experiment.problem.prior
    theta, nuisance = jnp.split(values, [len(prior.free)])
    plug_in = eqx.tree_at(lambda e: e.problem, experiment, experiment.problem.plug_in())
    slopes = _jacobian(lambda theta: plug_in.joint(jnp.append(theta, nuisance)).mean, theta)
    white, widths = experiment.joint(values).whiten(slopes), prior.widths()
    matrix = white.T @ white + _prior_precision(prior, theta, widths)
    # Too few points leave the matrix singular, and a search must still be able to rank them.
    return matrix + jnp.diag(1e-13 * len(theta) * jnp.diag(matrix) + 1e-40 / widths**2)


class Fisher(ParameterCriterion):
    """`psi` of the whole design's information matrix `JᵀV⁻¹J + M₀`.

    `J` is the model's Jacobian and `M₀` the prior's precision. Parameters that are not of interest
    are integrated out.

    Args:
        psi: `"logdet"`, `"det"`, `"trace"`, `"trace_inverse"`, `"min_eigenvalue"`,
            `"max_eigenvalue"`, or a function of the matrix, with `maximize` stated.
        over: `"mean"` over the prior; `"worst"` over `prior.box()`; or one theta, as an array or
            by name, for a locally optimal design.

    >>> local = jc.criteria.Fisher("trace", over=[1.5])
    >>> round(jc.score_design(key, problem, [1.0], local).value)
    100
    """

    psi: Psi
    over: str = eqx.field(static=True)
    theta: Any

    def __init__(
        self,
        psi: str | Callable[[Array], Any] = "logdet",
        over: Any = "mean",
        *,
        maximize: bool | None = None,
        parameters: Iterable[str] | None = None,
        scale: str | None = None,
    ) -> None:
        self.parameters, self.scale = parameters, scale
        self.psi = Psi(psi, maximize, larger=True)
        if not isinstance(over, str):
            theta, names = labelled(over, "over")
            self.over = "local"
            self.theta = (
                dict(zip(names, map(leaf, theta.ravel()), strict=True)) if names else leaf(theta)
            )
        elif over in ("mean", "worst"):
            self.over, self.theta = over, None
        else:
            raise ValueError(f'over= takes "mean", "worst" or one theta; got {over!r}.')

    @property
    def maximize(self) -> bool:
        return self.psi.maximize

    @property
    def label(self) -> str:
        return f"{self.over} Fisher {self.psi.name}"

    @property
    def logarithmic(self) -> bool:
        return self.psi.is_one_of("logdet")

    @property
    def random(self) -> bool:
        return self.over != "local"

    @property
    def smooth(self) -> bool:
        return self.over != "worst" and not self.psi.is_one_of("min_eigenvalue")

    def _at(
        self, experiment: Experiment, values: Array, softness: Array | None
    ) -> tuple[Array, Array]:
        """The value, and whether it rests on a singular matrix."""
        problem, matrix = experiment.problem, information(experiment, values)
        if self.chosen(problem) != problem.prior.free:
            root = inverse_root(matrix)[:, self.columns(problem)]
            root = inverse_root(root.T @ root * (1 + 1e-13 * np.eye(root.shape[1])))
            matrix = root.T @ root
        pivots = jnp.diag(cholesky(matrix)) ** 2
        empty = pivots * problem.prior.widths()[self.columns(problem)] ** 2 < 1e-38
        singular = (empty | (pivots < 1e-12 * len(matrix) * jnp.diag(matrix))).any()
        units = self.units(problem)
        matters = not self.psi.is_one_of("trace", "max_eigenvalue")
        return self.psi(matrix * jnp.outer(units, units), softness), singular & matters

    def _local_values(self, prior: Prior) -> Array:
        theta = self.theta
        if isinstance(theta, dict) and set(prior.free) <= set(theta) <= set(prior.names):
            return jnp.stack([theta[name] for name in prior.free])
        if not isinstance(theta, dict) and theta.size in (len(prior), len(prior.free)):
            return prior.free_values(theta.ravel()) if theta.size == len(prior) else theta.ravel()
        given = tuple(theta) if isinstance(theta, dict) else f"shape {theta.shape}"
        raise ValueError(f"over= needs a value for each of {prior.free}; got {given}.")

    def estimate(
        self, experiment: Experiment, samples: Samples, budget: Budget, softness: Array | None
    ) -> Estimate:
        problem = experiment.problem
        problem.need_gradients("A Fisher criterion")
        cost = problem.cost(experiment.all_x) * len(problem.names)

        if self.over == "mean":
            values = jax.vmap(problem.unknowns.from_latent)(samples.draws)
        elif self.over == "local":
            values = _with_typical_nuisance(problem, self._local_values(problem.prior))[None]
        else:
            values = _worst_points(*jax.lax.stop_gradient((self, experiment)), samples, budget)
        each, singular = blocked(lambda row: self._at(experiment, row, softness), values, cost)
        if self.over != "worst":
            return Estimate(each.mean(), strain=singular.mean(dtype=float))
        sign = 1 if self.maximize else -1
        width = None if softness is None else softness * self.size((sign * each).min())
        return Estimate(sign * soft_least(sign * each, width), strain=singular.any() * 1.0)

    def caveat(self, budget: Budget) -> str:
        return (
            f"This {self.label} rests on a singular information matrix, so its size is arbitrary. "
            "The design cannot identify all the parameters: add points, or move them."
        )


def _with_typical_nuisance(problem: Problem, theta: Array) -> Array:
    typical = problem.unknowns.from_latent(jnp.zeros(problem.unknowns.dimension))
    return jnp.append(theta, typical[len(theta) :])


def _worst_points(
    criterion: Fisher, experiment: Experiment, samples: Samples, budget: Budget
) -> Array:
    """Points of the prior's box, corners among them, with the worst few moved to be worse still."""
    problem, sign = experiment.problem, 1 if criterion.maximize else -1
    box, count = problem.prior.box(), max(budget.draws // 2, 4)

    def values(unit: Array) -> Array:
        return _with_typical_nuisance(problem, problem.prior.free_values(box.from_unit(unit)))

    def merit(unit: Array) -> Array:
        return sign * criterion._at(experiment, values(unit), None)[0]

    inside = unit_points(samples.key, count, len(box))
    corners = (
        np.array(list(np.ndindex((2,) * len(box))), float)
        if 2 ** len(box) <= count
        else inside.round()
    )
    unit = jnp.concatenate([inside, corners])
    if budget.draws >= 64:
        merits = jax.vmap(merit)(unit)
        size = criterion.size(merits.min())

        def descend(start: Array) -> Array:
            return minimize(
                lambda u: merit(u) / size, start, 0.0, 1.0, evaluations=25, tolerance=1e-7
            ).x

        unit = jnp.concatenate([unit, jax.vmap(descend)(unit[jnp.argsort(merits)[:6]])])
    return jax.vmap(values)(unit)
