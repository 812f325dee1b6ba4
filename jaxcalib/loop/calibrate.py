"""From a simulator and measurements to a posterior, in one call."""

from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

import numpy as np
from jaxtyping import PRNGKeyArray

from jaxcalib.acquisition.rules import ParameterGain, Rule
from jaxcalib.data import Observations, Runs
from jaxcalib.loop.calibration import Calibration
from jaxcalib.loop.following import FollowingGoal
from jaxcalib.loop.loop import Callback, Loop
from jaxcalib.loop.posterior_goal import TOLERANCE, PosteriorGoal, RuleGoal
from jaxcalib.problem.discrepancy import Discrepancy
from jaxcalib.problem.matching import lined_up
from jaxcalib.space.box import Box
from jaxcalib.space.prior import Prior


def calibrate(
    key: PRNGKeyArray,
    simulator: Callable[[np.ndarray, np.ndarray], Any] | None,
    domain: Box,
    prior: Prior,
    data: Observations,
    noise_sd: Any = None,
    *,
    budget: int | None = None,
    discrepancy: Discrepancy | None = None,
    rule: Rule | None = None,
    runs: Runs | None = None,
    initial: int | None = None,
    tolerance: float = TOLERANCE,
    executor: Executor | None = None,
    workers: int | None = None,
    callback: Callback | None = None,
    progress: bool | None = None,
    kernel: Any = None,
    trend: Any = "constant",
) -> Calibration:
    """Spend up to `budget` runs of `simulator(x[d], theta[p])` where they matter, then sample.

    The simulator is any Python callable on NumPy arrays. A run that raises, or returns NaN, is
    recorded as failed and the loop goes on. Ctrl-C returns the result of the runs so far. Any error
    that ends the loop carries the finished runs as `error.runs`. With `None` for the simulator, the
    given `runs` are all there is.

    The surrogate follows the posterior, each run is predicted before it is made, and the last few
    are draws from the posterior. A result that is not `posterior.reliable` comes with a warning.

    Args:
        budget: The most simulator calls in all, counting given and failed ones.
        discrepancy: As for `Problem`.
        rule: One of `jc.rules`, to choose the runs for one global surrogate instead. The posterior
            is then that of `sample_posterior`.
        runs: Runs already made.
        initial: How many finished runs to have, by space filling, before targeting starts. By
            default 3 for each input, or 15 with a rule, and at most half the budget.
        tolerance: Stop once more runs would move the posterior by fewer nats; 0 never stops.
        executor: A `concurrent.futures` executor to make the runs.
        workers: How many targeted runs to keep going at once; by default, the executor's number.
        callback: Called with a `Progress` as each run ends.
        progress: Whether to draw a progress bar; by default, in a terminal or a notebook.
        kernel, trend: As for `fit_surrogate`. They imply a rule, by default `ParameterGain()`.

    >>> result = jc.calibrate(key, np.dot, domain, prior, data, 0.1, budget=20)
    >>> round(result.posterior.summary()["a"]["mean"], 1)
    1.5
    """
    if not (callable(simulator) or (simulator is None and runs is not None)):
        raise TypeError(
            "The simulator must be a function of (x, theta), or None if runs= are all there is; "
            f"got {simulator!r}."
        )
    data, noise_sd = lined_up(domain, data, noise_sd, discrepancy, runs)
    question = domain, prior, data, noise_sd, discrepancy, tolerance
    goal: PosteriorGoal
    if rule is None and kernel is None and trend == "constant":
        goal = FollowingGoal(*question)
    else:
        goal = RuleGoal(*question, rule=rule or ParameterGain(), kernel=kernel, trend=trend)
    if simulator is None:
        assert runs is not None
        return Loop.checked(key, goal, np.add, len(runs), runs).conclude("given")
    options = budget, runs, initial, executor, workers, callback
    return Loop.checked(key, goal, simulator, *options).spend(progress)
