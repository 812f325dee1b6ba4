"""Exact models of 5 to 200 parameters, and the peers' samplers on them. It needs no jaxcalib."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.flatten_util import ravel_pytree
from numpyro.infer import MCMC, NUTS
from numpyro.infer.util import initialize_model

POSTERIORDB = Path(__file__).parents[2] / "shared" / "data" / "posteriordb"


class ExactModel(NamedTuple):
    """`y ~ N(fn(theta), sd)`. A distribution for `sd` gives each column of `y` its own."""

    fn: Callable
    priors: dict
    sd: object
    y: np.ndarray

    def numpyro(self):
        theta = jnp.hstack([numpyro.sample(name, prior) for name, prior in self.priors.items()])
        known = isinstance(self.sd, float)
        sd = self.sd if known else numpyro.sample("sd", self.sd.expand(self.y.shape[1:]))
        numpyro.deterministic("values", theta if known else jnp.append(theta, sd))
        numpyro.sample("y", dist.Normal(self.fn(theta), sd), obs=self.y)


def _measured(fn, priors, sd, truth):
    clean = fn(jnp.asarray(truth))
    return ExactModel(
        fn, priors, sd, clean + sd * np.random.default_rng(0).normal(size=clean.shape)
    )


def linear(p):
    """A blur of a profile, seen at twice as many places."""
    matrix = np.exp(-(((np.linspace(0, 1, 2 * p)[:, None] - np.linspace(0, 1, p)) / 0.05) ** 2))
    prior = dist.Normal(0, 1).expand([p])
    return _measured(lambda t: matrix @ t, {"k": prior}, 0.1, 0.7 * prior.sample(jax.random.key(1)))


def aquifer(p):
    """Heads along a strip pumped at two places, whose log conductivity is a sum of waves."""
    x, j = (np.arange(100) + 0.5) / 100, np.arange(1, p + 1)
    waves = np.cos(np.pi * j[:, None] * x - 0.5) / j[:, None] ** 0.8
    pumped = np.cumsum(np.exp(-(((x - np.array([[0.25], [0.7]])) / 0.04) ** 2)), axis=1) / 7

    def heads(theta):
        resistance = jnp.exp(-theta @ waves)
        flux = (pumped @ resistance / resistance.sum())[:, None] - pumped
        return jnp.cumsum(flux * resistance[None], axis=1)[:, 3:97:6].ravel() / 10

    prior = dist.Uniform(-1.5, 1.5).expand([p])
    return _measured(heads, {"k": prior}, 0.02, 0.7 * prior.sample(jax.random.key(1)))


def runoff(_):
    """A year of HYMOD's discharge, under the weather of the suite's case."""
    rng = np.random.default_rng(5)
    rain = rng.gamma(0.6, 14, 400) * (rng.random(400) < 0.35)
    weather = rain, 2.5 + 1.8 * np.sin(np.arange(400) * 2 * np.pi / 365)

    def discharge(theta):
        capacity, shape, share, slow_rate, quick_rate = theta
        most = capacity / (1 + shape)

        def day(stores, weather):
            (soil, slow, *quick), (fall, dry) = stores, weather
            level = capacity * (1 - jnp.maximum(1 - soil / most, 1e-12) ** (1 / (1 + shape)))
            wet = most * (1 - jnp.maximum(1 - (level + fall) / capacity, 1e-12) ** (1 + shape))
            excess = fall - wet + soil
            slow, flow, tanks = slow + (1 - share) * excess, share * excess, []
            for tank in quick:
                tanks.append((1 - quick_rate) * (tank + flow))
                flow = quick_rate * (tank + flow)
            soil = wet * (1 - jnp.minimum(dry / most, 1))
            return (soil, (1 - slow_rate) * slow, *tanks), slow_rate * slow + flow

        return jax.lax.scan(day, (0.0,) * 5, weather)[1][35:]

    ranges = {"capacity": (50, 500), "shape": (0.1, 2), "share": (0.1, 0.99)}
    priors = {name: dist.Uniform(*ends) for name, ends in ranges.items()}
    priors |= {"slow": dist.LogUniform(0.001, 0.1), "quick": dist.Uniform(0.2, 0.95)}
    return _measured(discharge, priors, 0.2, [200, 0.8, 0.6, 0.02, 0.5])


def pelts(_):
    """Lotka-Volterra on posteriordb's lynx and hare, with its priors and two unknown sds."""
    record = json.loads((POSTERIORDB / "hudson_lynx_hare.data.json").read_text())

    def log_populations(theta):
        def rate(z):
            return jnp.array([1, -1]) * (theta[jnp.array([0, 2])] - theta[1:4:2] * jnp.exp(z[::-1]))

        def quarter(z, _):
            b = rate(z + (a := rate(z)) / 8)
            c = rate(z + b / 8)
            return z + (a + 2 * b + 2 * c + rate(z + c / 4)) / 24, z

        return jax.lax.scan(quarter, jnp.log(theta[4:]), length=81)[1][::4]

    rate, link = dist.TruncatedNormal(1, 0.5, low=0), dist.TruncatedNormal(0.05, 0.05, low=0)
    start = dist.LogNormal(np.log(10), 1)
    priors = {"a": rate, "b": link, "c": rate, "d": link, "hare": start, "lynx": start}
    y = np.log([record["y_init"], *record["y"]])
    return ExactModel(log_populations, priors, dist.LogNormal(-1, 1), y)


def named(name):
    """The model of a name such as `aquifer-40`."""
    kind, size = name.split("-")
    return {f.__name__: f for f in (linear, aquifer, runoff, pelts)}[kind](int(size))


def by_numpyro(model):
    """NumPyro's own `MCMC`, all under `jit`. Like the others: from a seed to `[chain, draw, p]`."""

    @jax.jit
    def sample(seed):
        sizes = {"num_warmup": 1000, "num_samples": 1000, "num_chains": 4}
        mcmc = MCMC(NUTS(model.numpyro), **sizes, chain_method="sequential", progress_bar=False)
        mcmc.run(jax.random.key(seed))
        return mcmc.get_samples(group_by_chain=True)["values"]

    return sample


def by_nutpie(model):
    import nutpie
    from nutpie.compiled_pyfunc import from_pyfunc

    info = initialize_model(jax.random.key(0), model.numpyro)
    start, unravel = ravel_pytree(info.param_info.z)
    density = jax.jit(jax.value_and_grad(lambda z: -info.potential_fn(unravel(z))))
    values = jax.jit(jax.vmap(jax.vmap(lambda z: info.postprocess_fn(unravel(z))["values"])))

    def logp(z):
        value, gradient = density(z)
        return float(value), np.asarray(gradient)

    layout = [np.dtype(float)], [start.shape], ["z"]
    compiled = from_pyfunc(len(start), lambda: logp, lambda *_: lambda z: {"z": z}, *layout)

    def sample(seed):
        trace = nutpie.sample(compiled, chains=4, seed=seed + 1, progress_bar=False)
        return values(trace.posterior["z"].values)

    return sample


def by_nautilus(model):
    from nautilus import Sampler

    known = isinstance(model.sd, float)
    priors = [*model.priors.values(), *([] if known else [model.sd] * model.y.shape[1])]
    p = len(model.priors)

    @jax.jit
    def from_unit(unit):
        return jnp.column_stack([prior.icdf(u) for prior, u in zip(priors, unit.T, strict=True)])

    @jax.jit
    @jax.vmap
    def log_likelihood(values):
        errors = dist.Normal(model.fn(values[:p]), model.sd if known else values[p:])
        return jnp.nan_to_num(errors.log_prob(model.y).sum(), nan=-jnp.inf, neginf=-jnp.inf)

    def sample(seed):
        functions = (lambda rows, f=f: np.array(f(rows)) for f in (from_unit, log_likelihood))
        sampler = Sampler(*functions, n_dim=len(priors), vectorized=True, seed=seed)
        sampler.run()
        draws = np.random.default_rng(0).permutation(sampler.posterior(equal_weight=True)[0])
        return draws[: len(draws) // 4 * 4].reshape(4, -1, len(priors))

    return sample


def twice(sample):
    """The second call's draws, and the seconds of both calls."""
    times = []
    for seed in 0, 1:
        begun = time.perf_counter()
        draws = np.asarray(sample(seed))
        times.append(time.perf_counter() - begun)
    return draws, times


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    peer, name, path = sys.argv[1:]
    draws, times = twice(globals()[f"by_{peer}"](named(name)))
    np.savez(path, draws=draws, times=times)
