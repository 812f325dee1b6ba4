"""See one run through, in its own folder, on whichever machine calls `attend`.

Attending twice is harmless: a run that is still going is waited for, one that has ended is read,
and one that was stopped from outside is made again. So any process may die at any moment.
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
# A program that alone is killed so many times has failed: it most likely runs out of memory.
_KILLS = 3
# A run whose end goes unrecorded so many times meets a fault of the machine.
_RESTARTS = 6
# So much of a log's end is searched for the last words of a failed run.
_LAST_WORDS_BYTES = 600


class Job(NamedTuple):
    """A `command` to run in a `folder`. It ends early if the file `stop` exists.

    Attributes:
        function: Whether the command is only the arguments of `call_function.py`, which each
            machine runs with its own Python.
        files: The texts that the folder starts with, by name.
        copies: The files that are copied into it, by name.
        watched: Files of which the outcome says whether the run wrote them, by name.
        outputs: Read from `output_file`, or if that is not `required`, from what the run prints.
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


class Result(NamedTuple):
    """How a run ended: `"done"` with `outputs`, or `"failed"` or `"timed out"` with a `reason`.

    It is `"refused"` if the simulator is a function that cannot take the study's inputs.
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


def _outputs(job: Job) -> dict[str, float]:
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


def _last_words(folder: Path) -> list[str]:
    for name in ERRORS, LOG:
        lines = map(str.strip, _tail(folder / name, _LAST_WORDS_BYTES).splitlines())
        if said := [line for line in lines if line]:
            return said[-2:]
    return []


def _result(job: Job) -> Result | None:
    """How the last attempt ended, unless it was stopped from outside or nobody saw it end."""
    outcome = locks.read_record(job.folder / OUTCOME)
    status, reason = outcome.get("status"), outcome.get("reason", "")
    if status == "killed" and outcome["kills"] >= _KILLS:
        status, reason = "failed", f"{reason} {_KILLS} times; it may have run out of memory"
    if status not in ("done", "failed", "timed out"):
        return None
    if status == "done":
        try:
            return Result(status, _outputs(job), "", outcome["seconds"])
        except ValueError as error:
            status, reason = "failed", str(error)
    if job.function and reason == f"exited with status {os.EX_CONFIG}":
        return Result("refused", None, _tail(job.folder / ERRORS, 2**16).strip().split("\n")[-1])
    if said := _last_words(job.folder):
        reason += f"; its last output was: {' | '.join(said)}"
    return Result(status, None, reason, outcome["seconds"])


def ended(job: Job) -> Result | None:
    """The run's result if it is final, without waiting or starting anything."""
    result = _result(job)
    if result and result.status in ("failed", "timed out"):
        attempts = locks.read_record(job.folder / OUTCOME).get("attempt", 0)
        return result if attempts > job.retries else None
    return result


def forget(job: Job) -> None:
    """Have `attend` make a run again that has ended."""
    for name in STARTED, OUTCOME:
        (job.folder / name).unlink(missing_ok=True)


def _is_going(job: Job) -> bool:
    """Whether a supervisor is at work on the run. A program that has lost its own is stopped."""
    started = locks.read_record(job.folder / STARTED)
    if "supervisor" not in started or (job.folder / OUTCOME).exists():
        return False
    if not locks.is_here(started):
        return locks.is_beating(job.folder / STARTED)
    if locks.is_running(started["supervisor"], started["time"]):
        return True
    if not locks.is_reused(started["pid"], started["time"]):
        supervisor.stop_family(started["pid"])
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
        while not locks.try_lock(lock) or _is_going(job):
            time.sleep(0.05)
        yield lock.fileno()


def _prepare(job: Job) -> None:
    """Fill the folder for another attempt."""
    last, command = locks.read_record(job.folder / OUTCOME), job.command
    attempt = last.get("attempt", 0) + 1 if _result(job) else last.get("attempt", 1)
    if job.function:
        command = [
            sys.executable,
            "-P",
            str(Path(__file__).with_name("call_function.py")),
            *command,
        ]
    order = {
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
    for name, text in (job.files | {JOB: json.dumps(order)}).items():
        write_whole(job.folder / name, text)


def _drop_copies(job: Job) -> None:
    """Copies that a good run has only read would fill the disk."""
    for name, source in job.copies.items():
        with suppress(FileNotFoundError):
            copy = job.folder / name
            if copy.stat().st_mtime_ns == source.stat().st_mtime_ns:
                copy.unlink()


def attend(job: Job) -> Result | None:
    """The run's result, after running it if need be; `None` if it was asked to stop."""
    for _ in range(job.retries + _KILLS + _RESTARTS):
        with alone(job) as lock:
            if result := ended(job):
                if result.status == "done":
                    _drop_copies(job)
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
