"""From a simulator and measurements to a posterior, in one call."""

from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxcalib.acquisition.propose import check_rule, propose
from jaxcalib.acquisition.rules import ParameterGain, Rule
from jaxcalib.arrays import check_count
from jaxcalib.data import Observations, Runs
from jaxcalib.inference.density import log_posterior
from jaxcalib.inference.posterior import Posterior
from jaxcalib.inference.sample import sample_checked
from jaxcalib.keys import quick
from jaxcalib.loops.ledger import Ledger, Run
from jaxcalib.loops.loop import Loop, Progress
from jaxcalib.loops.progress import progress_bar
from jaxcalib.problem import Problem
from jaxcalib.space.box import Box
from jaxcalib.space.prior import Prior, as_prior
from jaxcalib.surrogate.fit import MAX_RUNS, check_runs, frame_for
from jaxcalib.surrogate.surrogate import Surrogate

# The loop stops early only after this many proposals in a row found nothing left to learn.
_CONFIRMATIONS = 5
_ENDINGS = {
    "budget": "the budget was spent",
    "converged": "the surrogate's error no longer mattered",
    "interrupted": "it was interrupted",
}


@dataclass(frozen=True, repr=False, eq=False)
class Calibration:
    """The result of `calibrate`.

    Attributes:
        history: Every simulator run in the order started, failed ones too.
        stopped: `"budget"`, `"converged"` or `"interrupted"`.
    """

    posterior: Posterior
    history: list[Run]
    stopped: str

    @property
    def surrogate(self) -> Surrogate:
        """The surrogate of all finished runs."""
        assert isinstance(self.posterior.problem.model, Surrogate)
        return self.posterior.problem.model

    @property
    def runs(self) -> Runs:
        """The finished runs."""
        return self.surrogate.runs

    @property
    def failures(self) -> list[Run]:
        """The failed runs, each with its `error`."""
        return [run for run in self.history if run.error]

    def __repr__(self) -> str:
        counts = f"{len(self.runs)} runs finished and {len(self.failures)} failed"
        return f"{self.posterior!r}\n{counts}; the loop ended as {_ENDINGS[self.stopped]}."


def calibrate(
    key: PRNGKeyArray,
    simulator: Callable[[np.ndarray, np.ndarray], Any],
    domain: Box,
    prior: Prior,
    data: Observations,
    noise_sd: Any = None,
    *,
    budget: int,
    rule: Rule = ParameterGain(),  # noqa: B008
    runs: Runs | None = None,
    initial: int | None = None,
    tolerance: float = 1e-3,
    executor: Executor | None = None,
    workers: int | None = None,
    callback: Callable[[Progress], object] | None = None,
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
    prior, frame = as_prior(prior), frame_for(domain, prior, kernel, trend)
    budget, inputs = check_count(budget, "budget", 2, MAX_RUNS), len(domain) + len(prior.free)
    if initial is None:
        initial = max(min(budget // 2, 15 * inputs), inputs + 2)
    initial = check_count(initial, "initial", 2)
    workers = check_count(
        workers or (getattr(executor, "_max_workers", 4) if executor else 1), "workers"
    )
    check_rule(rule)
    outputs = _rehearse(domain, prior, data, noise_sd)
    ledger = Ledger(simulator, executor, (len(domain), len(prior), outputs))
    if runs is not None:
        check_runs(runs, frame)
        ledger.add_given(runs)
    left: list[float] = []

    def next_runs(key: PRNGKeyArray, surrogate: Surrogate, count: int) -> list[Run]:
        pending, failed = ledger.inputs(list(ledger.open)), ledger.inputs(ledger.failed)
        proposal = propose(
            key, Problem(surrogate, prior, noise_sd), data, count, rule, pending, failed
        )
        left.append(proposal.left)
        if len(left) >= _CONFIRMATIONS and max(left[-_CONFIRMATIONS:]) < tolerance:
            return []
        rows = zip(
            *jax.device_get((proposal.x, proposal.theta)), proposal.gain.tolist(), strict=True
        )
        return [Run(x, theta, "targeted", gain) for x, theta, gain in rows]

    loop_key, sample_key = jax.random.split(quick(key))
    loop = Loop(
        loop_key, ledger, frame, (domain, prior), budget, workers, [callback] if callback else []
    )
    try:
        with progress_bar(budget, len(ledger.entries), progress) as advance:
            loop.callbacks.append(advance)
            try:
                loop.run(initial, next_runs)
                stopped = "budget" if len(ledger.entries) >= budget else "converged"
            except KeyboardInterrupt:
                if len(ledger.finished) < 2:
                    raise
                stopped = "interrupted"
            finally:
                ledger.close()
        problem = Problem(loop.refit(final=True), prior, noise_sd)
        return Calibration(sample_checked(sample_key, problem, data), ledger.entries, stopped)
    except BaseException as error:
        error.runs = ledger.runs()  # type: ignore[attr-defined]
        error.add_note(
            f"The {len(ledger.finished)} finished runs are in this error's .runs (at a prompt, "
            "sys.last_value.runs). Pass them as runs= to go on."
        )
        raise


def _rehearse(domain: Box, prior: Prior, data: Observations, noise_sd: Any) -> int:
    """Find mistakes in the data and the noise before any run is paid for; count the outputs."""
    if not isinstance(data, Observations):
        raise TypeError(f"Expected jc.Observations(x, y); got {type(data).__name__}.")
    outputs = data.y.size // len(data)
    stand_in = Problem(lambda x, theta: np.ones(data.y.shape[1:]), prior, noise_sd, domain=domain)
    jax.eval_shape(
        lambda values: log_posterior(stand_in, data, values), np.zeros(len(stand_in.names))
    )
    return outputs
