"""From a simulator and measurements to a posterior, in one call."""

from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxcalib.acquisition.failures import Inputs
from jaxcalib.acquisition.propose import check_rule, propose
from jaxcalib.acquisition.rules import ParameterGain, Rule
from jaxcalib.data import Observations, Runs
from jaxcalib.discrepancy import Discrepancy
from jaxcalib.inference.density import Target, log_posterior
from jaxcalib.inference.posterior import Posterior
from jaxcalib.inference.sample import draw_posterior
from jaxcalib.loop.goal import Goal
from jaxcalib.loop.ledger import Run
from jaxcalib.loop.loop import Callback, Loop
from jaxcalib.loop.outcome import Outcome
from jaxcalib.problem import Problem
from jaxcalib.space.box import Box
from jaxcalib.space.prior import Prior, as_prior
from jaxcalib.surrogate.fit import frame_for
from jaxcalib.surrogate.surrogate import Surrogate

# The loop stops early only after this many proposals in a row found nothing left to learn.
_CONFIRMATIONS = 5


@dataclass(frozen=True, repr=False, eq=False)
class Calibration(Outcome):
    """The result of `calibrate`: the `posterior`, its `surrogate`, the `runs` and a `history`.

    >>> result = jc.calibrate(key, np.dot, domain, prior, data, 0.1, budget=20)
    >>> result.posterior.names, result.failures
    (('a',), [])
    """

    posterior: Posterior
    history: list[Run]
    stopped: str

    @property
    def surrogate(self) -> Surrogate:  # type: ignore[override]
        """The surrogate of all finished runs."""
        assert isinstance(self.posterior.problem.model, Surrogate)
        return self.posterior.problem.model

    def __repr__(self) -> str:
        return f"{self.posterior!r}\n{self.ending}"


class PosteriorGoal(Goal):
    """The posterior, given `data`. Mistakes in the set-up are found before any run is paid for."""

    def __init__(
        self,
        domain: Box,
        prior: Prior,
        data: Observations,
        noise_sd: Any,
        discrepancy: Discrepancy | None = None,
        rule: Rule = ParameterGain(),  # noqa: B008
        tolerance: float = 1e-3,
        kernel: Any = None,
        trend: Any = "constant",
    ) -> None:
        if not isinstance(data, Observations):
            raise TypeError(f"Expected jc.Observations(x, y); got {type(data).__name__}.")
        check_rule(rule)
        self.spaces, self.frame = (domain, as_prior(prior)), frame_for(domain, prior, kernel, trend)
        self.outputs, self.data, self.rule = data.y.size // len(data), data, rule
        self.problem = partial(
            Problem, prior=prior, noise_sd=noise_sd, domain=domain, discrepancy=discrepancy
        )
        self.tolerance, self.left = tolerance, list[float]()
        stand_in = self.problem(lambda x, theta: np.ones(data.y.shape[1:]))
        jax.eval_shape(partial(log_posterior, stand_in, data), np.zeros(len(stand_in.names)))

    def propose(
        self, key: PRNGKeyArray, surrogate: Surrogate, count: int, pending: Inputs, failed: Inputs
    ) -> list[Run]:
        problem = self.problem(surrogate)
        proposal = propose(key, problem, self.data, count, self.rule, pending, failed)
        self.left.append(proposal.left)
        if len(self.left) >= _CONFIRMATIONS and max(self.left[-_CONFIRMATIONS:]) < self.tolerance:
            return []
        x, theta = jax.device_get((proposal.x, proposal.theta))
        rows = zip(x, theta, proposal.gain.tolist(), strict=True)
        return [Run(x, theta, "targeted", gain) for x, theta, gain in rows]

    def conclude(
        self, key: PRNGKeyArray, surrogate: Surrogate, history: list[Run], stopped: str
    ) -> Calibration:
        target = Target(self.problem(surrogate), self.data)
        return Calibration(draw_posterior(key, target), history, stopped)


def calibrate(
    key: PRNGKeyArray,
    simulator: Callable[[np.ndarray, np.ndarray], Any],
    domain: Box,
    prior: Prior,
    data: Observations,
    noise_sd: Any = None,
    *,
    budget: int,
    discrepancy: Discrepancy | None = None,
    rule: Rule = ParameterGain(),  # noqa: B008
    runs: Runs | None = None,
    initial: int | None = None,
    tolerance: float = 1e-3,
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
    that ends the loop carries the finished runs as `error.runs`.

    Args:
        budget: The most simulator calls in all, counting given and failed ones.
        discrepancy: As for `Problem`.
        rule: How to choose the targeted runs; one of `jc.rules`.
        runs: Runs already made.
        initial: How many finished runs to have, by space filling, before targeting starts. By
            default half the budget, and at most 15 for each input.
        tolerance: Stop once the simulator has fewer nats than this left to reveal; 0 never stops.
        executor: A `concurrent.futures` executor to make the runs.
        workers: How many targeted runs to keep going at once; by default, the executor's number.
        callback: Called with a `Progress` as each run ends.
        progress: Whether to draw a progress bar; by default, in a terminal or a notebook.
        kernel, trend: As for `fit_surrogate`.

    >>> result = jc.calibrate(key, np.dot, domain, prior, data, 0.1, budget=20)
    >>> round(result.posterior.summary()["a"]["mean"], 1)
    1.5
    """
    if not callable(simulator):
        raise TypeError(f"The simulator must be a function of (x, theta); got {simulator!r}.")
    goal = PosteriorGoal(domain, prior, data, noise_sd, discrepancy, rule, tolerance, kernel, trend)
    options = budget, runs, initial, executor, workers, callback
    return Loop.checked(key, goal, simulator, *options).spend(progress)
