"""A study of series: a whole calibration of 1,500 measurements, and the store's speed.

python -m benchmarks.series

A first call has an empty cache of compiled functions. The simulator is a NumPy function.
"""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks.commands import twice
from benchmarks.timing import clock, seconds
from jaxcalib._util.text import columns
from jaxcalib.loop.store import Run
from jaxcalib.study.study import Study
from jaxcalib.tables.series import SeriesSource, read_series

MODEL = """
import numpy as np

def f(a, b, c, d, e):
    t = np.linspace(0, 10, 3001)
    u = a * np.exp(-b * t) + c * np.sin(d * t / 3) + e * t / 10
    return {"time": t, "u": u, "v": e * (1 - np.exp(-d * t)) + b * t / 5, "w": a * t / (c + t)}
"""
STUDY = """
parameters = { a = [1, 3], b = [0.2, 2], c = [0.5, 2], d = [0.5, 2], e = [1, 5] }
simulator = { python = "model:f", series = { axis = "time" } }
field.file = "field.csv"
"""


def write(folder, names, noise):
    exec(MODEL, model := {})
    truth, step = model["f"](2, 0.7, 1.2, 1.1, 3), 2 * len(names)
    table = np.column_stack([truth[name][1::step] for name in ["time", *names]])
    table[:, 1:] += 0.05 * np.random.default_rng(0).normal(size=table[:, 1:].shape)
    np.savetxt(folder / "field.csv", table, delimiter=",", header=",".join(["time", *names]))
    (folder / "model.py").write_text(MODEL)
    (path := folder / "study.toml").write_text(f"{STUDY}field.noise_sd = {noise}")
    return path


def storing(folder, runs=100, series=20, steps=10_000):
    """Each run's table is read from text, stored, and read from the store."""
    t, path = np.linspace(0, 10, steps), folder / "out.csv"
    table = np.column_stack([t, *(np.exp(-t / 5) * np.sin(t + i) for i in range(series))])
    np.savetxt(
        path, table, "%.8e", ",", header=",".join(["time", *map("h{}".format, range(series))])
    )
    study, source = Study(write(folder, "u", 1)), SeriesSource("out.csv", "time")
    with study.locked():
        tables, reading = clock(lambda: [read_series(path, "out", source) for _ in range(runs)])
        study.store.append(made := [Run(status="done", series=[each]) for each in tables])
        saving = clock(lambda: [study.store.save([run]) for run in made])[1]
        loading = clock(lambda: [study.store.series(run) for run in study.store.runs()])[1]
    print(
        f"{runs} runs of {series} series by {steps:,} steps: {seconds(reading)} to read the text, "
        f"{seconds(saving)} to store, {seconds(loading)} to load; "
        f"{study.store.path.stat().st_size >> 20} MB, and as text "
        f"{runs * path.stat().st_size >> 20} MB"
    )


if __name__ == "__main__":
    rows = [["series, noise_sd", "first", "warm", "peak", "runs"]]
    for names in "u", "uvw":
        for noise in 0.05, '"unknown"':
            with tempfile.TemporaryDirectory() as name:
                study = write(Path(name), names, noise)
                times = twice(Path(name), "calibrate", study, reset="study-results")[1:]
                rows.append([f"{len(names)}, {noise}", *times, str(Study(study).counts()["done"])])
    print(columns(rows))
    with tempfile.TemporaryDirectory() as name:
        storing(Path(name))
