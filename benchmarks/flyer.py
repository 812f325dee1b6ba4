"""The flyer plate, from 1,000 runs to a posterior, beside surmise.

python -m benchmarks.flyer [jaxcalib] [surmise]
"""

import sys

import jax
import numpy as np

import jaxcalib as jc
from benchmarks.timing import clock, peer
from jaxcalib.inference.diagnostics import diagnose
from tests.real_cases import flyer_plate


def show(name, draws, seconds, names):
    ess = diagnose(draws).ess.min()
    print(f"{name}: least ESS {ess:.0f} in {seconds:.0f} s, {ess / seconds:.2f} a second")
    for label in "a", "vel1", "G1":
        own = draws[..., names.index(label)]
        print(f"  {label}: mean {own.mean():.4g}, median {np.median(own):.4g}, sd {own.std():.2g}")


if __name__ == "__main__":
    (runs, prior, data), key = flyer_plate(), jax.random.key(0)
    tools = sys.argv[1:] or ["jaxcalib", "surmise"]
    if "jaxcalib" in tools:
        surrogate, fitting = clock(lambda: jc.fit_surrogate(key, runs, jc.Box({}), prior))
        posterior, rest = clock(
            lambda: jc.sample_posterior(key, jc.Problem(surrogate, prior), data)
        )
        show(
            f"jaxcalib ({fitting:.0f} s to fit)",
            np.array(posterior.values),
            fitting + rest,
            prior.names,
        )
    if "surmise" in tools:
        arrays = {
            "theta": runs.theta,
            "outputs": runs.y,
            "y": data.y[0],
            "variance": data.sd[0] ** 2,
        }
        draws, seconds, _ = peer("surmise_ess", 0, **arrays)
        show("surmise", np.array(draws), seconds, prior.names)
