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
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from jaxcalib.simulators import locks, supervisor
from jaxcalib.simulators.outputs import parse_outputs
from jaxcalib.simulators.supervisor import ERRORS, JOB, LOG, OUTCOME, STARTED, write_whole

MAX_OUTPUT_BYTES = 4 * 2**20
# A program that is killed this often, while its supervisor is not, probably runs out of memory.
_MAX_KILLS = 3
# If a run ends this often without recording its outcome, the machine is at fault.
_MAX_RESTARTS = 6
# A failure's reason quotes the log's last two lines, from within this many bytes of its end.
_EXCERPT_BYTES = 600


class Job(NamedTuple):
    """A `command` to run in a `folder`. It ends early if the file `stop` exists.

    Attributes:
        function: Whether the simulator is a Python function. `command` then holds only the
            arguments of `call_function.py`, which each machine runs with its own Python.
        files: The text of each file to create in the folder, by name.
        copies: The source of each file to copy into the folder, by name.
        watched: Paths by name. The outcome records which of them the run wrote to.
        required: Whether `output_file` must be written. If not, the printed output will do.
    """

    folder: Path
    command: list[str]
    function: bool
    files: dict[str, str]
    copies: dict[str, Path]
    watched: dict[str, str]
    inputs: list[str]
    outputs: list[str]
    output_file: str
    required: bool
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


def _tail(path: Path, size: int) -> str:
    """The last whole lines within `size` bytes, after an ellipsis if there were others."""
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        start = file.seek(max(0, path.stat().st_size - size))
        text = file.read().decode("utf-8-sig", "replace")
    return "…\n" + text.partition("\n")[2] if start else text


def _read_outputs(job: Job) -> dict[str, float]:
    path = job.folder / job.output_file
    if not path.is_file():
        if job.required:
            raise ValueError(f"ended without writing {job.output_file}")
        path = job.folder / LOG
    elif path.stat().st_size > MAX_OUTPUT_BYTES:
        raise ValueError(
            f"wrote more than the limit of {MAX_OUTPUT_BYTES >> 20} MB to {path.name}. Have it "
            "write the outputs to a file of their own"
        )
    return parse_outputs(_tail(path, MAX_OUTPUT_BYTES), job.outputs, job.inputs)


def _last_lines(folder: Path) -> list[str]:
    for name in ERRORS, LOG:
        text = _tail(folder / name, _EXCERPT_BYTES)
        if lines := [line.strip() for line in text.splitlines() if line.strip()]:
            return lines[-2:]
    return []


def _last_attempt(job: Job) -> JobResult | None:
    """The result of the last attempt; `None` if it was interrupted or has recorded no outcome."""
    outcome = locks.read_record(job.folder / OUTCOME)
    status, reason = outcome.get("status"), outcome.get("reason", "")
    if status == "killed" and outcome["kills"] >= _MAX_KILLS:
        status, reason = "failed", f"{reason} {_MAX_KILLS} times; it may have run out of memory"
    if status not in ("done", "failed", "timed out"):
        return None
    if status == "done":
        try:
            return JobResult(status, _read_outputs(job), "", outcome["seconds"])
        except ValueError as error:
            status, reason = "failed", str(error)
    if job.function and reason == f"exited with status {os.EX_CONFIG}":
        return JobResult("refused", None, _tail(job.folder / ERRORS, 2**16).strip().split("\n")[-1])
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
    if job.function:
        script = Path(__file__).with_name("call_function.py")
        command = [sys.executable, "-P", str(script), *command]
    instructions = {
        "command": command,
        "timeout": job.timeout,
        "stop": str(job.stop),
        "watched": job.watched,
        "attempt": attempt,
        "kills": last.get("kills", 0),
    }
    forget(job)
    for name in job.output_file, *job.copies:
        (job.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (job.folder / name).unlink(missing_ok=True)
    for name, source in job.copies.items():
        with suppress(FileNotFoundError):
            shutil.copy2(source, job.folder / name)
    for name, text in (job.files | {JOB: json.dumps(instructions)}).items():
        write_whole(job.folder / name, text)


def _delete_unchanged_copies(job: Job) -> None:
    """Delete the copied files that the run has not changed, to save disk space."""
    for name, source in job.copies.items():
        with suppress(FileNotFoundError):
            copy = job.folder / name
            if copy.stat().st_mtime_ns == source.stat().st_mtime_ns:
                copy.unlink()


def attend(job: Job) -> JobResult | None:
    """The run's result, after running it if need be; `None` if it was asked to stop."""
    for _ in range(job.retries + _MAX_KILLS + _MAX_RESTARTS):
        with alone(job) as lock:
            if result := ended(job):
                if result.status == "done":
                    _delete_unchanged_copies(job)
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
