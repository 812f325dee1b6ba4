"""Effective draws a second beside emcee, and the time of one proposal.

make peers; python -m benchmarks.sampling
"""

import numpy as np

import jaxcalib as jc
from benchmarks.timing import peer, seconds, timed
from jaxcalib._util.text import columns
from tests.cases import KEY

if __name__ == "__main__":
    example = jc.examples.oscillating()
    data, runs = example.measure(KEY, np.arange(1, 10) / 10), example.runs(KEY, 30)
    surrogate = jc.fit_surrogate(KEY, runs, example.domain, example.prior)
    problem = jc.Problem(surrogate.mean_only(), example.prior, example.noise_sd)

    def ess(sampler):
        return jc.sample_posterior(KEY, problem, data, sampler=sampler).diagnostics.ess[0]

    found = {
        f"jaxcalib, {s}, from the prior": timed(lambda s=s: ess(s))
        for s in ("auto", "blackjax", "numpyro")
    }
    mode = jc.sample_posterior(KEY, problem, data).mode["theta"]
    arrays = {"x": runs.x, "theta": runs.theta, "outputs": runs.y, "field": data.x, "y": data.y}
    found["emcee and scikit-learn, from the mode"] = theirs = peer(
        "emcee_ess", 1, **arrays, sd=0.3, start=mode
    )
    rows = [["", "ESS", "first call", "warm", "ESS a second", "ratio"]]
    for name, (size, first, warm) in found.items():
        ratio = size / warm / (theirs.value / theirs.warm)
        rows.append(
            [
                name,
                f"{size:.0f}",
                seconds(first),
                seconds(warm),
                f"{size / warm:.0f}",
                f"{ratio:.0f}",
            ]
        )
    print(columns(rows))

    surrogate = jc.fit_surrogate(KEY, example.runs(KEY, 20), example.domain, example.prior)
    problem = jc.Problem(surrogate, example.prior, example.noise_sd)
    _, first, warm = timed(lambda: jc.propose_runs(KEY, problem, data).gain[0], 15)
    print(
        f"\nOne proposal from 1,800 candidates and 512 nodes:"
        f" first call {seconds(first)}, warm {seconds(warm)}"
    )
