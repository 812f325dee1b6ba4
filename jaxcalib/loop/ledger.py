"""Start simulator runs, and keep every result beside the inputs that gave it."""

from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxcalib._util.result import saved
from jaxcalib.data import Runs
from jaxcalib.loop.executors import Pool
from jaxcalib.loop.outages import is_outside
from jaxcalib.problem.black_box import OutputReader


class RunFailed(Exception):
    """A run ended without outputs, for a reason that is already in plain words."""


@saved("run", "x", "theta", "kind", "gain", "y", "error", "predicted")
@dataclass(eq=False)
class Run:
    """One call of the simulator.

    Attributes:
        x, theta: Its inputs.
        kind: `"given"`, `"space-filling"`, `"targeted"`, `"exploring"` for a run in search of
            other fits, `"check"` for one that tests the answer, or `"repeat"` for a good run made
            again after many failures, to see whether the simulator still works.
        gain: The nats that it was expected to reveal; NaN unless it was targeted.
        y: Its outputs, or `None` if it failed.
        error: Why it failed, or `None`.
        predicted: The mean and the sd of its outputs, `[2, q]`, as predicted before it was made.
    """

    x: np.ndarray
    theta: np.ndarray
    kind: str
    gain: float = np.nan
    y: np.ndarray | None = None
    error: str | None = None
    predicted: np.ndarray | None = None


@dataclass(eq=False)
class Ledger:
    """All runs in the order started. Without a pool, each is made when it is waited for.

    `sizes` are the numbers of controls, parameters and outputs. An `open` run has a future once
    it has been handed to the pool, which is given at least `at_once` runs.
    """

    simulator: Callable[[np.ndarray, np.ndarray], Any]
    pool: Pool | None
    sizes: tuple[int, int, int]
    at_once: int = 1
    read: OutputReader = field(default_factory=OutputReader)
    entries: list[Run] = field(default_factory=list)
    open: dict[Run, Future | None] = field(default_factory=dict)

    def add_given(self, runs: Runs) -> None:
        """Record runs that were made before."""
        parts = (np.asarray(part) for part in (runs.x, runs.theta, runs.y))
        for x, theta, y in zip(*parts, strict=True):
            self.entries.append(run := Run(x, theta, "given"))
            self._record(run, y)

    def start(self, runs: list[Run]) -> None:
        """Open `runs`, and hand the pool as many as it can take."""
        self.entries += runs
        self.open |= dict.fromkeys(runs)
        if self.pool:
            waiting = [run for run, future in self.open.items() if future is None]
            room = max(self.pool.capacity(), self.at_once) - (len(self.open) - len(waiting))
            for run in waiting[: int(np.clip(room, 0, len(waiting)))]:
                # The simulator gets copies, which it is free to change.
                self.open[run] = self.pool.submit(self.simulator, run.x.copy(), run.theta.copy())

    def _record(self, run: Run, output: Any) -> None:
        try:
            y = self.read(output)
        except ValueError:  # Its names are not those of the measurements.
            run.error = f"returned {output!r}"
            if not any(other.kind != "given" for other in self.finished):
                raise
            return
        shapes = (other.y.shape for other in self.entries if other.y is not None)
        shape, outputs = next(shapes, None), self.sizes[2]
        if not np.isfinite(y).all():
            run.error = f"returned {output!r}"
        elif y.size == outputs and y.ndim <= 1:
            run.y = y if shape is None else y.reshape(shape)
        else:
            run.error = f"returned shape {y.shape}, where {outputs} output(s) are expected"
            if shape is None:
                raise ValueError(f"The simulator {run.error}. Make the two agree.")

    def _settle(self, run: Run) -> Run:
        future = self.open[run]
        try:
            output = future.result() if future else self.simulator(run.x.copy(), run.theta.copy())
        except BrokenExecutor:
            raise
        except RunFailed as failure:
            run.error = str(failure)
        except (Exception, SystemExit) as error:
            run.error = f"raised {type(error).__name__}: {error}"
        else:
            self._record(run, output)
        del self.open[run]
        return run

    def collect(self) -> Iterator[Run]:
        """Wait for at least one run to end, and record all that have."""
        futures = [future for future in self.open.values() if future]
        if not futures:
            yield self._settle(next(iter(self.open)))
            return
        done = wait(futures, return_when=FIRST_COMPLETED).done
        for run in [run for run, future in self.open.items() if future in done]:
            yield self._settle(run)

    def close(self) -> None:
        """Cancel the runs that have not begun, wait for the others, and keep what they give."""
        begun = {run: future for run, future in self.open.items() if future}
        try:
            while begun and self.pool:
                # A run that has ended is kept at once, in case the wait is interrupted too.
                for run, future in list(begun.items()):
                    if future.done() or self.pool.withdraw(future):
                        del begun[run]
                        if not future.cancelled() and future.exception() is None:
                            with suppress(ValueError):
                                self._settle(run)
                wait(begun.values(), timeout=1, return_when=FIRST_COMPLETED)
        finally:
            self.entries = [run for run in self.entries if run.y is not None or run.error]
            self.open.clear()

    @property
    def finished(self) -> list[Run]:
        """The runs that gave outputs."""
        return [run for run in self.entries if run.y is not None]

    @property
    def failed(self) -> list[Run]:
        """The runs that did not, unless by a fault of the machine."""
        return [run for run in self.entries if run.error and not is_outside(run.error)]

    @property
    def ended(self) -> list[Run]:
        """The runs that were made here, and have finished or failed."""
        own = (run for run in self.entries if run.kind != "given")
        return [run for run in own if run.y is not None or run.error]

    def inputs(self, runs: list[Run]) -> tuple[np.ndarray, np.ndarray]:
        """The `(x, theta)` of some runs."""
        x, theta = np.array([run.x for run in runs]), np.array([run.theta for run in runs])
        return x.reshape(len(runs), self.sizes[0]), theta.reshape(len(runs), self.sizes[1])

    def runs(self) -> Runs:
        """The finished runs."""
        finished = self.finished
        return Runs(*self.inputs(finished), np.array([run.y for run in finished]))
