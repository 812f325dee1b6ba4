"""Make a study's runs, here or on a Dask cluster, and store each as it ends."""

import logging
import math
import os
import signal
import time
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

from jaxcalib.simulators.jobs import Job, Result, alone, attend
from jaxcalib.study.store import Record
from jaxcalib.study.study import Study

# The runs at once on this machine, unless the study says. Simulators often take several cores.
_USUAL_WORKERS = 4
# Each run on a cluster is waited for by a thread here, and so many threads are cheap.
_MOST_WORKERS = 1000
# Dask gives up on a task that has lost a few workers, as happens when their jobs expire together.
_RESUBMISSIONS = 3
# Seconds between looks at the cluster's size, and at whether to stop.
_POLL = 0.5


class Workers(NamedTuple):
    """`size()` runs can go on at once. `submit` gives a future of the stored, ended record."""

    size: Callable[[], int]
    submit: Callable[[Record], Future]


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

    def attend(self, job: Job) -> Result | None:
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
        return Result("failed", None, "lost every Dask worker that tried it")

    def _attend_once(self, job: Job) -> Result | None:
        future = self.client.submit(attend, job, pure=False)
        while not job.stop.exists():
            with suppress(TimeoutError):
                return future.result(timeout=_POLL)
            self.size()
        future.cancel()
        with alone(job):
            return None


@contextmanager
def workers_for(study: Study) -> Iterator[Workers]:
    """The study's workers. However the block ends, no simulator is left running after it."""
    own, stop = study.spec.simulator, study.results / "stop"

    def interrupt(*_: Any) -> None:
        # The file comes first, since a library may swallow the exception.
        stop.touch()
        raise KeyboardInterrupt

    def make(record: Record) -> Record:
        try:
            result = (cluster.attend if cluster else attend)(study.job(record))
            if result and result.status == "refused":
                raise ValueError(result.reason)
            if result:
                study.store.update({record.id: result})
                return record._replace(**result._asdict())
        except Exception as error:
            # Not the simulator's failure, so the run stays pending.
            raise BrokenExecutor from error
        raise KeyboardInterrupt

    def size() -> int:
        return own.workers or (cluster.size() if cluster else most)

    with ExitStack() as stack:
        cluster = _Cluster(own.dask, stack) if own.dask else None
        most = own.workers or (
            _MOST_WORKERS if cluster else min(os.cpu_count() or 1, _USUAL_WORKERS)
        )
        for number in signal.SIGINT, signal.SIGTERM:
            stack.callback(signal.signal, number, signal.signal(number, interrupt))
        pool = ThreadPoolExecutor(most)
        try:
            yield Workers(size, lambda record: pool.submit(make, record))
        except BrokenExecutor as broken:
            raise broken.__cause__ or broken from None
        finally:
            stop.touch()
            # Runs left going by an earlier driver are stopped through the same file.
            pool.shutdown()
