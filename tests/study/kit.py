"""A small study around a shell program, and ways to run commands on it."""

import csv
import json
import multiprocessing
import time
from pathlib import Path

import numpy as np
import psutil
from typer.testing import CliRunner

from jaxcalib.cli import app
from jaxcalib.loop.store import Run
from jaxcalib.study.study import Study

STUDY = """
[controls]
time = [0, 5]

[parameters]
rate = [0.2, 2]

[simulator]
command = ["sh", "model.sh", "{{time}}", "{{rate}}", "{{output}}", "{{study}}"]
outputs = ["amount"]
{simulator}

[runs]
budget = {budget}
tolerance = 0

[field]
file = "field.csv"
noise_sd = 0.1
"""
PROGRAM = """
echo "start $1 $2" >> "$4/calls"
{before}
amount=$(awk -v t="$1" -v r="$2" 'BEGIN {{ printf "%.12f", 2 * exp(-t * r) }}')
printf '{{"amount": %s}}' "$amount" > "$3"
echo "end $1 $2" >> "$4/calls"
"""
# A fifth of the runs go wrong, the same ones each time, by two late decimals of the rate.
FAULTS = """
case $(printf %.10f "$2" | tail -c 2) in
  0[0-6]) echo "solver diverged" >&2; echo '{"amount": 9}' > "$3"; exit 3;;
  1[0-5]) sleep 987 & wait;;
  2[0-6]) echo '{"amount": NaN}' > "$3"; exit 0;;
esac
"""
TIMES, AMOUNTS = np.array([0.5, 1, 2, 4]), np.array([1.45, 0.94, 0.52, 0.10])


def write(folder, budget=20, simulator="workers = 1", before=""):
    (folder / "model.sh").write_text(PROGRAM.format(before=before))
    rows = "".join(f"{t},{y}\n" for t, y in zip(TIMES, AMOUNTS, strict=True))
    (folder / "field.csv").write_text("time,amount\n" + rows)
    (path := folder / "study.toml").write_text(STUDY.format(budget=budget, simulator=simulator))
    return path


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def _with_simulator(folder, line, **options):
    study = write(folder, **options)
    edit(
        study,
        next(own for own in STUDY.format(budget=0, simulator="").splitlines() if "command" in own),
        line,
    )
    return study


def with_command(folder, *command, **options):
    return _with_simulator(folder, f"command = {json.dumps(command)}", **options)


def with_function(folder, source, **options):
    (folder / "model.py").write_text(source)
    return _with_simulator(folder, 'python = "model:f"', **options)


def store_run(study, inputs, status="pending"):
    run = Run(kind="targeted", purpose="posterior", inputs=inputs, status=status)
    study.store.append([run])
    return run


def fields(runs):
    """What a store keeps of the runs, to compare."""
    names = "id", "kind", "inputs", "status", "outputs", "error", "seconds"
    return [[getattr(run, name) for name in names] for run in runs]


def add_job(path, rate=1.0):
    """Store a run, and give its job."""
    with (study := Study(path)).locked():
        inputs = {"time": 1.0, "rate": rate} | study.spec.fixed
        return study.job(store_run(study, inputs))


def run(*arguments, status=0):
    """What a command prints with --json, or its error."""
    done = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert done.exit_code == status, done.output
    return json.loads(done.stdout)["error"] if status else json.loads(done.stdout)


def background(*arguments):
    """A command in a process of its own, forked from one that has paid for the imports."""
    context = multiprocessing.get_context("forkserver")
    # Not BlackJAX, whose import starts JAX's threads; these do not survive a fork.
    context.set_forkserver_preload(["jax", "matplotlib.figure", "scipy.stats", "numpyro", __name__])
    (process := context.Process(target=_command, args=arguments)).start()
    return process


def _command(*arguments):
    app(list(map(str, arguments)))


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def calls(folder, kind):
    """The inputs of every start, or every good end, of the program."""
    lines = (folder / "calls").read_text().splitlines() if (folder / "calls").exists() else []
    return [tuple(map(float, line.split()[1:])) for line in lines if line.startswith(kind)]


def alive(folder):
    """The processes that work in a run's folder."""
    found = psutil.process_iter(["cwd", "name"])
    inside = str(folder / "study-results" / "runs")
    return [p for p in found if (p.info["cwd"] or "").startswith(inside)]


def table(path):
    return list(csv.DictReader(Path(path).read_text("utf-8-sig").splitlines()))


def assert_sound(found):
    """The posterior is the exact one, by quadrature."""
    rates = np.linspace(0.2, 2, 2001)
    mass = np.exp(-0.5 * (((2 * np.exp(-np.outer(rates, TIMES)) - AMOUNTS) / 0.1) ** 2).sum(axis=1))
    mean = mass @ rates / mass.sum()
    sd = np.sqrt(mass @ (rates - mean) ** 2 / mass.sum())
    own = found["parameters"]["rate"]
    assert abs(own["mean"] - mean) < 0.15 * sd and abs(own["sd"] / sd - 1) < 0.1
