"""See one run through, in its own folder, on whichever machine calls `attend`.

Attending twice is harmless: a run that is still going is waited for, and one that has ended is
read. So a driver or a worker may die at any moment.
"""

import fcntl
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from jaxcalib.simulators import supervisor
from jaxcalib.simulators.outputs import parse_outputs
from jaxcalib.simulators.supervisor import ERRORS, JOB, LOG, OUTCOME, STARTED, write_whole

_MOST_OUTPUT_BYTES = 2**22


class Job(NamedTuple):
    """A `command` to run in a `folder` that holds `files`. It ends early if the file `stop` exists.

    Its `outputs` are read from `output_file`, or if that is not `required`, from what it prints.
    """

    folder: Path
    command: list[str]
    files: dict[str, str]
    outputs: list[str]
    output_file: str
    required: bool
    timeout: float | None
    retries: int
    stop: Path


class Result(NamedTuple):
    """How a run ended: `"done"` with `outputs`, or `"failed"` or `"timed out"` with a `reason`."""

    status: str
    outputs: dict[str, float] | None = None
    reason: str = ""
    seconds: float | None = None


def _tail(path: Path, size: int) -> str:
    with path.open("rb") as file:
        start = file.seek(max(0, path.stat().st_size - size))
        return file.read().decode("utf-8-sig", "replace").split("\n", bool(start))[-1]


def _outputs(job: Job) -> dict[str, float]:
    path = job.folder / job.output_file
    if not path.is_file() and job.required:
        raise ValueError(f"ended without writing {job.output_file}")
    if path.is_file() and path.stat().st_size > _MOST_OUTPUT_BYTES:
        raise ValueError(
            f"wrote more than the limit of {_MOST_OUTPUT_BYTES >> 20} MB to {path.name}"
        )
    text = _tail(path if path.is_file() else job.folder / LOG, _MOST_OUTPUT_BYTES)
    return parse_outputs(text, job.outputs)


def _found(job: Job) -> tuple[Result | None, int]:
    """What the folder says of the run, and how many attempts at it have ended."""
    try:
        outcome = json.loads((job.folder / OUTCOME).read_text("utf-8"))
    except (FileNotFoundError, ValueError):
        # Nobody saw it end. A JSON object shows by itself that it is whole; a number does not.
        with suppress(OSError, ValueError):
            if isinstance(json.loads((job.folder / job.output_file).read_bytes()), dict):
                return Result("done", _outputs(job)), 1
        return None, 0
    status, reason = outcome["status"], outcome["reason"]
    if status == "stopped":
        return None, outcome["attempt"] - 1
    if status == "done":
        try:
            return Result(status, _outputs(job), "", outcome["seconds"]), outcome["attempt"]
        except ValueError as error:
            status, reason = "failed", str(error)
    logs = (_tail(job.folder / name, 600).split("\n") for name in (ERRORS, LOG))
    said = next(filter(None, ([line.strip() for line in log if line.strip()] for log in logs)), [])
    reason += f"; its last output was: {' | '.join(said[-2:])}" * bool(said)
    return Result(status, None, reason, outcome["seconds"]), outcome["attempt"]


def _stop_orphan(job: Job) -> None:
    """Stop a program that is overdue although, or because, its supervisor is gone."""
    with suppress(FileNotFoundError, ValueError):
        started = json.loads((job.folder / STARTED).read_text("utf-8"))
        written = (job.folder / STARTED).stat().st_mtime
        due = min(started["deadline"], job.stop.stat().st_mtime if job.stop.exists() else 1e18)
        if time.time() > due + 3 and started["host"] == os.uname().nodename:
            with suppress(psutil.NoSuchProcess):
                # A process that began later has only been given the same number.
                if psutil.Process(started["pid"]).create_time() > written + 2:
                    return
            supervisor.kill_family(started["pid"])


@contextmanager
def alone(job: Job) -> Iterator[int]:
    """Hold the folder's lock, once no process of an earlier attempt is alive."""
    job.folder.mkdir(parents=True, exist_ok=True)
    with (job.folder / ".lock").open("w") as lock:
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if (job.folder / OUTCOME).exists() and _found(job)[0]:
                    break  # What holds the lock is only a daemon that the run left behind.
                _stop_orphan(job)
                time.sleep(0.05)
        yield lock.fileno()


def attend(job: Job) -> Result | None:
    """The run's result, after running it if need be; `None` if it was asked to stop."""
    for _ in range(job.retries + 4):
        with alone(job) as lock:
            result, attempts = _found(job)
            if result and (result.status == "done" or attempts > job.retries):
                return result
            if job.stop.exists():
                return None
            for stale in job.output_file, STARTED, OUTCOME:
                (job.folder / stale).unlink(missing_ok=True)
            order = {"command": job.command, "timeout": job.timeout, "stop": str(job.stop)}
            files = job.files | {JOB: json.dumps(order | {"attempt": attempts + 1})}
            for name, text in files.items():
                write_whole(job.folder / name, text)
            command = [sys.executable, "-P", supervisor.__file__, str(lock)]
            subprocess.run(command, cwd=job.folder, pass_fds=[lock], start_new_session=True)
    raise OSError(f"The run in {job.folder} cannot record how it ends. Is the disk full?")


def ended(job: Job) -> Result | None:
    """The result of a run that was seen to end well, without waiting or starting anything."""
    result = _found(job)[0] if (job.folder / OUTCOME).exists() else None
    return result if result and (result.status == "done" or not job.retries) else None
