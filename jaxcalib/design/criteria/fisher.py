"""Criteria on the Fisher information: cheap, and right where the model is close to linear."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from jaxcalib._util.arrays import labelled, leaf
from jaxcalib._util.mapping import blocked
from jaxcalib.design.criteria.base import ParameterCriterion, Temperature, soft_min
from jaxcalib.design.criteria.psi import Psi, inverse_root
from jaxcalib.design.estimators import CriterionValue
from jaxcalib.design.experiment import Experiment
from jaxcalib.design.samples import CRITERION, Samples, SampleSizes, stream
from jaxcalib.gaussian import cholesky
from jaxcalib.optimize import minimize
from jaxcalib.problem.distributions import Distributions
from jaxcalib.problem.problem import Problem
from jaxcalib.space.prior import Prior
from jaxcalib.space.sobol import unit_points

# A relative ridge, near rounding error, lets a search rank designs whose matrices are singular.
_RIDGE = 1e-13
# The ridge for a parameter with no information at all, in units of its prior width.
_NO_INFORMATION = 1e-40
# A variance of this many prior variances comes from those ridges.
_UNKNOWN = 1e6
# The worst case is refined from a few of the worst points, unless the draws are only for screening.
_WORST_STARTS, _WORST_EVALUATIONS, _SCREENING_DRAWS = 6, 25, 64


def _jacobian[Tree](fn: Callable[[Array], Tree], point: Array) -> Tree:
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
    # Eigenvectors have no finite gradient where eigenvalues repeat, so they are held fixed.
    eigenvalues, axes = jnp.linalg.eigh(jax.lax.stop_gradient(curvature))
    projection = (axes * (eigenvalues > 0)[None]) @ axes.T
    return projection @ curvature @ projection / units


def _information_terms(exact: Experiment, values: Array) -> Callable[[Array], tuple[Array, Array]]:
    """Functions of nearby values, whose slopes give the Fisher information at these `values`.

    The first is the measurements' mean, yet to be whitened. The second is standardised already, and
    holds what the spread of each measurement says.
    """
    problem, weights = exact.problem, exact.weights
    weights = jnp.ones(problem.size(exact.x)) if weights is None else weights
    roots = jnp.where(weights > 0, jnp.sqrt(jnp.where(weights > 0, weights, 1.0)), 0.0)
    here = exact.expected(values)

    def terms(nearby: Array) -> tuple[Array, Array]:
        there = exact.expected(nearby)
        location, spread = there.mean, jnp.zeros((0, len(roots)))
        if not problem.constant_covariance:
            spread = here.variance_terms(there)
        if not problem.plain(exact.given):
            families = (exact.measurements(at).distributions for at in (values, nearby))
            first, others = Distributions.information_terms(*families)
            location, spread = location + roots * first, jnp.concatenate([spread, others])
        return location, spread * roots[None]

    return terms


def information(experiment: Experiment, values: Float[Array, " values"]) -> Float[Array, "p p"]:
    """`JᵀV⁻¹J + M₀` over the free parameters, for the planned and the given measurements.

    What the errors' spread says of them is added, with the likelihood's unknowns integrated out.
    """
    problem, prior = experiment.problem, experiment.problem.prior
    p, noise = len(prior.free), problem.noise.prior if problem.noise else Prior({})
    varied = values[: p + len(noise.free)]
    exact = replace(experiment, problem=problem.plug_in().unbiased())
    slopes, spread = _jacobian(_information_terms(exact, varied), varied)
    full = experiment.expected(values)
    if not problem.independent:
        # The spread is seen only in the noise's share of the variance.
        spread *= (exact.expected(varied).variance / full.variance)[None, :, None]
    white = jnp.concatenate([full.whiten(slopes), spread.reshape(-1, len(varied))])
    matrix, widths = white.T @ white, prior.widths()
    if noise.free:
        nuisance = cholesky(matrix[p:, p:] + jnp.diag(noise.widths() ** -2))
        shared = solve_triangular(nuisance, matrix[p:, :p], lower=True)
        matrix = matrix[:p, :p] - shared.T @ shared
    matrix += _prior_precision(prior, values[:p], widths)
    return matrix + jnp.diag(_RIDGE * p * jnp.diag(matrix) + _NO_INFORMATION / widths**2)


class Fisher(ParameterCriterion):
    """`psi` of the whole design's information matrix `JᵀV⁻¹J + M₀`.

    `J` is the model's Jacobian and `M₀` the prior's precision. The matrix is that of the problem's
    likelihood, so it also counts what the errors' size says about a parameter. Parameters that are
    not of interest, and the likelihood's unknowns, are integrated out.

    Args:
        psi: `"logdet"` (D-optimal), `"trace_inverse"` (A-optimal), `"min_eigenvalue"` (E-optimal),
            `"det"`, `"trace"`, `"max_eigenvalue"`, or a function of the matrix, with `maximize`.
        over: `"mean"` over the prior; `"worst"` over `prior.box()`; or one theta, as an array or
            by name, for a locally optimal design.
        target: The matrix is then the information about this prediction, to first order. With
            `"trace_inverse"` that is c-optimal for one number, and I-optimal for many points.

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
        target: Any = None,
    ) -> None:
        self.parameters, self.scale, self.target = parameters, scale, target
        self.psi = Psi(psi, maximize, larger_is_better=True)
        if not isinstance(over, str):
            theta, names = labelled(over, "over")
            self.over, self.theta = "local", leaf(theta)
            if names:
                self.theta = dict(zip(names, map(leaf, theta.ravel()), strict=True))
        elif over in ("mean", "worst"):
            self.over, self.theta = over, None
        else:
            raise ValueError(f'over= takes "mean", "worst" or one theta; got {over!r}.')

    @property
    def maximize(self) -> bool:
        return self.psi.maximize

    @property
    def label(self) -> str:
        return f"{self.over} Fisher {self.psi.name}{self.subject}"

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
        self, experiment: Experiment, values: Array, temperature: Temperature
    ) -> tuple[Array, Array]:
        """The criterion at these `values`, and whether a singular matrix makes it arbitrary."""
        problem, matrix = experiment.problem, information(experiment, values)
        widths, units = problem.prior.widths(), jnp.ones(1) * self.units(problem)
        if self.target is not None or self.of_interest(problem) != problem.prior.free:
            # The marginal information is the inverse of the covariance of what is of interest.
            slopes = _jacobian(partial(self.measured, problem), values[: len(matrix)])
            root = inverse_root(matrix) @ slopes.T
            widths = jnp.linalg.norm(slopes * widths[None], axis=1) + 1e-150
            if self.psi.is_one_of("trace_inverse"):
                variances = (root**2).sum(axis=0)
                return (variances / units**2).sum(), (variances > _UNKNOWN * widths**2).any()
            if len(slopes) > len(matrix):
                raise ValueError(
                    f"The target has {len(slopes)} numbers and there are {len(matrix)} parameters, "
                    'so its information matrix does not exist. Use psi="trace_inverse".'
                )
            root = inverse_root(root.T @ root * (1 + _RIDGE * np.eye(len(slopes))))
            matrix = root.T @ root
        # The matrix is singular if a pivot is little more than the ridges that were added.
        pivots = jnp.diag(cholesky(matrix)) ** 2
        empty = pivots * widths**2 < 100 * _NO_INFORMATION
        singular = (empty | (pivots < 10 * _RIDGE * len(matrix) * jnp.diag(matrix))).any()
        matters = not self.psi.is_one_of("trace", "max_eigenvalue")
        return self.psi(matrix * jnp.outer(units, units), temperature), singular & matters

    def _local_values(self, prior: Prior) -> Array:
        theta = self.theta
        if isinstance(theta, dict) and set(prior.free) <= set(theta) <= set(prior.names):
            return jnp.stack([theta[name] for name in prior.free])
        if not isinstance(theta, dict) and theta.size in (len(prior), len(prior.free)):
            return prior.free_values(theta.ravel()) if theta.size == len(prior) else theta.ravel()
        given = tuple(theta) if isinstance(theta, dict) else f"shape {theta.shape}"
        raise ValueError(f"over= needs a value for each of {prior.free}; got {given}.")

    def estimate(
        self, experiment: Experiment, samples: Samples, sizes: SampleSizes, temperature: Temperature
    ) -> CriterionValue:
        problem = experiment.problem
        problem.need_gradients("A Fisher criterion")
        if self.over == "mean":
            values = jax.vmap(problem.unknowns.from_latent)(samples.draws)
        elif self.over == "local":
            values = _with_typical_nuisance(problem, self._local_values(problem.prior))[None]
        else:
            values = _worst_points(*jax.lax.stop_gradient((self, experiment)), samples)
        footprint = experiment.draw_footprint * len(problem.names)
        each, singular = blocked(lambda v: self._at(experiment, v, temperature), values, footprint)
        if self.over != "worst":
            return CriterionValue(each.mean(), degeneracy=singular.mean(dtype=float))
        sign = 1 if self.maximize else -1
        width = None if temperature is None else temperature * self.magnitude((sign * each).min())
        worst = sign * soft_min(sign * each, width)
        return CriterionValue(worst, degeneracy=singular.any().astype(float))

    def caveat(self, sizes: SampleSizes) -> str:
        return (
            f"This {self.label} rests on a singular information matrix, so its size is arbitrary. "
            "The design cannot identify all the parameters: add points, or move them."
        )


def _with_typical_nuisance(problem: Problem, theta: Array) -> Array:
    typical = problem.unknowns.from_latent(jnp.zeros(problem.unknowns.dimension))
    return jnp.append(theta, typical[len(theta) :])


def _worst_points(criterion: Fisher, experiment: Experiment, samples: Samples) -> Array:
    """Candidates for the worst case: points of the prior's box, its corners, and local minima."""
    problem, sign = experiment.problem, 1 if criterion.maximize else -1
    box, count = problem.prior.box(), max(len(samples.draws) // 2, 4)

    def values(unit: Array) -> Array:
        return _with_typical_nuisance(problem, problem.prior.free_values(box.from_unit(unit)))

    def merit(unit: Array) -> Array:
        return sign * criterion._at(experiment, values(unit), None)[0]

    inside = unit_points(stream(samples.seed, CRITERION), count, len(box))
    all_corners = 2 ** len(box) <= count
    corners = np.array(list(np.ndindex((2,) * len(box))), float) if all_corners else inside.round()
    unit = jnp.concatenate([inside, corners])
    if len(samples.draws) >= _SCREENING_DRAWS:
        merits = jax.vmap(merit)(unit)
        magnitude = criterion.magnitude(merits.min())
        descend = partial(minimize, evaluations=_WORST_EVALUATIONS, tolerance=1e-7)
        starts = unit[jnp.argsort(merits)[:_WORST_STARTS]]
        minima = jax.vmap(lambda s: descend(lambda u: merit(u) / magnitude, s, 0.0, 1.0).x)(starts)
        unit = jnp.concatenate([unit, minima])
    return jax.vmap(values)(unit)
