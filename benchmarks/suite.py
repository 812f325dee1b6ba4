"""The cases of `../shared/suite`, and others like them: arguments and exact posteriors.

Only `arguments` needs JAX, so the peers' environment can import this file too.
"""

import hashlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parent.parent
FOLDER, CACHE = ROOT.parent / "shared" / "suite", ROOT / ".benchmark_cache"
if not FOLDER.is_dir():
    raise ModuleNotFoundError(f"The calibration suite is not at {FOLDER}.")
sys.path.append(str(FOLDER))
_cases, _reference = import_module("cases"), import_module("reference")
CASES, LOG, Case, integrate = _cases.CASES, _cases.LOG, _cases.Case, _cases.integrate
gskl, mmtv, exact_draws = _reference.gskl, _reference.mmtv, _reference.exact_draws

# An answer is close under this gsKL; two exact samples differ by up to 0.02.
CLOSE = 0.1
# Moves at each step of tempering, for two references to agree to a gsKL of 0.02. The suite's thin
# curved posteriors need more than the other cases do.
SUITE_MOVES, MOVES = 14, 8


@dataclass(frozen=True)
class ControlledCase(Case):
    """A case in which one run is the simulator at one field point.

    `batch` gives the outputs at all the `points`, flattened point by point.
    """

    controls: dict[str, tuple]  # name -> (low, high) or (low, high, LOG)
    points: np.ndarray  # [n, d]
    run: Callable  # x[d], theta[B, p] -> y[B] or y[B, q]


def arguments(case, y):
    """The `simulator, domain, prior, data` of `jc.calibrate`, for the measurements `y`."""
    import numpyro.distributions as dist

    import jaxcalib as jc

    ranges = case.ranges.items()
    prior = jc.Prior({name: dist.LogUniform(*r[:2]) if LOG in r else r for name, r in ranges})
    if not isinstance(case, ControlledCase):
        data = jc.Observations(None, y)
        return lambda x, theta: case.batch(theta[None])[0], jc.Box({}), prior, data
    logs = [name for name, r in case.controls.items() if LOG in r]
    domain = jc.Box({name: r[:2] for name, r in case.controls.items()}, log=logs)
    n = len(case.points)
    data = jc.Observations(case.points, y if len(y) == n else y.reshape(n, -1))
    return lambda x, theta: case.run(x, theta[None])[0], domain, prior, data


def fingerprint(case, y):
    """A short digest of a problem, so that a changed case does not find an old result."""
    numbers = " ".join(f"{value:.6g}" for value in y)
    return hashlib.sha256(f"{case.ranges} {case.sd} {numbers}".encode()).hexdigest()[:8]


def exact(name, case, seed):
    """Exact posterior draws in unit coordinates, given the measurements of `case.data(seed)`."""
    with np.load(FOLDER / "exact.npz") as stored:
        if f"{name}-{seed}" in stored:
            return stored[f"{name}-{seed}"].astype(float)
    y = case.data(seed)[1]
    path = CACHE / "exact" / f"{name}-{seed}-{fingerprint(case, y)}.npy"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, exact_draws(case, y, seed, moves=SUITE_MOVES if name in CASES else MOVES))
    return np.load(path)
