"""Watch over one run, in a process of its own, so that the run outlives whoever started it.

This file is run as a script, in the run's folder, and so imports nothing of jaxcalib. It reads
`job.json`, starts the program, stops it at its time-out or on request, and leaves `outcome.json`.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

JOB, STARTED, OUTCOME, LOG, ERRORS = (
    "job.json",
    "started.json",
    "outcome.json",
    "run.log",
    "errors.log",
)


def write_whole(path: Path, text: str) -> None:
    """Replace the file only once the new text is complete."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_bytes(text.encode("utf-8", "surrogateescape"))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def kill_family(pid: int) -> None:
    """Stop a run's process group, and any descendants that have left it."""
    import psutil  # Only runs that must be stopped pay for this import.

    with suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
    _kill_group(pid)


def _kill_group(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def _watch(job: dict, lock: int) -> tuple[str, str]:
    """Run the program, and give its status and the reason for it."""
    with Path(LOG).open("wb") as log, Path(ERRORS).open("wb") as errors:
        try:
            # The program holds the folder's lock too, so that nobody starts it twice.
            program = subprocess.Popen(
                job["command"],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=errors,
                pass_fds=[lock],
                start_new_session=True,
            )
        except OSError as error:
            return "failed", f"could not start: {error}"
    deadline, stopping = time.time() + (job["timeout"] or 1e18), threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    record = {"pid": program.pid, "host": os.uname().nodename, "deadline": deadline}
    write_whole(Path(STARTED), json.dumps(record))
    (waiter := threading.Thread(target=program.wait)).start()
    while waiter.join(0.1) or waiter.is_alive():  # type: ignore[func-returns-value]
        if stopping.is_set() or Path(job["stop"]).exists() or time.time() > deadline:
            kill_family(program.pid)
            waiter.join()
            if time.time() > deadline:
                return "timed out", f"was stopped after {job['timeout']:g} s"
            return "stopped", ""
    _kill_group(program.pid)
    if program.returncode < 0:
        return "failed", f"was ended by a signal: {signal.strsignal(-program.returncode)}"
    return (
        ("failed", f"exited with status {program.returncode}")
        if program.returncode
        else ("done", "")
    )


if __name__ == "__main__":
    job, start = json.loads(Path(JOB).read_text("utf-8")), time.monotonic()
    status, reason = _watch(job, int(sys.argv[1]))
    outcome = {"status": status, "reason": reason, "seconds": time.monotonic() - start}
    write_whole(Path(OUTCOME), json.dumps(outcome | {"attempt": job["attempt"]}))
