"""Each likelihood around two models: its data, and its log density as NumPyro would have it."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import jaxcalib as jc

L = jc.likelihoods
# Each unknown number of a likelihood is log-uniform over its range.
SD, SIGMA, DF, LENGTH, CONCENTRATION = (0.2, 5), (0.05, 1), (2, 30), (0.05, 2), (1, 50)
RELATIVE, TRIALS, LIMIT = (0.02, 0.5), 200, 8.0


class Model(NamedTuple):
    """`curve(t, theta)` at the `times`, with uniform priors over the `ranges`."""

    curve: Callable
    ranges: dict
    times: np.ndarray
    truth: tuple

    @property
    def prior(self):
        return jc.Prior(self.ranges)


def _times(count, end):
    return np.sort(np.random.default_rng(count).uniform(0.1, end, count))


def _decay(t, theta):
    return theta[0] * jnp.exp(-theta[1] * t)


def _dose(t, theta):
    size, absorption, fast, slow, share = theta
    return size * (
        share * jnp.exp(-fast * t) + (1 - share) * jnp.exp(-slow * t) - jnp.exp(-absorption * t)
    )


MODELS = {
    "decay": Model(_decay, {"size": (20, 80), "rate": (0.3, 1.5)}, _times(30, 4), (50, 0.8)),
    "dose": Model(
        _dose,
        {
            "size": (50, 190),
            "absorption": (2, 5),
            "fast": (0.4, 1.2),
            "slow": (0.05, 0.3),
            "share": (0.4, 0.9),
        },
        _times(200, 12),
        (120, 3, 0.7, 0.12, 0.7),
    ),
}


def _drift(rng, t, length):
    errors = rng.normal(size=len(t))
    for i, step in enumerate(np.exp(-np.diff(t) / length), 1):
        errors[i] = step * errors[i - 1] + np.sqrt(1 - step**2) * errors[i]
    return errors


def _drift_density(errors, t, sd, length):
    step = jnp.append(0.0, jnp.exp(-np.diff(t) / length))
    return dist.Normal(step * jnp.roll(errors, 1), sd * jnp.sqrt(1 - step**2)).log_prob(errors)


def _censored_density(y, mean, t, sigma):
    law = dist.Normal(jnp.log(mean), sigma)
    return jnp.where(y <= LIMIT, law.log_cdf(np.log(LIMIT)), law.log_prob(jnp.log(y)))


class Errors(NamedTuple):
    """A likelihood of its numbers, their ranges and true values, and two independent accounts.

    `simulate(rng, mean, t, *numbers)` gives data; `density(y, mean, t, *numbers)`, log densities.
    """

    likelihood: Callable
    ranges: tuple
    truth: tuple
    simulate: Callable
    density: Callable


ERRORS = {
    "relative": Errors(
        L.Normal,
        (SD, RELATIVE),
        (1, 0.1),
        lambda rng, m, t, sd, r: rng.normal(m, np.hypot(sd, r * m)),
        lambda y, m, t, sd, r: dist.Normal(m, jnp.hypot(sd, r * m)).log_prob(y),
    ),
    "log-normal": Errors(
        L.LogNormal,
        (SIGMA,),
        (0.2,),
        lambda rng, m, t, sigma: rng.lognormal(np.log(m), sigma),
        lambda y, m, t, sigma: dist.LogNormal(jnp.log(m), sigma).log_prob(y),
    ),
    "Student": Errors(
        L.StudentT,
        (SD, DF),
        (1, 3),
        lambda rng, m, t, sd, df: m + sd * rng.standard_t(df, len(m)),
        lambda y, m, t, sd, df: dist.StudentT(df, m, sd).log_prob(y),
    ),
    "Poisson": Errors(
        L.Poisson,
        (),
        (),
        lambda rng, m, t: rng.poisson(m),
        lambda y, m, t: dist.Poisson(m).log_prob(y),
    ),
    "negative binomial": Errors(
        L.NegativeBinomial,
        (CONCENTRATION,),
        (8,),
        lambda rng, m, t, k: rng.negative_binomial(k, k / (k + m)),
        lambda y, m, t, k: dist.NegativeBinomial2(m, k).log_prob(y),
    ),
    "binomial": Errors(
        lambda: L.Binomial(TRIALS),
        (),
        (),
        lambda rng, m, t: rng.binomial(TRIALS, m / TRIALS),
        lambda y, m, t: dist.Binomial(TRIALS, m / TRIALS).log_prob(y),
    ),
    "censored": Errors(
        L.LogNormal,
        (SIGMA,),
        (0.2,),
        lambda rng, m, t, sigma: np.maximum(rng.lognormal(np.log(m), sigma), LIMIT),
        _censored_density,
    ),
    "autocorrelated": Errors(
        L.Autocorrelated,
        (SD, LENGTH),
        (1, 0.4),
        lambda rng, m, t, sd, length: m + sd * _drift(rng, t, length),
        lambda y, m, t, *numbers: _drift_density(y - m, t, *numbers),
    ),
    "autocorrelated, log": Errors(
        lambda *numbers: L.Autocorrelated(*numbers, log=True),
        (SIGMA, LENGTH),
        (0.15, 0.4),
        lambda rng, m, t, sd, length: m * np.exp(sd * _drift(rng, t, length)),
        lambda y, m, t, *numbers: _drift_density(jnp.log(y / m), t, *numbers),
    ),
    "gamma, as a function": Errors(
        lambda: _gamma,
        (),
        (),
        lambda rng, m, t: rng.gamma(20, m / 20),
        lambda y, m, t: dist.Gamma(20, 20 / m).log_prob(y),
    ),
}


def _gamma(x, mean, theta):
    return dist.Gamma(20.0, 20 / mean)


def problem(model, name):
    """The `model` under the errors of this `name`, with their numbers unknown."""
    errors, scale = ERRORS[name], TRIALS if name == "binomial" else 1
    likelihood = errors.likelihood(*(dist.LogUniform(*ends) for ends in errors.ranges))
    return jc.Problem(
        lambda x, theta: model.curve(x[0], theta) / scale, model.prior, likelihood=likelihood
    )


def measure(model, name, seed, values=None):
    """Data at these `values` of the parameters and then the numbers; by default, the truth."""
    errors, p = ERRORS[name], len(model.ranges)
    values = np.array(model.truth + errors.truth if values is None else values, float)
    mean = np.asarray(model.curve(model.times, values[:p]))
    y = errors.simulate(np.random.default_rng(seed), mean, model.times, *values[p:])
    return jc.Observations(model.times, y, below=(y <= LIMIT) if name == "censored" else None)
