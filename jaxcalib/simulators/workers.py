"""Carry out jobs side by side, on this machine or on a Dask cluster."""

import logging
import math
import os
import signal
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from jaxcalib.simulators.jobs import Job, JobResult, alone, attend

# The runs at once on this machine, unless the study says. Simulators often take several cores.
_USUAL_WORKERS = 4
# Each run on a cluster is waited for by a thread here, and this many threads are cheap.
_MOST_WORKERS = 1000
# Dask gives up on a task that has lost a few workers, as happens when their jobs expire together.
_RESUBMISSIONS = 3
# Seconds between looks at the cluster's size, and at whether to stop.
_POLL = 0.5


class Workers(NamedTuple):
    """`size()` jobs can go on at once. `submit` gives a future of a job's `JobResult`."""

    size: Callable[[], int]
    submit: Callable[[Job], Future]


class _Cluster:
    """The Dask workers at an address, which may come and go."""

    def __init__(self, address: str, stack: ExitStack) -> None:
        try:
            from distributed import Client
        except ImportError:
            raise RuntimeError('[simulator] dask needs the extra: pip install ".[dask]"') from None
        self.address, self._count, self._counted = address, -1, -math.inf
        self.client = stack.enter_context(Client(address, set_as_default=False))

    def size(self) -> int:
        """The threads that there are now. The user is told whenever there are none left."""
        if time.monotonic() > self._counted + _POLL:
            self._counted, before = time.monotonic(), self._count
            self._count = sum(self.client.nthreads().values())
            if before and not self._count:
                logging.getLogger(__name__).warning(
                    f"Waiting for Dask workers: the scheduler at {self.address} has none."
                )
        return max(self._count, 1)

    def attend(self, job: Job) -> JobResult | None:
        """As `attend`, on some worker."""
        from distributed import KilledWorker

        for _ in range(_RESUBMISSIONS):
            try:
                return self._attend_once(job)
            except KilledWorker:
                continue
            except (ImportError, RuntimeError, CancelledError) as error:
                raise RuntimeError(
                    f"The Dask cluster at {self.address} could not make a run: {error!r}. "
                    "Check that it is up, and that its scheduler and workers have this jaxcalib."
                ) from error
        return JobResult("failed", None, "lost every Dask worker that tried it")

    def _attend_once(self, job: Job) -> JobResult | None:
        future = self.client.submit(attend, job, pure=False)
        while not job.stop.exists():
            with suppress(TimeoutError):
                return future.result(timeout=_POLL)
            self.size()
        future.cancel()
        with alone(job):
            return None


@contextmanager
def start_workers(stop: Path, count: int | None, dask: str | None) -> Iterator[Workers]:
    """Workers here, or on the cluster at the `dask` address. No simulator outlives the block.

    The block ends by creating the file `stop`, which every job watches.
    """

    def interrupt(*_: Any) -> None:
        # The file comes first, since a library may swallow the exception.
        stop.touch()
        raise KeyboardInterrupt

    def make(job: Job) -> JobResult:
        if result := (cluster.attend if cluster else attend)(job):
            return result
        raise KeyboardInterrupt

    with ExitStack() as stack:
        cluster = _Cluster(dask, stack) if dask else None
        threads = count or (_MOST_WORKERS if cluster else min(os.cpu_count() or 1, _USUAL_WORKERS))
        for number in signal.SIGINT, signal.SIGTERM:
            stack.callback(signal.signal, number, signal.signal(number, interrupt))
        pool = stack.enter_context(ThreadPoolExecutor(threads))
        # This also stops any runs that an earlier command left going.
        stack.callback(stop.touch)
        size = cluster.size if cluster and not count else lambda: threads
        yield Workers(size, lambda job: pool.submit(make, job))
