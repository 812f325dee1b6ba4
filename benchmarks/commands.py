"""Every command on a study of 100 runs and of 1,000, and the overhead of one run.

python -m benchmarks.commands

A first call has an empty cache of compiled functions. The simulator is an awk program.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.timing import clock, seconds
from jaxcalib._util.text import columns
from jaxcalib.loop.store import Run
from jaxcalib.simulators.workers import start_workers
from jaxcalib.study.study import Study, record_result

PROGRAM = "BEGIN { print 2 * exp(-{time} * {rate} * {heat}) }"
STUDY = f"""
controls.time = [0, 5]
parameters.rate = [0.2, 2]
environment.heat = [0.9, 1.1]
robust.objective = "mean"
design.points = 4
field = {{ file = "field.csv", noise_sd = 0.1 }}
simulator.command = ["awk", "-v", "OFMT=%.12f", "{PROGRAM}"]
simulator.outputs = "amount"
simulator.workers = 1
"""


def write(folder, runs):
    (folder / "field.csv").write_text("time,amount\n0.5,1.45\n1,0.94\n2,0.52\n4,0.1\n")
    (path := folder / "study.toml").write_text(f"{STUDY}runs.budget = {runs}")
    return path


def command(folder, *arguments):
    """The seconds that a command takes, and its peak in MB."""
    own, start = os.environ | {"XDG_CACHE_HOME": str(folder / "cache")}, time.perf_counter()
    line = [sys.executable, "-m", "jaxcalib", *map(str, arguments)]
    process = subprocess.Popen(line, env=own, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = status
    assert not status, arguments
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def twice(folder, *arguments, reset=None):
    shutil.rmtree(folder / "cache", ignore_errors=True)
    found = []
    for _ in range(2):
        if reset:
            shutil.rmtree(folder / reset, ignore_errors=True)
        found.append(command(folder, *arguments))
    return [arguments[0], *(seconds(own[0]) for own in found), f"{found[0][1]:.0f} MB"]


def commands(folder, runs):
    study, told = write(folder, runs), folder / "told.csv"
    yield twice(folder, "--help")
    yield twice(folder, "init", folder / "new", reset="new")
    yield twice(folder, "ask", study, "--count", runs // 2, reset="study-results")
    asked = [own for own in Study(study).runs() if own.status == "asked"]
    told.write_text("run,amount\n" + "".join(f"{own.id},1\n" for own in asked))
    yield twice(folder, "tell", study, told)
    for name in "robust", "calibrate", "design":
        row = twice(folder, name, study, reset="study-results")
        yield [f"{name}, {Study(study).counts()['done']} runs", *row[1:]]
    yield twice(folder, "status", study)
    yield twice(folder, "report", study)


def overhead(folder, runs):
    """The seconds for each run: to store it, start it, read its output and store that."""
    study, rates = Study(write(folder, runs)), np.linspace(0.2, 2, runs).tolist()

    def make_all():
        for rate in rates:
            study.store.append([run := Run(inputs={"time": 1, "rate": rate, "heat": 1})])
            record_result(run, workers.submit(study.job(run)).result())
            study.store.save([run])
            assert run.status == "done"

    with (
        study.locked(),
        start_workers(
            study.stop, study.spec.simulator.workers, study.spec.simulator.dask
        ) as workers,
    ):
        return clock(make_all)[1] / runs


if __name__ == "__main__":
    header = [" " * 22, "   first", "    warm", "    peak"]
    for runs in map(int, sys.argv[1:] or [100, 1000]):
        with tempfile.TemporaryDirectory() as name:
            print(f"\nA budget of {runs}: {seconds(overhead(Path(name), runs))} for each run")
            print(columns([header]))
            for row in commands(Path(name), runs):
                print(columns([header, row]).splitlines()[1], flush=True)
