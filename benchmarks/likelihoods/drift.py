"""Autocorrelated errors: their coverage, two real records, and how their time grows.

python -m benchmarks.likelihoods.drift coverage | records | growth

The priors of the errors are those that a study takes for `noise_sd = "unknown"`.
"""

import sys
import warnings
from importlib import import_module

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy.signal import lfilter
from scipy.special import exp1

import jaxcalib as jc
from benchmarks import suite
from benchmarks.timing import seconds, timed
from jaxcalib.study.errors import noise_model
from jaxcalib.study.field import Output
from jaxcalib.study.spec import Spec


def as_in_a_study(data, errors=None, controls=()):
    field = {"noise_sd": "unknown"} | ({"errors": errors} if errors else {})
    spec = {
        "parameters": {"a": [0, 1]},
        "controls": {name: [0, 1] for name in controls},
        "field": field,
    }
    names = [f"y_{index}" for index in range(data.y[0].size)]
    return noise_model(Spec.model_validate(spec), list(map(Output, names)), data)


def coverage(seeds=range(100, 104)):
    """How often `calibrate`'s 95% intervals hold the truth, on the suite's drifting data."""
    covered = []
    for name, case in suite.CASES.items():
        for seed in seeds:
            truth, y = case.data(seed)
            *arguments, data = suite.arguments(case, y)
            options = {"likelihood": as_in_a_study(data), "budget": 25 * case.p}
            posterior = jc.calibrate(jax.random.key(seed), *arguments, data, **options).posterior
            low, high = np.quantile(case.unit(posterior.pooled[:, : case.p]), [0.025, 0.975], 0)
            covered += list(inside := (low < truth) & (truth < high))
            causes = [finding.cause.name for finding in posterior.findings if finding.grave]
            print(name, seed, f"{inside.sum()} of {case.p}", *causes, flush=True)
    print(f"{np.mean(covered):.1%} of {len(covered)} intervals")


def _pumping_test():
    def theis(x, theta):
        transmissivity, storativity = theta
        time = 4 * transmissivity * x[1] / 1440
        return 788 / (4 * np.pi * transmissivity) * exp1(x[0] ** 2 * storativity / time)

    folder = suite.FOLDER.parent / "data" / "oude_korendijk"
    wells = [np.insert(np.loadtxt(folder / f"piezometer_h{r}.txt"), 0, r, 1) for r in (30, 90)]
    rows = np.vstack(wells)
    early = np.concatenate([np.arange(len(well)) < len(well) / 2 for well in wells])
    domain = jc.Box({"r": (30, 90), "t": (0.1, 900)}, log=["t"])
    prior = jc.Prior({"T": dist.LogUniform(100, 2000), "S": dist.LogUniform(1e-5, 1e-3)})
    return jc.black_box(theis), domain, prior, rows[:, :2], np.abs(rows[:, 2]), early


def _bands(posterior, x, y, held_out):
    key = jax.random.key(1)
    predicted = posterior.predict(key, x, noise=True)
    low, high = (end.ravel()[held_out] for end in predicted.band())
    inside = (low < y[held_out]) & (y[held_out] < high)
    sds = ", ".join(f"{n} {r['mean']:.3g} ± {r['sd']:.2g}" for n, r in posterior.summary().items())
    causes = [finding.cause.name for finding in posterior.findings if finding.grave]
    return f"{inside.mean():.0%} inside a band {np.mean(high - low):.3g} wide; {sds}; {causes}"


def records():
    """95% bands from the first half of each record, against the second half."""
    key, kinds = jax.random.key(0), ("normal", "autocorrelated", "autocorrelated_relative")
    model, domain, prior, x, y, early = _pumping_test()
    data = jc.Observations(x[early], y[early])
    for errors in kinds:
        noise = as_in_a_study(data, errors, domain.names)
        problem = jc.Problem(model, prior, likelihood=noise, domain=domain)
        print(
            "oude_korendijk",
            errors,
            _bands(jc.sample_posterior(key, problem, data), x, y, ~early),
            flush=True,
        )
    record = import_module("hymod_record")
    y, early = record.MEASURED, np.arange(len(record.MEASURED)) < len(record.MEASURED) / 2
    *arguments, data = suite.arguments(record.CASE, np.where(early, y, np.nan))
    for errors in kinds:
        result = jc.calibrate(
            key, *arguments, data, likelihood=as_in_a_study(data, errors), budget=150
        )
        print("hymod_record", errors, _bands(result.posterior, None, y, ~early), flush=True)


def _times_at(count, problem, key):
    rng = np.random.default_rng(0)
    t = (np.arange(count) + rng.uniform(-0.1, 0.1, count)) / count
    y = 0.3 * t + lfilter([0.1 * np.sqrt(0.19)], [1, -0.9], rng.normal(size=count))
    data = jc.Observations(*rng.permutation(np.stack([t, y]), axis=1))
    slope, at = jax.jit(jax.grad(jc.log_posterior, 2)), jnp.array([0, 0.3, 0.1, 10 / count])
    return (
        timed(lambda: jc.log_posterior(problem, data, at)).warm,
        timed(lambda: slope(problem, data, at)[0]).warm,
        timed(lambda: jc.posterior_particles(key, problem, data, 256)[1], 1).warm,
    )


def growth():
    """The warm time for a line through many drifting measurements, at uneven, shuffled times."""
    prior, key = jc.Prior({"level": (-1, 1), "slope": (-1, 1)}), jax.random.key(0)
    errors = jc.likelihoods.Autocorrelated(dist.LogUniform(0.01, 1), dist.LogUniform(1e-6, 1e-2))
    problem = jc.Problem(lambda x, theta: theta[0] + theta[1] * x[0], prior, likelihood=errors)
    for count in 10_000, 100_000:
        times = map(seconds, _times_at(count, problem, key))
        print(count, "density, gradient, 256 draws:", *times, flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore", jc.CalibrationWarning)
    {"coverage": coverage, "records": records, "growth": growth}[sys.argv[1]]()
