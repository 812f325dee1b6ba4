"""Problems with known answers, and yardsticks that share no code with the package."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import jaxcalib as jc

KEY = jax.random.key(0)
FIVE = np.linspace(0.1, 1, 5)
# The best published design for the pharmacokinetic example, from the acebayes package.
PUBLISHED_TIMES = [0.185, 0.439, 0.692, 0.942, 1.216, 4.513, 4.764, 5.015, 5.89, 12.769, 20.566]
PUBLISHED_TIMES += [22.067, 23.248, 23.498, 23.949]


def outside_data(name):
    """A public data file kept beside the project; the test is skipped where it is absent."""
    path = Path(__file__).parents[2] / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the outside data file {name} is not here")
    return path


def normal_prior(p):
    return jc.Prior({f"t{i}": dist.Normal(0, 1) for i in range(p)})


def linear(x, theta):
    return x @ theta


def line(x, theta):
    return theta[0] + theta[1] * x[0]


def mirror(x, theta):
    return theta[0] ** 2 * x[0] + theta[1] * x[0] ** 2


def ridge(x, theta):
    return (theta[0] + theta[1] ** 2 / 2) * x[0]


def huan_marzouk(x, theta):
    return theta[0] ** 3 * x[0] ** 2 + theta[0] * jnp.exp(-jnp.abs(0.2 - x[0]))


def linear_case(p, sd):
    """A linear problem, a ten-point design, and its exact posterior covariance."""
    x = np.random.default_rng(p).normal(size=(10, p))
    return jc.Problem(linear, normal_prior(p), sd), x, np.linalg.inv(np.eye(p) + x.T @ x / sd**2)


def information(covariance):
    return -0.5 * np.linalg.slogdet(covariance)[1]


def known_scores():
    """Name → (problem, design, KL, SOV), the last two from closed forms or quadrature."""
    cases = {}
    for p in 2, 4, 8:
        for sd in 1, 0.1, 0.01:
            problem, x, covariance = linear_case(p, sd)
            cases[f"linear, p = {p}, sd {sd}"] = (
                problem,
                x,
                information(covariance),
                covariance.trace(),
            )
    cases["mirror"] = jc.Problem(mirror, normal_prior(2), 0.01), FIVE, 7.878, 1.001
    cases["ridge"] = jc.Problem(ridge, normal_prior(2), 0.01), FIVE, 5.138, 1.263
    problem = jc.Problem(huan_marzouk, jc.Prior({"t": (0, 1)}), 0.01)
    cases["Huan-Marzouk"] = problem, np.array([0.2, 1.0]), 3.737, None
    return cases


def separable_case(p, sd):
    """A problem whose outputs each bend one uniform parameter, a design, and its KL by quadrature.

    No constant of the estimator was set on these.
    """

    def outputs(x, theta, xp=jnp):
        bends = xp.sin(4 * theta), theta**3, xp.exp(2 * theta) / 4
        return xp.stack([bends[i % 3][i] for i in range(p)])

    means = outputs(None, np.tile((np.arange(4000) + 0.5) / 4000, (p, 1)), np)
    y = np.linspace(-2, 3, 2001)
    density = np.array([stats.norm.pdf(y[:, None], row, sd).mean(axis=1) for row in means])
    gain = np.trapezoid(special.entr(density), y).sum() - p * stats.norm(0, sd).entropy()
    prior = jc.Prior({f"t{i}": (0, 1) for i in range(p)})
    return jc.Problem(outputs, prior, sd), np.zeros((1, 1)), gain


def central_differences(fn, point, step=1e-5):
    point = np.asarray(point, float)
    shifts = step * np.eye(point.size).reshape(-1, *point.shape)
    slopes = [(fn(point + shift) - fn(point - shift)) / (2 * step) for shift in shifts]
    return np.reshape(slopes, point.shape)


def matern(a, b, scales):
    r = np.sqrt(5) * np.abs(a[:, None] - b[None]) / scales
    return ((1 + r + r**2 / 3) * np.exp(-r)).prod(axis=2)


def kriging(surrogate, points, basis=lambda rows: np.ones((len(rows), 1)), kernel=matern):
    """Universal kriging in users' units, by the textbook's dense formulas.

    Only the length scales and the nugget are taken from the `surrogate`.
    """
    runs = surrogate.runs
    sites, y = np.column_stack([runs.x, runs.theta]), np.asarray(runs.y)
    widths = [np.asarray(box.high - box.low) for box in (surrogate.domain, surrogate.parameters)]
    scales = np.concatenate(list(surrogate.length_scales.values())) * np.concatenate(widths)
    nugget = float(surrogate.process.nugget[0])
    inverse = np.linalg.inv(kernel(sites, sites, scales) + nugget * np.eye(len(y)))
    terms, cross = basis(sites), kernel(points, sites, scales)
    trend_covariance = np.linalg.inv(terms.T @ inverse @ terms)
    coefficients = trend_covariance @ terms.T @ inverse @ y
    residual = y - terms @ coefficients
    variance = residual @ inverse @ residual / (len(y) - terms.shape[1])
    gap = basis(points) - cross @ inverse @ terms
    own = kernel(points, points, scales) + nugget * np.eye(len(points))
    covariance = own - cross @ inverse @ cross.T + gap @ trend_covariance @ gap.T
    return basis(points) @ coefficients + cross @ inverse @ residual, variance * covariance


def at(x, theta):
    """The rows `(x[i], theta)`."""
    x = np.reshape(x, (len(x), -1))
    return np.column_stack([x, np.tile(theta, (len(x), 1))])


def grid_moments(log_density, grid):
    mass = np.exp(log_density - log_density.max())
    mean = mass @ grid / mass.sum()
    return mean, np.sqrt(mass @ (grid - mean) ** 2 / mass.sum())
