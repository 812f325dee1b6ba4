"""Calibrations of public data, which the tests and the benchmarks share."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import jaxcalib as jc
from tests.cases import KEY, line, outside_data


def read(name, **options):
    return np.loadtxt(outside_data(name), **({"delimiter": ",", "skiprows": 1} | options))


def posteriordb(name):
    return json.loads(outside_data(f"posteriordb/{name}.json").read_text())


def reference(name):
    found = posteriordb(f"{name}.reference")
    return np.array(found["mean"]), np.array(found["sd"])


def mesquite():
    bushes = {name: np.array(values) for name, values in posteriordb("mesquite.data").items()}
    volume = bushes["diam1"] * bushes["diam2"] * bushes["canopy_height"]
    prior = jc.Prior({"b1": (-100, 100), "b2": (-100, 100)})
    data = jc.Observations(np.log(volume), np.log(bushes["weight"]))
    return jc.Problem(line, prior, dist.Uniform(0, 100)), data


def _log_populations(years, theta):
    """Lotka-Volterra in logs, by Runge-Kutta steps of a quarter year."""

    def rate(z):
        return jnp.stack([theta[0] - theta[1] * jnp.exp(z[1]), theta[3] * jnp.exp(z[0]) - theta[2]])

    def step(z, _):
        a = rate(z)
        b = rate(z + a / 8)
        c = rate(z + b / 8)
        return z + (a + 2 * b + 2 * c + rate(z + c / 4)) / 24, z

    return jax.lax.scan(step, jnp.log(theta[4:]), length=81)[1][4 * years[:, 0].astype(int)]


def lynx_and_hare():
    pelts = posteriordb("hudson_lynx_hare.data")
    rate, link = dist.TruncatedNormal(1, 0.5, low=0), dist.TruncatedNormal(0.05, 0.05, low=0)
    start = dist.LogNormal(np.log(10), 1)
    prior = jc.Prior({"a": rate, "b": link, "c": rate, "d": link, "hare": start, "lynx": start})
    data = jc.Observations([0, *pelts["ts"]], np.log([pelts["y_init"], *pelts["y"]]))
    model = jc.Model(_log_populations, batched=True)
    return jc.Problem(model, prior, [dist.LogNormal(-1, 1)] * 2), data


def spot_weld():
    runs, welds = read("spotweld/spotweldmodel.csv"), read("spotweld/spotweldfield.csv")
    domain = jc.Box({"load": (3.8, 5.5), "current": (20, 30), "thickness": (1, 2)})
    prior = jc.Prior({"tuning": (0.8, 8)})
    surrogate = jc.fit_surrogate(KEY, jc.Runs(runs[:, 1:4], runs[:, 0], runs[:, 4]), domain, prior)
    problem = jc.Problem(surrogate, prior, dist.LogUniform(0.01, 10), discrepancy=jc.Discrepancy())
    return problem, jc.Observations(welds[:, :3], welds[:, 3])


def _fall(x, theta):
    return jnp.sqrt(2 * x[0] / theta[0])


def wiffle_ball(discrepancy):
    drops = read("wiffle_ball/ball.csv", skiprows=0)
    prior, noise_sd = jc.Prior({"g": (6, 15)}), dist.LogUniform(1e-3, 1)
    return jc.Problem(_fall, prior, noise_sd, discrepancy=discrepancy), jc.Observations(*drops.T)


def _depth(x, theta):
    return (x[0] / (300 * theta[0] * jnp.sqrt((theta[2] - theta[1]) / 5000))) ** 0.6


def flooding():
    prior = jc.Prior({"Ks": (10, 60), "Zv": (47, 52), "Zm": (53, 58)})
    data = jc.Observations(*read("openturns_small/flooding.csv").T)
    return jc.Problem(_depth, prior, 0.1), data


def flyer_plate():
    """The runs, the prior and the measurements."""
    design = outside_data("al5083_flyer/Al.trial5.design.txt")
    theta, names = np.loadtxt(design, skiprows=1), design.read_text().split("\n")[0].split()
    simulated, measured = (
        np.hstack(
            [
                read(f"al5083_flyer/features_cdf{kind}{shot}S.csv", ndmin=2)[:, 3::2]
                for shot in (104, 105, 106)
            ]
        )
        for kind in ("", "_obs")
    )
    prior = jc.Prior(
        {name: (own.min(), own.max()) for name, own in zip(names, theta.T, strict=True)}
    )
    data = jc.Observations(None, measured, sd=np.sqrt(0.01 * measured))
    return jc.Runs(None, theta, 1e4 * simulated), prior, data
