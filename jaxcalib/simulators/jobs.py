"""Carry out one simulator run in a folder of its own, on whichever machine calls `attend`.

All of a run's state is in its folder, so any process may die at any moment. A second call waits
for a run that is in progress, reads one that has ended, and restarts one that was interrupted.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from jaxcalib.loop.series import SeriesTable
from jaxcalib.simulators import copies, locks, supervisor
from jaxcalib.simulators.results import ResultFiles, tail
from jaxcalib.simulators.supervisor import ERRORS, JOB, LOG, OUTCOME, STARTED, write_whole

# A program that is killed this often, while its supervisor is not, probably runs out of memory.
_MAX_KILLS = 3
# If a run ends this often without recording its outcome, the machine is at fault.
_MAX_RESTARTS = 6
# A failure's reason quotes the log's last two lines, from within this many bytes of its end.
_EXCERPT_BYTES = 600


class Job(NamedTuple):
    """A `command` to run in a `folder`. It ends early if the file `stop` exists.

    Attributes:
        command: For a Python function, only the arguments of `call_function.py`, which each
            machine runs with its own Python.
        inputs: The run's inputs, as the store has them.
        files: The text of each file to create in the folder, by name; some are `executable`.
        copies: The source of each file to copy into the folder, by name.
        watched: Paths by name. The outcome records which of them the run wrote to.
    """

    folder: Path
    command: list[str]
    inputs: dict[str, Any]
    files: dict[str, str]
    executable: list[str]
    copies: dict[str, Path]
    watched: dict[str, str]
    results: ResultFiles
    timeout: float | None
    retries: int
    stop: Path


class JobResult(NamedTuple):
    """How a run ended: `"done"` with `outputs`, or `"failed"` or `"timed out"` with a `reason`.

    The status is `"refused"` if the simulator is a function that cannot take the study's inputs.
    """

    status: str
    outputs: dict[str, float] | None = None
    reason: str = ""
    seconds: float | None = None
    series: Sequence[SeriesTable] = ()


def _last_lines(folder: Path) -> list[str]:
    for name in ERRORS, LOG:
        text = tail(folder / name, _EXCERPT_BYTES)
        if lines := [line.strip() for line in text.splitlines() if line.strip(" …")]:
            return lines[-2:]
    return []


def _last_attempt(job: Job) -> JobResult | None:
    """The result of the last attempt; `None` if it was interrupted or has recorded no outcome."""
    outcome = locks.read_record(job.folder / OUTCOME)
    status, reason = outcome.get("status"), outcome.get("reason", "")
    if status == "killed" and outcome["kills"] >= _MAX_KILLS:
        status, reason = "failed", f"{reason} {_MAX_KILLS} times; it may have run out of memory"
    if status not in ("done", "failed", "timed out") or outcome.get("pruned"):
        return None
    if status == "done":
        try:
            outputs, series = job.results.read(job.folder)
            return JobResult(status, outputs, "", outcome["seconds"], series)
        except ValueError as error:
            status, reason = "failed", str(error)
    if job.results.function and reason == f"exited with status {os.EX_CONFIG}":
        return JobResult("refused", None, tail(job.folder / ERRORS, 2**16).strip().split("\n")[-1])
    if lines := _last_lines(job.folder):
        reason += f"; its last output was: {' | '.join(lines)}"
    return JobResult(status, None, reason, outcome["seconds"])


def ended(job: Job) -> JobResult | None:
    """The run's result, unless it is unfinished or has retries left. This starts nothing."""
    result = _last_attempt(job)
    if result and result.status in ("failed", "timed out"):
        attempts = locks.read_record(job.folder / OUTCOME).get("attempt", 0)
        return result if attempts > job.retries else None
    return result


def forget(job: Job) -> None:
    """Delete a run's outcome, so that `attend` starts it again."""
    for name in STARTED, OUTCOME:
        (job.folder / name).unlink(missing_ok=True)


def _is_in_progress(job: Job) -> bool:
    """Whether the run has a live supervisor. A program whose supervisor has died is stopped."""
    started = locks.read_record(job.folder / STARTED)
    if "supervisor" not in started or (job.folder / OUTCOME).exists():
        return False
    if not locks.is_local(started):
        return locks.has_heartbeat(job.folder / STARTED)
    if locks.is_running(started["supervisor"], started["time"]):
        return True
    if not locks.is_reused(started["pid"], started["time"]):
        supervisor.stop_process_tree(started["pid"])
    return False


@contextmanager
def alone(job: Job) -> Iterator[int]:
    """Hold the folder's lock, once no process of an earlier attempt is alive."""
    if not job.stop.parent.is_dir():
        raise OSError(
            f"{os.uname().nodename} cannot see {job.stop.parent}. Every worker must see the "
            "study's folder, at the same path."
        )
    job.folder.mkdir(parents=True, exist_ok=True)
    with (job.folder / ".lock").open("w") as lock:
        while not locks.try_lock(lock) or _is_in_progress(job):
            time.sleep(0.05)
        yield lock.fileno()


def _prepare(job: Job) -> None:
    """Set up the folder for the next attempt. An interrupted attempt is not counted."""
    last, command = locks.read_record(job.folder / OUTCOME), job.command
    attempt = last.get("attempt", 0) + 1 if _last_attempt(job) else last.get("attempt", 1)
    if job.results.function:
        script = Path(__file__).with_name("call_function.py")
        command = [sys.executable, "-P", str(script), *command]
    instructions = {
        "command": command,
        "inputs": job.inputs,
        "timeout": job.timeout,
        "stop": str(job.stop),
        "watched": job.watched,
        "attempt": attempt,
        "kills": last.get("kills", 0),
    }
    forget(job)
    for name in job.results.files | set(job.files):
        (job.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (job.folder / name).unlink(missing_ok=True)
    copies.place(job.copies, job.folder, job.stop.parent)
    for name, text in (job.files | {JOB: json.dumps(instructions)}).items():
        write_whole(job.folder / name, text)
    for name in job.executable:
        (job.folder / name).chmod(0o755)


def prune(folder: Path) -> None:
    """Delete a stored run's files, but for the small record of what it was and how it ended."""
    outcome = locks.read_record(folder / OUTCOME)
    if outcome and not outcome.get("pruned"):
        write_whole(folder / OUTCOME, json.dumps(outcome | {"pruned": True}))
        for path in folder.iterdir():
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path, ignore_errors=True)
            elif path.name not in (JOB, OUTCOME, ".lock"):
                path.unlink(missing_ok=True)


def attend(job: Job) -> JobResult | None:
    """The run's result, after running it if need be; `None` if it was asked to stop."""
    for _ in range(job.retries + _MAX_KILLS + _MAX_RESTARTS):
        with alone(job) as lock:
            if result := ended(job):
                copies.take_back(job.copies, job.folder, job.stop.parent)
                return result
            if job.stop.exists():
                return None
            _prepare(job)
            command = [sys.executable, "-P", supervisor.__file__]
            subprocess.run(command, cwd=job.folder, pass_fds=[lock], start_new_session=True)
    raise OSError(
        f"The run in {job.folder} cannot record how it ends. Is the disk full, or does something "
        "keep stopping it?"
    )
