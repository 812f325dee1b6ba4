"""An exact model's posterior beside quadrature, and `calibrate`'s beside that.

python -m benchmarks.likelihoods.accuracy

`calibrate` has 20 runs a parameter. Errors are the worst over all unknowns: of the mean in
posterior sds, and of the sd as a share.
"""

import warnings

import jax
import numpy as np

import jaxcalib as jc
from benchmarks.likelihoods.cases import ERRORS, MODELS, TRIALS, measure, problem


def quadrature(model, name, data, draws):
    """Means and sds on a grid that reaches well past the `draws`, in logs for the numbers."""
    errors, p, y = ERRORS[name], len(model.ranges), np.asarray(data.y)
    ranges = np.array([*model.ranges.values(), *np.log(errors.ranges).reshape(-1, 2)])
    draws = np.column_stack([draws[:, :p], np.log(draws[:, p:])])
    reach = np.ptp(draws, axis=0) / 4
    low = np.maximum(draws.min(axis=0) - reach, ranges[:, 0])
    high = np.minimum(draws.max(axis=0) + reach, ranges[:, 1])
    cells = (np.indices((32,) * len(low)).reshape(len(low), -1).T + 0.5) / 32
    grid = low + cells * (high - low)
    grid[:, p:] = np.exp(grid[:, p:])

    def log_likelihood(v):
        return errors.density(y, model.curve(model.times, v[:p]), model.times, *v[p:]).sum()

    logs = np.asarray(jax.lax.map(log_likelihood, grid, batch_size=1024))
    mean = np.average(grid, 0, weights := np.exp(logs - logs.max()))
    return mean, np.sqrt(np.average((grid - mean) ** 2, 0, weights))


def errors_of(posterior, mean, sd):
    shift, spread = (posterior.pooled.mean(axis=0) - mean) / sd, posterior.pooled.std(axis=0) / sd
    return f"{np.abs(shift).max():.2f} sd, {np.abs(spread - 1).max():.0%}"


if __name__ == "__main__":
    warnings.simplefilter("ignore", jc.CalibrationWarning)
    model, key = MODELS["decay"], jax.random.key(0)
    for name in ERRORS:
        stated, data = problem(model, name), measure(model, name, 7)
        exact = jc.sample_posterior(key, stated, data)
        reference, scale = (
            quadrature(model, name, data, exact.pooled),
            TRIALS if name == "binomial" else 1,
        )
        result = jc.calibrate(
            key,
            lambda x, theta, scale=scale: model.curve(x[0], theta) / scale,
            jc.Box({"t": (0, 4)}),
            model.prior,
            data,
            likelihood=stated.noise.given,
            budget=20 * len(model.ranges),
        )
        found = (errors_of(posterior, *reference) for posterior in (exact, result.posterior))
        print(name, *found, f"{len(result.runs)} runs", sep=" | ", flush=True)
