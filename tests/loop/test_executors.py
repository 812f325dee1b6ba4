"""The loop's bookkeeping, on executors of each kind. Its strategy here needs no surrogate."""

import itertools
import multiprocessing
import threading
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import pytest

import jaxcalib as jc
from jaxcalib.loop.calibrate import function_loop, run_and_conclude
from jaxcalib.loop.log import RunLog
from jaxcalib.loop.store import Run
from jaxcalib.loop.strategy import Strategy
from jaxcalib.surrogate.fit import input_transform_for
from tests.cases import KEY


class Counting(Strategy):
    """The parameter of each run is its place in the order."""

    def __init__(self):
        self.spaces, self.outputs = (jc.Box({}), jc.Prior({"a": (0, 100)})), 1
        self.input_transform, self.places = (
            input_transform_for(*self.spaces, None, "constant"),
            itertools.count(),
        )

    def space_filling(self, key, count):
        return np.zeros((count, 0)), np.array([[next(self.places)] for _ in range(count)], float)

    def propose(self, state, count):
        return [
            Run(*inputs, "targeted")
            for inputs in zip(*self.space_filling(None, count), strict=True)
        ]

    def conclude(self, state, stopped):
        return state.log


def spend(simulator, budget=20, initial=3, **options):
    loop = function_loop(KEY, Counting(), simulator, budget, None, initial, **options)
    return run_and_conclude(loop, None, False)


@pytest.mark.parametrize("slow", [0, 5])
def test_no_worker_idles_behind_a_slow_run(slow):
    last_began = threading.Event()

    def simulator(x, theta):
        if theta[0] == 19:
            last_began.set()
        assert theta[0] != slow or last_began.wait(20)
        return theta[0]

    with ThreadPoolExecutor(3) as pool:
        assert len(spend(simulator, executor=pool).finished) == 20


def test_an_outage_ends_the_loop_and_spares_the_budget():
    calls = []

    def simulator(x, theta):
        calls.append(theta[0])
        return 1.0 if len(calls) <= 3 else np.nan

    with pytest.raises(RuntimeError, match="stopped working") as caught:
        spend(simulator)
    assert calls == [*range(9), 2] and len(caught.value.runs) == 3


def test_failures_that_the_inputs_cause_are_no_outage():
    log = spend(lambda x, theta: np.nan if 3 <= theta[0] < 12 else 1.0)
    assert len(log.failed) == 9 and [run.kind for run in log.runs].count("repeat") == 1


@pytest.mark.parametrize(
    ("reason", "counted"),
    [
        ("License server is down", 0),
        ("could not check out a licence", 0),
        ("No space left on device", 0),
        ("Licensed to ACME. The solver diverged", 3),
    ],
)
def test_a_fault_of_the_machine_marks_no_region(reason, counted):
    def simulator(x, theta):
        if 5 <= theta[0] < 8:
            raise OSError(reason)
        return 1.0

    assert len(spend(simulator).infeasible) == counted


def with_jax(x, theta):
    return jnp.asarray(theta[0]) + jnp.exp(-30.0)


def without_jax(x, theta):
    return theta[0]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_processes_work_or_say_why_not():
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        assert len(spend(without_jax, executor=pool).finished) == 20
        with pytest.raises(BrokenExecutor, match="spawn"):
            spend(with_jax, executor=pool)


@pytest.mark.slow
def test_spawned_processes_use_double_precision(monkeypatch):
    monkeypatch.delenv("JAX_ENABLE_X64", raising=False)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        runs = spend(with_jax, 4, executor=pool).training_set()
    np.testing.assert_allclose(runs.y - runs.theta[:, 0], np.exp(-30), rtol=0.01)


# Dask copies a simulator, so its calls meet here.
MEETINGS = {}


def meet(x, theta):
    if theta[0] >= 12:
        MEETINGS["begun"].wait(20)
        MEETINGS["interrupted"].wait(20)
    return theta[0]


def test_dask_keeps_all_its_workers_busy_and_an_interrupt_keeps_their_runs(monkeypatch):
    distributed = pytest.importorskip("distributed")
    MEETINGS.update(begun=threading.Barrier(9), interrupted=threading.Event())
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}

    def interrupt(log):
        if len(log.finished) < 12:
            return collect(log)
        log.submit()
        MEETINGS["begun"].wait(20)
        threading.Timer(0.3, MEETINGS["interrupted"].set).start()
        raise KeyboardInterrupt

    collect = RunLog.collect
    monkeypatch.setattr(RunLog, "collect", interrupt)
    with (
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=4, processes=False, **options
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        log = spend(meet, 100, executor=client.get_executor())
    assert len(log.finished) == len(log.runs) == 20
