"""The loop's run log: it stores each run, has it made, and stores its result."""

import re
from collections import deque
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from functools import lru_cache

import numpy as np

from jaxcalib.acquisition.base import Inputs
from jaxcalib.data import Runs
from jaxcalib.loop.runners import Runner
from jaxcalib.loop.store import Run, RunStore

# Error messages that blame the machine. 75 is the usual exit status for "try again later".
_MACHINE_FAULT = re.compile(
    r"licen[cs]e.{0,40}\b(down|unavailable|not available|denied|expired|fail|error|unreachable)"
    r"|\b(no|cannot|could not|unable to|failed to)\b.{0,40}licen[cs]e"
    r"|no space left|quota exceeded|stale file handle|connection ?(refused|reset)"
    r"|^exited with status 75\b|^could not start|KilledWorker|lost every Dask worker"
    r"|signal: Terminated|Signals\.SIG(TERM|INT|HUP)",
    re.IGNORECASE,
)


@lru_cache(maxsize=1024)
def is_machine_fault(error: str | None) -> bool:
    """Whether a run's error names a cause other than its inputs, such as a licence server."""
    return bool(error and _MACHINE_FAULT.search(error))


class RunLog:
    """The runs of one loop, beginning with those that are already in the `store`.

    Attributes:
        sizes: The numbers of controls and of parameters.
        runs: All runs, in the order planned.
        pending: The runs that the loop is waiting for.
    """

    def __init__(self, store: RunStore, runner: Runner, sizes: tuple[int, int]) -> None:
        self.store, self.runner, self.sizes = store, runner, sizes
        self.runs = runner.select(store.runs())
        self.pending: list[Run] = []
        # Each of these pairs a run with one of its simulator calls.
        self._unsubmitted: deque[tuple[Run, Run]] = deque()
        self._submitted: dict[Future, tuple[Run, Run]] = {}
        self._enqueue([run for run in self.runs if runner.awaits(run)])

    def _enqueue(self, runs: list[Run]) -> None:
        self.pending += runs
        self._unsubmitted += ((run, call) for run in runs for call in run.calls if not call.ended)

    def add(self, runs: list[Run]) -> None:
        """Store newly planned runs as pending."""
        if not runs:
            return
        for run in runs:
            self.runner.prepare(run)
        self.store.append([call for run in runs for call in run.calls])
        self.runs += runs
        self._enqueue(runs)

    def submit(self) -> None:
        """Start as many pending calls as the runner can take."""
        while self._unsubmitted and len(self._submitted) < self.runner.capacity():
            run, call = self._unsubmitted.popleft()
            self._submitted[self.runner.submit(call)] = run, call

    def _record(self, future: Future) -> Run:
        """Store the result of an ended call, and return the run that it belongs to."""
        run, call = self._submitted[future]
        self.runner.record(call, future)
        self.store.save([call])
        del self._submitted[future]
        if all(part.ended for part in run.calls):
            self.runner.combine(run)
            self.pending.remove(run)
        return run

    def collect(self) -> Iterator[Run]:
        """Wait for at least one call to end, and yield each run that has ended."""
        self.submit()
        done = wait(self._submitted, return_when=FIRST_COMPLETED).done
        for future in [future for future in self._submitted if future in done]:
            if (run := self._record(future)).ended:
                yield run

    def close(self) -> None:
        """Cancel the calls that have not begun, wait for the others, and keep their outputs."""
        try:
            while self._submitted:
                # Each result is recorded as it comes, in case this wait is interrupted too.
                for future in list(self._submitted):
                    if future.done() or self.runner.cancel(future):
                        if not future.cancelled() and future.exception() is None:
                            with suppress(ValueError):
                                self._record(future)
                        self._submitted.pop(future, None)
                wait(self._submitted, timeout=1, return_when=FIRST_COMPLETED)
        finally:
            self.runs = [run for run in self.runs if run.status != "pending"]
            self.pending, self._unsubmitted, self._submitted = [], deque(), {}

    @property
    def finished(self) -> list[Run]:
        """The runs that gave outputs."""
        return [run for run in self.runs if run.y is not None]

    @property
    def failed(self) -> list[Run]:
        """The runs that failed, for any reason."""
        return [run for run in self.runs if run.failed]

    @property
    def infeasible(self) -> list[Run]:
        """The failed runs whose inputs may be the cause."""
        return [run for run in self.failed if not is_machine_fault(run.error)]

    @property
    def ended(self) -> list[Run]:
        """The runs that have finished or failed, other than the given ones."""
        return [run for run in self.runs if run.ended and run.kind != "given"]

    def inputs(self, runs: list[Run]) -> Inputs:
        """The `(x, theta)` of some runs, with a row for each."""
        x, theta = np.array([run.x for run in runs]), np.array([run.theta for run in runs])
        return x.reshape(len(runs), self.sizes[0]), theta.reshape(len(runs), self.sizes[1])

    def training_set(self) -> Runs:
        """The finished runs, as a surrogate is fitted to them."""
        finished = self.finished
        y, jacobian = np.array([run.y for run in finished]), None
        if any(run.jacobian is not None for run in finished):
            gaps = np.full((*y.shape[1:], self.sizes[1]), np.nan)
            jacobian = np.array([gaps if r.jacobian is None else r.jacobian for r in finished])
        return Runs(*self.inputs(finished), y, jacobian)
