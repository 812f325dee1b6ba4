"""Other tools on a case of the suite. This file runs in their environment, without jaxcalib.

Each tool takes a `Misfit` and increasing budgets, and yields `(budget, runs made, draws)` for the
budgets at which it has an answer. All work on the unit cube, where the prior is uniform.
"""

import copy
import json
import signal
import sys
import time
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares
from scipy.special import ndtr
from suite import CASES

DRAWS = 4000  # As many as the exact posteriors have.
STEPS = 5  # Of ES-MDA; its package's default.
# The ensemble that samples GPry's surrogate. Half of the sweeps are burn-in.
WALKERS, SWEEPS = 200, 1000


class Stop(BaseException):
    """Ends a tool's loop from inside. The tools would catch an ordinary exception."""


class Misfit:
    """Residuals in noise sds. It counts and times the runs, and stops a tool at a cap of CPU."""

    def __init__(self, case, y, cap=np.inf):
        self.case, self.y, self.p = case, y, case.p
        self.runs, self.simulating, self.capped = 0, 0.0, False
        self.deadline, self.limit = time.process_time() + cap, np.inf

    def __call__(self, unit):
        if self.runs >= self.limit:
            raise Stop
        if time.process_time() > self.deadline:
            self.cut_short()
        start = time.perf_counter()
        outputs = self.case.batch(self.case.theta(unit))[0]
        self.runs, self.simulating = self.runs + 1, self.simulating + time.perf_counter() - start
        return (outputs - self.y) / self.case.sd

    def cut_short(self, *signal_arguments):
        self.capped = True
        raise Stop

    def log_density(self, unit):
        return -0.5 * float((self(unit) ** 2).sum())

    def reached(self, budgets):
        """The budgets that the cap did not cut short."""
        return [budget for budget in budgets if not self.capped or budget <= self.runs]


def pyvbmc(misfit, budgets):
    """One run; at each budget, the posterior that it would return if it ended there.

    The plausible box is the middle 68% of the prior, as its documentation advises.
    """
    from pyvbmc import VBMC

    box = [np.full((1, misfit.p), value) for value in (0.5, 0.0, 1.0, 0.16, 0.84)]
    options = {"max_fun_evals": budgets[-1], "display": "off"}
    tool, final = VBMC(misfit.log_density, *box, options=options, seed=0), None
    with suppress(Stop):
        final = tool.optimize()[0]
    counts = np.array([count for count in tool.iteration_history["func_count"] if count])
    for budget in misfit.reached(budgets):
        last = np.flatnonzero(counts <= budget)[-1]
        if final is not None and last == len(counts) - 1:
            posterior = final
        else:
            posterior, _, _, best = tool.determine_best_vp(last)
            posterior = tool.final_boost(posterior, tool.get_gp(best))[0]
        yield budget, counts[last], posterior.sample(DRAWS)[0]


def gpry(misfit, budgets, **settings):
    """One run; at each budget, draws from its latest surrogate."""
    from gpry import Runner

    surrogates, misfit.limit = {}, budgets[-1]

    def keep(runner):
        surrogates[misfit.runs] = copy.deepcopy(runner.surrogate)
        if misfit.runs >= budgets[-1]:
            raise Stop

    bounds = [[0.0, 1.0]] * misfit.p
    runner = Runner(misfit.log_density, bounds, callback=keep, seed=0, verbose=1, **settings)
    # Its nested sampler can work for minutes without a run, so a timer enforces the cap too.
    signal.signal(signal.SIGPROF, misfit.cut_short)
    signal.setitimer(signal.ITIMER_PROF, np.clip(misfit.deadline - time.process_time(), 0.01, 1e6))
    error = None
    try:
        with suppress(Stop):
            runner.run()
    except Exception as raised:
        error = raised
    signal.setitimer(signal.ITIMER_PROF, 0)
    for budget in misfit.reached(budgets):
        runs = max((count for count in surrogates if count <= budget), default=0)
        if runs and (error is None or budget <= misfit.runs):
            yield budget, runs, _surrogate_draws(surrogates[runs])
    if error:
        raise error


def _surrogate_draws(surrogate):
    """Differential-evolution MCMC from the best run. GPry's nested sampler would take minutes."""
    rng, best = np.random.default_rng(0), surrogate.X_regress[surrogate.y_regress.argmax()]
    walkers = np.clip(best + 1e-4 * rng.normal(size=(WALKERS, len(best))), 0, 1)
    height, kept = surrogate.predict(walkers), []
    for _ in range(SWEEPS):
        size = 2.38 / np.sqrt(2 * len(best)) * np.exp(rng.uniform(-1.5, 0, (WALKERS, 1)))
        new = walkers + size * (rng.permutation(walkers) - rng.permutation(walkers))
        new_height = surrogate.predict(np.clip(new, 0, 1))
        taken = new_height > height + np.log(rng.random(WALKERS))
        taken &= ((new > 0) & (new < 1)).all(axis=1)
        walkers, height = (
            np.where(taken[:, None], new, walkers),
            np.where(taken, new_height, height),
        )
        kept.append(walkers)
    return np.concatenate(kept[SWEEPS // 2 :: SWEEPS * WALKERS // (2 * DRAWS)])


def esmda(misfit, budgets):
    """A fresh ensemble for each budget, updated in normal scores so that it keeps the bounds."""
    from iterative_ensemble_smoother import ESMDA

    for budget in budgets:
        rng, ones, misfit.runs = np.random.default_rng(0), np.ones(len(misfit.y)), 0
        scores = rng.normal(size=(misfit.p, budget // STEPS))
        smoother = ESMDA(ones, 0 * ones, alpha=STEPS, seed=rng)
        for _ in range(STEPS):
            smoother.prepare_assimilation(Y=np.column_stack([misfit(u) for u in ndtr(scores.T)]))
            scores = smoother.assimilate_batch(X=scores)
        yield budget, misfit.runs, ndtr(scores.T)


def levenberg_marquardt(misfit, budgets):
    """MINPACK by differences from the prior's centre, with the linearised posterior.

    As in ES-MDA the unknowns are normal scores, and their prior joins the residuals. A budget that
    ends the search early gets the Gauss-Newton step from the last complete Jacobian.
    """
    known, linearised = {}, {}

    def residuals(scores):
        if scores.tobytes() not in known:
            known[scores.tobytes()] = np.concatenate([misfit(ndtr(scores)), scores])
        return known[scores.tobytes()]

    def jacobian(scores):
        here, steps = residuals(scores), np.sqrt(np.finfo(float).eps) * np.eye(misfit.p)
        slopes = np.column_stack([(residuals(scores + step) - here) / step.sum() for step in steps])
        linearised[misfit.runs] = scores - np.linalg.lstsq(slopes, here)[0], slopes.T @ slopes
        return slopes

    least_squares(residuals, np.zeros(misfit.p), jacobian, method="lm")
    for budget in budgets:
        mean, precision = linearised[max(runs for runs in linearised if runs <= budget)]
        draws = np.random.default_rng(0).multivariate_normal(mean, np.linalg.inv(precision), DRAWS)
        yield budget, min(budget, misfit.runs), ndtr(draws)


TOOLS = {
    "PyVBMC": pyvbmc,
    "GPry": gpry,
    # By default GPry draws from the prior until 3p runs are within 20 sds of the best, which a
    # narrow posterior does not allow, and then runs a nested sampler for every other batch.
    # A threshold of 100 sds keeps every run. Batches then repeat points, so runs are chosen singly,
    # with about as many between full fits as by default.
    "GPry, adjusted": partial(
        gpry,
        surrogate={"infinities_classifier": {"svm": {"threshold": "100s"}}},
        gp_acquisition="BatchOptimizer",
        options={"n_points_per_acq": 1, "fit_full_every": "4d"},
        convergence_criterion=False,
    ),
    "ES-MDA": esmda,
    "Levenberg-Marquardt": levenberg_marquardt,
}

if __name__ == "__main__":
    tool, name, seed, budgets, cap, output = json.loads(sys.argv[1])
    if tool == "PyVBMC":
        import_module("pyvbmc")  # Its import is left out of the time, as jaxcalib's is.
    misfit = Misfit(CASES[name], CASES[name].data(seed)[1], cap)
    start, answers, error = time.perf_counter(), {}, ""
    try:
        for budget, runs, draws in TOOLS[tool](misfit, budgets):
            answers[budget] = {"runs": int(runs), "draws": draws.tolist()}
    except Exception as raised:
        error = f"{type(raised).__name__}: {raised}"
    report = {"answers": answers, "runs": misfit.runs, "capped": misfit.capped, "error": error}
    times = {"wall": time.perf_counter() - start, "simulating": misfit.simulating}
    Path(output).write_text(json.dumps(report | times | {"cpu": time.process_time(), "cap": cap}))
