"""The default sampler beside NumPyro's NUTS, on exact models of 40 to 200 parameters.

python -m benchmarks.many_parameters [linear-40 aquifer-100 ...]

The error is the worst of the means' differences in posterior sds: from the closed form for the
linear model, and between the two samplers for the aquifer.
"""

import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

import jaxcalib as jc
from benchmarks.timing import clock, seconds
from jaxcalib._util.text import columns
from jaxcalib.inference.diagnostics import diagnose


def linear(p):
    """A blur of a profile, seen at twice as many places."""
    matrix = np.exp(-(((np.linspace(0, 1, 2 * p)[:, None] - np.linspace(0, 1, p)) / 0.05) ** 2))
    return lambda theta: matrix @ theta, dist.Normal(0, 1).expand([p]), 0.1


def aquifer(p):
    """Heads along a strip pumped at two places, whose log conductivity is a sum of waves."""
    x, j = (np.arange(100) + 0.5) / 100, np.arange(1, p + 1)
    waves = np.cos(np.pi * j[:, None] * x - 0.5) / j[:, None] ** 0.8
    pumped = np.cumsum(np.exp(-(((x - np.array([[0.25], [0.7]])) / 0.04) ** 2)), axis=1) / 7

    def heads(theta):
        resistance = jnp.exp(-theta @ waves)
        flux = (pumped @ resistance / resistance.sum())[:, None] - pumped
        return jnp.cumsum(flux * resistance[None], axis=1)[:, 3:97:6].ravel() / 10

    return heads, dist.Uniform(-1.5, 1.5).expand([p]), 0.02


def numpyro_nuts(fn, prior, sd, y):
    """NumPyro's own `MCMC`, as a compiled function from a key to the draws."""

    def model():
        numpyro.sample("y", dist.Normal(fn(numpyro.sample("k", prior)), sd), obs=y)

    @jax.jit
    def sample(key):
        sizes = {"num_warmup": 1000, "num_samples": 1000, "num_chains": 4}
        mcmc = MCMC(NUTS(model), **sizes, chain_method="sequential", progress_bar=False)
        mcmc.run(key)
        return mcmc.get_samples(group_by_chain=True)["k"]

    return sample


def rows(name):
    kind, p = name.split("-")
    fn, prior, sd = {"linear": linear, "aquifer": aquifer}[kind](int(p))
    clean = fn(0.7 * prior.sample(jax.random.key(1)))
    y = clean + sd * np.random.default_rng(0).normal(size=clean.shape)
    problem = jc.Problem(lambda x, theta: fn(theta), jc.Prior({"k": prior}), sd)

    def ours(key):
        return jc.sample_posterior(key, problem, jc.Observations(None, y)).values

    found = {}
    for label, sample in ("jaxcalib", ours), ("NumPyro", numpyro_nuts(fn, prior, sd, y)):
        first = clock(lambda sample=sample: sample(jax.random.key(0)))[1]
        draws, warm = clock(lambda sample=sample: sample(jax.random.key(1)))
        found[label] = np.asarray(draws), first, warm
    mean = found["NumPyro"][0].mean(axis=(0, 1))
    if kind == "linear":
        matrix = np.asarray(fn(np.eye(int(p)))) / sd
        mean = np.linalg.solve(matrix.T @ matrix + np.eye(int(p)), matrix.T @ y / sd)
    for label, (draws, first, warm) in found.items():
        error = np.abs((draws.mean(axis=(0, 1)) - mean) / draws.std(axis=(0, 1))).max()
        ess = diagnose(draws).least_ess.min()
        yield [
            name,
            label,
            seconds(first),
            seconds(warm),
            f"{ess:.0f}",
            f"{ess / warm:.0f}",
            f"{error:.2f}",
        ]


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore", jc.CalibrationWarning)
    header = ["model      ", " sampler", "  first", "   warm", "least ESS", "a second", "error"]
    print(columns([header]))
    for name in sys.argv[1:] or ["linear-40", "aquifer-40", "aquifer-100", "linear-200"]:
        for row in rows(name):
            print(columns([header, row]).splitlines()[1], flush=True)
