"""Error against runs on the suite's cases, beside PyVBMC, GPry, ES-MDA and Levenberg-Marquardt.

python -m benchmarks.calibration [spill ...]            error at each budget
python -m benchmarks.calibration --speed spill dosing   a whole calibration's time, beside PyVBMC

The peers' answers are kept in `.benchmark_cache/peers`; delete a file to have it made again.
"""

import argparse
import json
import math
import multiprocessing
import subprocess
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import numpy as np

import jaxcalib as jc
from benchmarks import suite
from benchmarks.timing import HERE, seconds
from jaxcalib._util.text import columns

SEED = 0
BUDGETS, SPEED_BUDGET = (10, 15, 25, 50), 15  # Runs for each parameter.
PEERS = "PyVBMC", "GPry", "GPry, adjusted", "ES-MDA", "Levenberg-Marquardt"
# CPU seconds of a peer's loop on one case, so that all of them take under half an hour.
CAP = 80
LEGEND = f"""\
Cells are gsKL (MMTV), at budgets in runs for each parameter. "Close from" is the runs made at the
least budget from which every answer has a gsKL under {suite.CLOSE}. "Runs" is the number made at
the largest budget, or for Levenberg-Marquardt until it converged. "cap": cut short by the cap of
CPU time. "none": no posterior yet. "singular": the draws have collapsed.
"GPry, adjusted" keeps runs of any density, chooses them singly by its BatchOptimizer, and never
stops early."""


def run_peer(tool, name, budgets, cap, path):
    """Run a tool of `calibration_peers.py`, which writes its report to `path`."""
    python = HERE.parent / ".venv-peers" / "bin" / "python"
    if not python.exists():
        raise SystemExit("The peers are not installed. Run: make peers")
    task = json.dumps([tool, name, SEED, budgets, cap, str(path)])
    done = subprocess.run([python, HERE / "calibration_peers.py", task], capture_output=True)
    if done.returncode:
        raise SystemExit(f"{tool} could not be run on {name}:\n{done.stderr.decode()}")


def peer_report(tool, name, budgets, cap):
    """A peer's answers, from the cache unless a lower cap cut them short."""
    case = suite.CASES[name]
    parts = name, tool.replace(", ", "-"), *budgets, suite.fingerprint(case, case.data(SEED)[1])
    path = suite.CACHE / "peers" / f"{'-'.join(map(str, parts))}.json"
    stored = json.loads(path.read_text()) if path.exists() else None
    if stored is None or (stored["capped"] and stored["cap"] < cap):
        path.parent.mkdir(parents=True, exist_ok=True)
        run_peer(tool, name, budgets, cap, path)
    return json.loads(path.read_text())


def calibrate(name, budget, **options):
    """One calibration by jaxcalib: its runs, draws and times."""
    case, simulating = suite.CASES[name], []
    y, start = case.data(SEED)[1], time.perf_counter()
    simulator, *problem = suite.arguments(case, y)

    def timed(x, theta):
        begun = time.perf_counter()
        outputs = simulator(x, theta)
        simulating.append(time.perf_counter() - begun)
        return outputs

    result = jc.calibrate(jax.random.key(SEED), timed, *problem, case.sd, budget=budget, **options)
    answer = {"runs": len(result.history), "draws": case.unit(result.posterior.pooled)}
    times = {"wall": time.perf_counter() - start, "simulating": sum(simulating)}
    return answer | times | {"stopped": result.stopped}


def distances(name, answer):
    """gsKL and MMTV from the exact posterior. The first is infinite for a singular sample."""
    draws, exact = np.array(answer["draws"]), suite.exact(name, suite.CASES[name], SEED)
    singular = np.linalg.matrix_rank(draws - draws.mean(axis=0)) < draws.shape[1]
    return math.inf if singular else suite.gskl(draws, exact), suite.mmtv(draws, exact)


def row(tool, name, budgets, report):
    """A tool's errors, the runs from which it stays close, and the runs that it made."""
    cells, close, tried = [], None, 0
    for budget in budgets:
        answer = report["answers"].get(str(budget))
        if answer is None and budget > report["runs"]:
            cells.append("cap" if report["capped"] else "error")
            continue
        if answer is None:
            gskl = math.inf
            cells.append("none")
        else:
            gskl, mmtv = distances(name, answer)
            cells.append("singular" if math.isinf(gskl) else f"{gskl:.2g} ({mmtv:.2f})")
        close, tried = (close or answer["runs"]) if gskl < suite.CLOSE else None, budget
    never = f"over {tried}" if tried else "no answer"
    return [tool, *cells, str(close or never), str(report["runs"])]


def errors(name, per_parameter, tools, cap):
    """Print the table of one case."""
    p = suite.CASES[name].p
    budgets = [p * count for count in per_parameter]
    rows, notes = [[f"{name}, p = {p}", *map(str, per_parameter), "close from", "runs"]], []
    for tool in tools:
        if tool == "jaxcalib":
            answers = {str(budget): calibrate(name, budget) for budget in budgets}
            last = answers[str(budgets[-1])]
            report = {"answers": answers, "runs": last["runs"]}
            notes.append(f"jaxcalib stopped: {last['stopped']}")
        else:
            report = peer_report(tool, name, budgets, cap)
        if report.get("error"):
            notes.append(f"{tool} raised {report['error'][:120]}")
        rows.append(row(tool, name, budgets, report))
    print(columns(rows), *notes, "", sep="\n", flush=True)


def first_and_warm(name, budget):
    jax.config.update("jax_enable_compilation_cache", False)
    assert callable(jc.calibrate)  # The first use of this name imports its modules.
    return [calibrate(name, budget, tolerance=0) for _ in range(2)]


def speed(name, per_parameter):
    """Print the times of one case. Each tool has a fresh process, and its imports are not timed."""
    budget = per_parameter * suite.CASES[name].p
    with tempfile.TemporaryDirectory() as folder:
        run_peer("PyVBMC", name, [budget], math.inf, path := Path(folder) / "report.json")
        report = json.loads(path.read_text())
    if report["error"]:
        raise SystemExit(f"PyVBMC raised {report['error']}")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        first, warm = fresh.submit(first_and_warm, name, budget).result()
    peer = report | report["answers"][str(budget)]
    rows = [[name, "runs", "gsKL", "whole", "simulator", "tool alone", "speed-up, whole"]]
    for tool, answer in ("PyVBMC", peer), ("jaxcalib, first", first), ("jaxcalib, warm", warm):
        wall, simulating = answer["wall"], answer["simulating"]
        times = map(seconds, (wall, simulating, wall - simulating))
        gskl, ratio = f"{distances(name, answer)[0]:.2g}", f"{peer['wall'] / wall:.1f}"
        rows.append([tool, str(answer["runs"]), gskl, *times, ratio])
    print(columns(rows), "", sep="\n", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(suite.CASES)}; by default all")
    parser.add_argument("--speed", action="store_true", help="time a whole calibration")
    parser.add_argument("--budgets", nargs="+", type=int, help="runs for each parameter")
    tools = ("jaxcalib", *PEERS)
    parser.add_argument("--tools", nargs="+", choices=tools, default=tools)
    parser.add_argument("--cap", type=float, default=CAP, help="a peer's CPU seconds on a case")
    options = parser.parse_args()
    warnings.simplefilter("ignore", jc.CalibrationWarning)  # Small budgets are meant to fall short.
    if unknown := set(options.cases) - set(suite.CASES):
        parser.error(f"the suite has no case {', '.join(sorted(unknown))}")
    for name in options.cases or suite.CASES:
        if options.speed:
            for count in options.budgets or [SPEED_BUDGET]:
                speed(name, count)
        else:
            errors(name, sorted(options.budgets or BUDGETS), options.tools, options.cap)
    if not options.speed:
        print(LEGEND)


if __name__ == "__main__":
    main()
