"""What differs between executors. Their workers import this file, so it does not import JAX."""

import logging
import math
import os
import re
import sys
import uuid
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Executor, Future
from typing import Any

# Taken for an executor that does not tell its size.
_USUAL_SIZE = 4


def _use_float64() -> "_Float64":
    if jax := sys.modules.get("jax"):
        jax.config.update("jax_enable_x64", True)
    else:
        os.environ["JAX_ENABLE_X64"] = "1"
    return _Float64()


class _Float64:
    """Turns on JAX's double precision in each process that unpickles it, such as a worker."""

    def __reduce__(self) -> tuple[Callable[[], "_Float64"], tuple]:
        return _use_float64, ()


def _call(_settings: Any, simulator: Callable[..., Any], *inputs: Any) -> Any:
    """The settings come first, so that they hold when the simulator's module is imported."""
    return simulator(*inputs)


def _call_in_fork(simulator: Callable[..., Any], *inputs: Any) -> Any:
    """JAX's threads do not survive a fork, and it would wait for them for ever. So it is barred."""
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


class Pool:
    """Any `concurrent.futures` executor."""

    def __init__(self, executor: Executor) -> None:
        self.executor: Any = executor

    def size(self) -> int:
        """How many runs can go on at once."""
        return getattr(self.executor, "_max_workers", _USUAL_SIZE)

    def capacity(self) -> float:
        """How many runs may be handed over, if those not begun are to be told from the others."""
        return math.inf

    def submit(self, simulator: Callable[..., Any], *inputs: Any) -> Future:
        """Start a run."""
        context = getattr(self.executor, "_mp_context", None)
        if context and context.get_start_method() == "fork":
            return self.executor.submit(_call_in_fork, simulator, *inputs)
        return self.executor.submit(_call, _Float64(), simulator, *inputs)

    def withdraw(self, future: Future) -> bool:
        """Cancel a run unless it has begun, and say whether that was done."""
        return future.cancel()


class DaskPool(Pool):
    """Dask's executor, which tells neither its size nor which runs have begun."""

    def __init__(self, executor: Executor) -> None:
        super().__init__(executor)
        if not self.size():
            logging.getLogger(__name__).warning("Waiting for Dask workers: the cluster has none.")

    def size(self) -> int:
        return sum(self.executor._client.nthreads().values())

    def capacity(self) -> float:
        return self.size()

    def submit(self, simulator: Callable[..., Any], *inputs: Any) -> Future:
        # Dask would merge a repeated run with the first, if nothing told them apart.
        return self.executor.submit(_call, (_Float64(), uuid.uuid4().hex), simulator, *inputs)

    def withdraw(self, future: Future) -> bool:
        return not self.size() and future.cancel()


def pool_for(executor: Any) -> Pool:
    """The pool of an executor, or of a Dask client."""
    if hasattr(executor, "get_executor"):
        executor = executor.get_executor()
    if not hasattr(executor, "submit"):
        raise TypeError(f"executor= takes a concurrent.futures executor; got {executor!r}.")
    is_dask = type(executor).__module__.startswith("distributed.")
    return DaskPool(executor) if is_dask else Pool(executor)
