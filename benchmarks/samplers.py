"""The default sampler beside NumPyro, nutpie and nautilus, on exact models.

python -m benchmarks.samplers [runoff-5 aquifer-40 ...] [--limit 120]

The error is the worst of the means' differences from ours, in posterior sds. A peer whose two calls
outlast the limit, in seconds, is stopped.
"""

import argparse
import subprocess
import tempfile
import warnings
from pathlib import Path

import jax
import numpy as np

import jaxcalib as jc
from benchmarks import exact_models
from benchmarks.timing import PEERS_PYTHON, seconds
from jaxcalib._util.text import columns
from jaxcalib.inference.diagnostics import diagnose

NAMES = ["runoff-5", "pelts-8", "linear-40", "aquifer-40", "aquifer-100", "linear-200"]
# Nautilus takes no gradients, and is meant for few parameters.
MOST_FOR_NAUTILUS = 10


def ours(model):
    if isinstance(model.sd, float):
        problem = jc.Problem(lambda x, theta: model.fn(theta), jc.Prior(model.priors), model.sd)
        data = jc.Observations(None, model.y)
    else:
        fn = jc.Model(lambda x, theta: model.fn(theta)[x[:, 0].astype(int)], batched=True)
        problem = jc.Problem(fn, jc.Prior(model.priors), [model.sd] * model.y.shape[1])
        data = jc.Observations(np.arange(len(model.y)), model.y)
    return lambda seed: jc.sample_posterior(jax.random.key(seed), problem, data).values


def theirs(peer, name, limit):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "draws.npz"
        command = [PEERS_PYTHON, "-P", exact_models.__file__, peer, name, path]
        subprocess.run(command, check=True, timeout=limit)
        with np.load(path) as stored:
            return stored["draws"], stored["times"]


def rows(name, limit):
    own = exact_models.twice(ours(exact_models.named(name)))
    mean, sd = own[0].mean(axis=(0, 1)), own[0].std(axis=(0, 1))
    few = len(mean) <= MOST_FOR_NAUTILUS
    for sampler in "jaxcalib", "numpyro", "nutpie", *["nautilus"] * few:
        try:
            draws, (first, warm) = own if sampler == "jaxcalib" else theirs(sampler, name, limit)
        except subprocess.TimeoutExpired:
            yield [name, sampler, "stopped", *[""] * 4]
            continue
        ess = diagnose(draws).least_ess.min()
        error = np.abs((draws.mean(axis=(0, 1)) - mean) / sd).max()
        figures = f"{ess:.0f}", f"{ess / warm:.0f}", f"{error:.2f}"
        yield [name, sampler, seconds(first), seconds(warm), *figures]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--limit", type=float, default=120)
    options = parser.parse_args()
    warnings.simplefilter("ignore", jc.CalibrationWarning)
    header = ["model      ", " sampler", "  first", "   warm", "least ESS", "a second", "error"]
    print(columns([header]))
    for name in options.names:
        for row in rows(name, options.limit):
            print(columns([header, row]).splitlines()[1], flush=True)
