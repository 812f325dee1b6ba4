"""Fitting and predicting, first call included, beside other Gaussian process libraries.

python -m benchmarks.fitting borehole|flyer [--peers sklearn,smt,openturns,botorch] [--limit 120]
"""

import argparse
import subprocess

import jax
import numpy as np
from scipy.stats import qmc

import jaxcalib as jc
from benchmarks.timing import clock, peer, seconds
from jaxcalib._util.text import columns
from tests.real_cases import flyer_plate


def borehole():
    x = np.vstack([qmc.LatinHypercube(8, rng=seed).random(500) for seed in (0, 1)])
    low = [0.05, 100, 63070, 990, 63.1, 700, 1120, 9855]
    high = [0.15, 50000, 115600, 1110, 116, 820, 1680, 12045]
    radius, reach, upper, top, lower, bottom, length, conductivity = qmc.scale(x, low, high).T
    log = np.log(reach / radius)
    resistance = 1 + 2 * length * upper / (log * radius**2 * conductivity) + upper / lower
    return x, 2 * np.pi * upper * (top - bottom) / (log * resistance), 500


def flyer():
    runs = flyer_plate()[0]
    theta = np.asarray(runs.theta)
    return (theta - theta.min(axis=0)) / np.ptp(theta, axis=0), np.asarray(runs.y)[:, 0], 800


def ours(x, y, test_x, test_y):
    box = jc.Box({f"x{i}": (0, 1) for i in range(x.shape[1])})
    surrogate = jc.fit_surrogate(jax.random.key(0), jc.Runs(None, x, y), jc.Box({}), box)
    mean, variance = map(np.asarray, surrogate.predict(None, test_x))
    errors = mean - test_y
    return np.sqrt(np.mean(errors**2)), np.mean(np.abs(errors) <= 1.96 * np.sqrt(variance))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["borehole", "flyer"])
    parser.add_argument("--peers", default="sklearn,smt,openturns,botorch")
    parser.add_argument("--limit", type=float, default=120)
    arguments = parser.parse_args()
    x, y, count = globals()[arguments.case]()
    arrays = {"x": x[:count], "y": y[:count], "test_x": x[count:], "test_y": y[count:]}
    header = [" " * 16, "   RMSE", "     Q²", "coverage", "    time", "ratio"]
    print(columns([header]))
    jc.fit_surrogate  # noqa: B018  (The peers' imports are not timed either.)
    figures, first = clock(lambda: ours(**arrays))

    def show(name, figures, time):
        error, coverage = figures
        q2 = 1 - error**2 / arrays["test_y"].var()
        cells = f"{error:.3g}", f"{q2:.4f}", f"{coverage:.0%}", seconds(time), f"{time / first:.1f}"
        print(columns([header, [name, *cells]]).splitlines()[1], flush=True)

    show("jaxcalib, first", figures, first)
    show("jaxcalib, warm", *clock(lambda: ours(**arrays)))
    for name in filter(None, arguments.peers.split(",")):
        try:
            show(name, *peer(f"{name}_fit", 0, arguments.limit, **arrays)[:2])
        except subprocess.TimeoutExpired:
            print(f"{name}: stopped after {arguments.limit:g} s", flush=True)
