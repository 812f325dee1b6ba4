"""From a simulator and measurements to a posterior, in one call."""

from concurrent.futures import Executor
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxcalib._util.arrays import check_count
from jaxcalib._util.callables import check_order
from jaxcalib._util.keys import as_key
from jaxcalib._util.limits import MAX_RUNS
from jaxcalib.acquisition.rules import ParameterGain, Rule
from jaxcalib.data import Observations, Runs
from jaxcalib.loop.calibration import Calibration
from jaxcalib.loop.jacobians import PairReader, differentiated
from jaxcalib.loop.local import LocalStrategy
from jaxcalib.loop.log import RunLog
from jaxcalib.loop.loop import Loop
from jaxcalib.loop.posterior import TOLERANCE, RuleStrategy
from jaxcalib.loop.progress import Callback
from jaxcalib.loop.runners import SimulatorFunction, choose_runner
from jaxcalib.loop.store import MemoryStore, Run
from jaxcalib.loop.strategy import Strategy
from jaxcalib.problem.black_box import OutputReader
from jaxcalib.problem.discrepancy import Discrepancy
from jaxcalib.problem.matching import lined_up
from jaxcalib.problem.noise import NoiseModel
from jaxcalib.space.box import Box
from jaxcalib.space.prior import Prior
from jaxcalib.surrogate.fit import check_runs


def calibrate(
    key: PRNGKeyArray,
    simulator: SimulatorFunction | None,
    domain: Box,
    prior: Prior,
    data: Observations,
    noise_sd: Any = None,
    *,
    likelihood: Any = None,
    budget: int | None = None,
    jacobian: bool | str = False,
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

    The surrogate is fitted most closely where the posterior lies. Each run is predicted before it
    is made, and the last few are made at posterior draws, as checks. A result that is not
    `posterior.reliable` comes with a warning.

    Args:
        budget: The most simulator calls in all, counting given and failed ones.
        jacobian: `True` if the simulator returns `(y, dy/dtheta)`, the second `[p]` or `[q, p]`;
            or `"auto"` to differentiate a JAX function. Far fewer runs are then needed.
        likelihood, discrepancy: As for `Problem`.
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
    data, noise = lined_up(domain, data, NoiseModel.of(noise_sd, likelihood), discrepancy, runs)
    if jacobian not in (False, True, "auto"):
        raise ValueError(f'jacobian= takes True, False or "auto"; got {jacobian!r}.')
    jacobians = bool(jacobian) or getattr(runs, "jacobian", None) is not None
    strategy: Strategy
    if rule is None and kernel is None and trend == "constant":
        strategy = LocalStrategy(domain, prior, data, noise, discrepancy, tolerance)
        strategy.jacobians = jacobians
    elif jacobians:
        raise ValueError(
            "Only the default surrogate uses Jacobians: drop rule=, kernel= and trend=."
        )
    else:
        rule = rule or ParameterGain()
        strategy = RuleStrategy(
            domain, prior, data, noise, discrepancy, tolerance, kernel, trend, rule=rule
        )
    if simulator is None:
        assert runs is not None
        return function_loop(key, strategy, _no_simulator, len(runs), runs).conclude("given")
    loop = function_loop(
        key, strategy, simulator, budget, runs, initial, executor, workers, jacobian
    )
    return run_and_conclude(loop, callback, progress)


def _no_simulator(x: np.ndarray, theta: np.ndarray) -> None:
    """Stands in where the given runs are all there is. It is never called."""


def function_loop(
    key: PRNGKeyArray,
    strategy: Strategy,
    simulator: SimulatorFunction,
    budget: int | None,
    runs: Runs | None = None,
    initial: int | None = None,
    executor: Executor | None = None,
    workers: int | None = None,
    jacobian: bool | str = False,
) -> Loop:
    """Check the arguments that both `calibrate` verbs take, and build their loop in memory."""
    check_order(simulator, "x", "theta")
    budget = check_count(budget, "budget", 2, MAX_RUNS)
    strategy.check_budget(budget)
    initial = strategy.initial_size(budget) if initial is None else initial
    initial = check_count(initial, "initial", 2)
    runner_class, executor = choose_runner(executor)
    workers = check_count(workers, "workers") if workers else None
    read = OutputReader(strategy.input_transform.output_names)
    pairs = PairReader(read, strategy.spaces[1].names) if jacobian else None
    simulator = differentiated(simulator, strategy.sizes) if jacobian == "auto" else simulator
    runner = runner_class(simulator, read, strategy.outputs, workers, executor, pairs)

    store = MemoryStore()
    if runs is not None:
        runs = check_runs(runs, strategy.input_transform)
        for x, theta, *outputs in zip(*map(np.asarray, jax.tree.leaves(runs)), strict=True):
            run = Run(x, theta, "given")
            runner.record_output(run, *outputs)
            store.append([run])
    return Loop(as_key(key), strategy, RunLog(store, runner, strategy.sizes), budget, initial)


def run_and_conclude(loop: Loop, callback: Callback | None, progress: bool | None) -> Any:
    """The loop's result. Ctrl-C concludes early, and any error carries the finished runs."""
    log = loop.log
    try:
        try:
            stopped = loop.run(callback, progress)
        except KeyboardInterrupt:
            log.close()
            if len(log.finished) < 2:
                raise
            stopped = "interrupted"
        finally:
            log.close()
        return loop.conclude(stopped)
    except BaseException as error:
        error.runs = log.training_set()  # type: ignore[attr-defined]
        error.add_note(
            f"The {len(log.finished)} finished runs are in this error's .runs (at a prompt, "
            "sys.last_value.runs). Pass them as runs= to go on."
        )
        raise
