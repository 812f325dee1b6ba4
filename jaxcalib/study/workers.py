"""Make a study's runs, here or on a Dask cluster, and store each as it ends."""

import os
import signal
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from jaxcalib.simulators.jobs import Job, Result, alone, attend
from jaxcalib.study.store import Record
from jaxcalib.study.study import Study


class Workers(NamedTuple):
    """So many runs can go on at once. `submit` gives a future of the stored, ended record."""

    size: int
    submit: Callable[[Record], Future]


def _on_cluster(client: Any, job: Job) -> Result | None:
    from distributed import KilledWorker

    future = client.submit(attend, job, pure=False)
    while not job.stop.exists():
        try:
            with suppress(TimeoutError):
                return future.result(timeout=0.5)
        except KilledWorker:
            return Result("failed", None, "lost every Dask worker that tried it")
    future.cancel()
    with alone(job):
        return None


def _connect(address: str, stack: ExitStack) -> tuple[Callable[[Job], Result | None], int]:
    try:
        from distributed import Client
    except ImportError:
        raise RuntimeError('[simulator] dask needs the extra: pip install ".[dask]"') from None
    client = stack.enter_context(Client(address, set_as_default=False))
    client.wait_for_workers(1)
    return partial(_on_cluster, client), sum(client.nthreads().values())


@contextmanager
def workers_for(study: Study) -> Iterator[Workers]:
    """The study's workers. However the block ends, no simulator is left running after it."""
    own, stop = study.spec.simulator, study.results / "stop"
    study.program.check()

    def interrupt(*_: Any) -> None:
        # The file comes first, since a library may swallow the exception.
        stop.touch()
        raise KeyboardInterrupt

    def make(record: Record) -> Record:
        try:
            if result := run(study.job(record)):
                study.store.update({record.id: result})
                return record._replace(**result._asdict())
        except Exception as error:
            # Not the simulator's failure, so the run stays pending.
            raise BrokenExecutor(str(error) or repr(error)) from error
        raise KeyboardInterrupt

    with ExitStack() as stack:
        run, count = (
            _connect(own.dask, stack) if own.dask else (attend, min(os.cpu_count() or 1, 4))
        )
        for number in signal.SIGINT, signal.SIGTERM:
            stack.callback(signal.signal, number, signal.signal(number, interrupt))
        pool = ThreadPoolExecutor(count := own.workers or count)
        try:
            yield Workers(count, lambda record: pool.submit(make, record))
        finally:
            stop.touch()
            # Runs left going by an earlier driver are stopped through the same file.
            pool.shutdown()
