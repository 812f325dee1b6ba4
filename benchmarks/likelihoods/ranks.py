"""Simulation-based calibration: the truth's rank among the draws must be uniform.

python -m benchmarks.likelihoods.ranks [errors ...]

Each data set has its parameters and the likelihood's numbers drawn from their priors. The p-value
is that of a chi-square test on ten bins, for the worst unknown, times the number of unknowns.
"""

import sys
import warnings

import jax
import numpy as np
from scipy import stats

import jaxcalib as jc
from benchmarks.likelihoods.cases import ERRORS, MODELS, measure, problem

if __name__ == "__main__":
    warnings.simplefilter("ignore", jc.CalibrationWarning)
    model, count = MODELS["decay"], 200
    for name in sys.argv[1:] or ERRORS:
        errors = ERRORS[name]
        stated, rng, ranks, flagged = problem(model, name), np.random.default_rng(1), [], 0
        for seed in range(count):
            truth = [rng.uniform(*ends) for ends in model.ranges.values()]
            truth += [np.exp(rng.uniform(*np.log(ends))) for ends in errors.ranges]
            data = measure(model, name, seed, truth)
            posterior = jc.sample_posterior(jax.random.key(seed), stated, data, chains=2)
            ranks.append((posterior.pooled < truth).mean(axis=0))
            flagged += posterior.examination.misfit or posterior.examination.misshapen
        bins = [np.histogram(column, 10, (0, 1))[0] for column in np.transpose(ranks)]
        p = min(1, len(bins) * min(stats.chisquare(each).pvalue for each in bins))
        covered = (np.abs(np.subtract(ranks, 0.5)) < 0.475).mean()
        print(
            f"{name}: p = {p:.2f}; {covered:.1%} covered; {flagged} false alarms",
            flush=True,
        )
