"""Effective draws a second, beside the same model written plainly in NumPyro.

python -m benchmarks.likelihoods.speed [--models decay] [--errors Poisson]

Each first call is made in a new process with no cache. NumPyro runs 4 chains of NUTS, of 500 steps
of warm-up and 1,000 draws. Its `run` compiles again on every call, so its warm time is that of the
whole run under `jit`. The error is the distance between the two means, in posterior sds.
"""

import argparse
import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS

import jaxcalib as jc
from benchmarks.likelihoods.cases import ERRORS, MODELS, measure, problem
from benchmarks.timing import clock, seconds
from jaxcalib._util.text import columns


def ours(model, name, data):
    stated = problem(model, name)

    def run(key):
        return jc.sample_posterior(key, stated, data).values

    return run, run


def theirs(model, name, data):
    errors, y = ERRORS[name], np.asarray(data.y)

    def plain():
        theta = [
            numpyro.sample(f"a{i}", dist.Uniform(*r)) for i, r in enumerate(model.ranges.values())
        ]
        numbers = [
            numpyro.sample(f"b{i}", dist.LogUniform(*r)) for i, r in enumerate(errors.ranges)
        ]
        numpyro.factor(
            "y", errors.density(y, model.curve(model.times, theta), model.times, *numbers).sum()
        )

    def run(key):
        options = {"num_chains": 4, "chain_method": "sequential", "progress_bar": False}
        mcmc = MCMC(NUTS(plain), num_warmup=500, num_samples=1000, **options)
        mcmc.run(key)
        return jnp.stack([draws for _, draws in sorted(mcmc.get_samples(True).items())], axis=-1)

    return run, jax.jit(run)


def one(side, model, name):
    """In this process: the first call's seconds, the warm ones, the least ESS, means and sds."""
    cold, warm = {"ours": ours, "theirs": theirs}[side](
        MODELS[model], name, measure(MODELS[model], name, 0)
    )
    keys = jax.random.split(jax.random.key(0), 5)
    first = clock(lambda: cold(keys[0]))[1]
    warm(keys[1])
    draws, times = zip(*(clock(lambda key=key: warm(key)) for key in keys[2:]), strict=True)
    ess = np.median([effective_sample_size(np.asarray(each)).min() for each in draws])
    pooled = np.reshape(draws, (-1, draws[0].shape[2]))
    return first, np.median(times), ess, pooled.mean(axis=0).tolist(), pooled.std(axis=0).tolist()


def apart(*arguments):
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    command = [sys.executable, "-m", __spec__.name, "--one", *arguments]
    return json.loads(subprocess.check_output(command, env=environment))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--one", nargs=3)
    parser.add_argument("--models", nargs="+", default=list(MODELS))
    parser.add_argument("--errors", nargs="+", default=list(ERRORS))
    options = parser.parse_args()
    if options.one:
        print(json.dumps(one(*options.one)))
        sys.exit()
    rows = [["", "", "first call", "NumPyro's", "ESS a second", "NumPyro's", "ratio", "error"]]
    for model in options.models:
        for name in options.errors:
            a, b = (apart(side, model, name) for side in ("ours", "theirs"))
            rates = a[2] / a[1], b[2] / b[1]
            error = np.abs(np.subtract(a[3], b[3]) / b[4]).max()
            figures = [*(f"{rate:,.0f}" for rate in rates), f"{rates[0] / rates[1]:.1f}"]
            rows.append([model, name, seconds(a[0]), seconds(b[0]), *figures, f"{error:.2f}"])
            print(*rows[-1], sep=" | ", file=sys.stderr)
    print(columns(rows))
