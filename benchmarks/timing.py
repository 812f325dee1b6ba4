"""Time a call here, or one of `peer_tasks.py` in the peers' environment."""

import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

HERE = Path(__file__).parent
PEERS_PYTHON = HERE.parent / ".venv-peers" / "bin" / "python"


class Timed(NamedTuple):
    value: float
    first: float
    warm: float


def clock(fn):
    start = time.perf_counter()
    value = jax.block_until_ready(fn())
    return value, time.perf_counter() - start


def timed(fn, repeats=5):
    """The result, the first call's seconds, and the median of later calls'."""
    value, first = clock(fn)
    return Timed(float(value), first, statistics.median(clock(fn)[1] for _ in range(repeats)))


def peer(task, repeats=3, limit=None, **arrays):
    if not PEERS_PYTHON.exists():
        raise SystemExit("The peers are not installed. Run: make peers")
    with tempfile.TemporaryDirectory() as folder:
        np.savez(inputs := Path(folder) / "inputs.npz", **arrays)
        command = [PEERS_PYTHON, HERE / "peer_tasks.py", task, inputs, str(repeats)]
        output = subprocess.run(
            command, check=True, stdout=subprocess.PIPE, text=True, timeout=limit
        ).stdout
    return Timed(*json.loads(output.splitlines()[-1]))


def seconds(value):
    return f"{value:.3g} s" if value >= 1 else f"{1e3 * value:.3g} ms"
