"""Runners make the loop's runs. Those here call a Python function, directly or on an executor.

An executor's worker processes import this module, so it does not import JAX.
"""

import logging
import math
import os
import re
import sys
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxcalib.loop.store import Run

# The number of workers assumed of an executor that does not tell its own.
_DEFAULT_WORKERS = 4

SimulatorFunction = Callable[[np.ndarray, np.ndarray], Any]


class Runner(ABC):
    """Starts simulator calls, and reads their results.

    The last four methods are for a study, whose stored runs need translating for the loop.
    """

    @abstractmethod
    def workers(self) -> int:
        """How many runs the loop should keep going at once."""

    @abstractmethod
    def submit(self, run: Run) -> Future:
        """Start one simulator call."""

    @abstractmethod
    def record(self, run: Run, future: Future) -> None:
        """Write the result of an ended call into its `run`."""

    def capacity(self) -> float:
        """How many calls may be submitted and not yet ended."""
        return math.inf

    def cancel(self, future: Future) -> bool:
        """Cancel a call unless it has begun, and say whether it was cancelled."""
        return future.cancel()

    def select(self, stored: list[Run]) -> list[Run]:
        """The runs that the loop starts from, given those in the store."""
        return stored

    def awaits(self, run: Run) -> bool:
        """Whether the loop is to wait for one of those runs."""
        return run.status == "pending"

    def prepare(self, run: Run) -> None:  # noqa: B027
        """Complete a newly planned run before it is stored."""

    def combine(self, run: Run) -> None:  # noqa: B027
        """Derive a run's status and `y` from its calls."""


@dataclass(eq=False)
class FunctionRunner(Runner):
    """Calls `simulator(x, theta)` in this thread, one run at a time.

    Attributes:
        read: Turns what the simulator returns into an array, which must have `outputs` numbers.
        at_once: How many runs to keep going, if the user has said.
        executor: Where the subclasses make their calls.
        read_jacobian: If the simulator returns pairs, turns one into the outputs and the Jacobian.
    """

    simulator: SimulatorFunction
    read: Callable[[Any], np.ndarray]
    outputs: int
    at_once: int | None
    executor: Any
    read_jacobian: Callable[[Any], tuple[Any, np.ndarray | None]] | None = None
    _shape: tuple[int, ...] | None = None
    _has_worked: bool = False

    def workers(self) -> int:
        return self.at_once or 1

    def capacity(self) -> float:
        return 1

    def submit(self, run: Run) -> Future:
        future = Future[Any]()
        try:
            # The simulator gets copies, which it is free to change.
            future.set_result(self.simulator(run.x.copy(), run.theta.copy()))
        except (Exception, SystemExit) as error:
            future.set_exception(error)
        return future

    def record(self, run: Run, future: Future) -> None:
        try:
            output = future.result()
        except BrokenExecutor:
            raise
        except (Exception, SystemExit) as error:
            run.fail(f"raised {type(error).__name__}: {error}")
        else:
            output, jacobian = self.read_jacobian(output) if self.read_jacobian else (output, None)
            self.record_output(run, output, jacobian)
            self._has_worked |= not run.failed

    def record_output(self, run: Run, output: Any, jacobian: np.ndarray | None = None) -> None:
        """Check an output. Wrong names or shapes fail the run, or raise if none was right yet."""
        try:
            y = self.read(output)
        except ValueError:  # Its names are not those of the measurements.
            run.fail(f"returned {output!r}")
            if not self._has_worked:
                raise
            return
        if not np.isfinite(y).all():
            run.fail(f"returned {output!r}")
        elif y.size == self.outputs and y.ndim <= 1:
            self._shape = y.shape if self._shape is None else self._shape
            jacobian = None if jacobian is None else jacobian.reshape(*self._shape, -1)
            run.succeed(y.reshape(self._shape), jacobian)
        else:
            run.fail(f"returned shape {y.shape}, where {self.outputs} output(s) are expected")
            if self._shape is None:
                raise ValueError(f"The simulator {run.error}. Make the two agree.")


def _use_float64() -> "_Float64":
    if jax := sys.modules.get("jax"):
        jax.config.update("jax_enable_x64", True)
    else:
        os.environ["JAX_ENABLE_X64"] = "1"
    return _Float64()


class _Float64:
    """Turns on JAX's double precision in each worker process that unpickles it."""

    def __reduce__(self) -> tuple[Callable[[], "_Float64"], tuple]:
        return _use_float64, ()


def _call(_settings: Any, simulator: SimulatorFunction, *inputs: np.ndarray) -> Any:
    """The settings come first, so that they are unpickled before the simulator's module loads."""
    return simulator(*inputs)


def _call_in_fork(simulator: SimulatorFunction, *inputs: np.ndarray) -> Any:
    """Refuse any use of JAX, which would wait for ever for threads that the fork did not copy."""
    jax = sys.modules["jax"]
    with jax.no_tracing(True), jax.transfer_guard("disallow_explicit"):
        try:
            return simulator(*inputs)
        except Exception as error:
            if not re.search("'no_tracing' is set|Disallowed .* transfer", str(error)):
                raise
    raise BrokenExecutor(
        "The simulator uses JAX, which hangs in forked processes. Use a ThreadPoolExecutor, or "
        'ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")).'
    )


class ExecutorRunner(FunctionRunner):
    """Calls the simulator on any `concurrent.futures` executor."""

    def size(self) -> int:
        """How many workers the executor has now."""
        return getattr(self.executor, "_max_workers", _DEFAULT_WORKERS)

    def workers(self) -> int:
        return self.at_once or max(self.size(), 1)

    def capacity(self) -> float:
        return math.inf

    def submit(self, run: Run) -> Future:
        call = self.simulator, run.x.copy(), run.theta.copy()
        context = getattr(self.executor, "_mp_context", None)
        if context and context.get_start_method() == "fork":
            return self.executor.submit(_call_in_fork, *call)
        # Without a token that differs, Dask would merge a repeated run with the first.
        return self.executor.submit(_call, (_Float64(), uuid.uuid4().hex), *call)


class DaskRunner(ExecutorRunner):
    """Dask does not say which calls have begun, so it is given only as many as it can begin."""

    def size(self) -> int:
        return sum(self.executor._client.nthreads().values())

    def capacity(self) -> float:
        return max(self.size(), self.at_once or 1)

    def cancel(self, future: Future) -> bool:
        return not self.size() and future.cancel()


def choose_runner(executor: Any) -> tuple[type[FunctionRunner], Any]:
    """The kind of runner and its executor, for an executor, a Dask client or `None`."""
    if executor is None:
        return FunctionRunner, None
    if hasattr(executor, "get_executor"):
        executor = executor.get_executor()
    if not hasattr(executor, "submit"):
        raise TypeError(f"executor= takes a concurrent.futures executor; got {executor!r}.")
    if not type(executor).__module__.startswith("distributed."):
        return ExecutorRunner, executor
    if not executor._client.nthreads():
        logging.getLogger(__name__).warning("Waiting for Dask workers: the cluster has none.")
    return DaskRunner, executor
