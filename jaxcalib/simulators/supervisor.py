"""Supervise one run from a separate process, so that the run survives the command that began it.

This file is run as a script, and so imports nothing of jaxcalib. It reads `job.json` in the run's
folder, starts the program, stops it at its time-out or on request, and writes `outcome.json`.
"""

import json
import math
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

lazy import psutil

JOB, STARTED, OUTCOME = "job.json", "started.json", "outcome.json"
LOG, ERRORS = "run.log", "errors.log"
# Seconds between the touches of a file that show other machines that its owner is alive.
HEARTBEAT = 2.0
# Seconds between TERM and KILL, in which a wrapper can return a licence or cancel its jobs.
_GRACE = 5.0
# A scheduler signals a job's processes one by one, so the program may exit before the supervisor
# is signalled. Wait for that signal for this share of the run's time, within these seconds.
_PAUSE_SHARE, _SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 0.03, 1.0
# These interrupt a run from outside. Others, such as a segmentation fault, mean that it failed.
_STOP_SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGHUP
_PR_SET_CHILD_SUBREAPER = 36


def write_whole(path: Path, text: str) -> None:
    """Write the file so that a reader sees its old text or its new text, never a part."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_bytes(text.encode("utf-8", "surrogateescape"))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def stop_process_tree(session: int, supervisor: int | None = None) -> None:
    """Send TERM, later KILL, to a session and to all that descends from it or the `supervisor`."""
    known: set[psutil.Process] = set()

    def living() -> list[psutil.Process]:
        for pid in psutil.pids():
            with suppress(psutil.Error, OSError):
                if pid == supervisor or os.getsid(pid) == session:
                    parent = psutil.Process(pid)
                    known.update([parent, *parent.children(recursive=True)])
        alive = []
        for process in known:
            with suppress(psutil.Error):
                if process.pid != supervisor and process.status() != psutil.STATUS_ZOMBIE:
                    alive.append(process)
        return alive

    def send(number: int, processes: list[psutil.Process]) -> None:
        # Parents come first, so that a wrapper gets the signal before it sees its child exit.
        for process in sorted(processes, key=lambda process: process.pid):
            with suppress(psutil.Error):
                process.send_signal(number)

    send(signal.SIGTERM, living())
    start = time.monotonic()
    while (survivors := living()) and (waited := time.monotonic() - start) < 2 * _GRACE:
        if waited > _GRACE:
            send(signal.SIGKILL, survivors)
        time.sleep(0.05)


def _adopt_orphans() -> None:
    """On Linux, become the parent of orphaned descendants, so that they too can be stopped."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _exit_status(code: int) -> tuple[str, str]:
    """The status and reason for an exit code. A shell reports a signal as 128 plus its number."""
    number = -code if code < 0 else code - 128
    if number in (*_STOP_SIGNALS, signal.SIGKILL):
        return "killed", f"was ended by {signal.Signals(number).name}"
    if code < 0:
        return "failed", f"was ended by a signal: {signal.strsignal(number)}"
    return ("failed", f"exited with status {code}") if code else ("done", "")


def _watch(job: dict[str, Any], folder: Path, log: IO[bytes], errors: IO[bytes]) -> tuple[str, str]:
    """Run the program, and give its status and the reason for it."""
    signals: list[int] = []
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda number, _: signals.append(number))
    _adopt_orphans()
    try:
        program = subprocess.Popen(
            job["command"],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=errors,
            start_new_session=True,
        )
    except OSError as error:
        return "failed", f"could not start: {error}"
    start, last_beat = time.monotonic(), -math.inf
    owner = {"pid": program.pid, "supervisor": os.getpid(), "host": os.uname().nodename}
    started = json.dumps(owner | {"time": time.time()})
    waiter = threading.Thread(target=program.wait)
    waiter.start()
    while True:
        if time.monotonic() > last_beat + HEARTBEAT:
            last_beat = time.monotonic()
            with suppress(OSError):
                write_whole(folder / STARTED, started)
        waiter.join(0.1)
        if not waiter.is_alive():
            break
        overdue = time.monotonic() - start > (job["timeout"] or math.inf)
        if overdue or signals or Path(job["stop"]).exists():
            stop_process_tree(program.pid, supervisor=os.getpid())
            if overdue:
                return "timed out", f"was stopped after {job['timeout']:g} s"
            return "stopped", ""
    pause = max(_PAUSE_SHARE * (time.monotonic() - start), _SHORTEST_PAUSE)
    time.sleep(min(pause, _LONGEST_PAUSE))
    status, reason = ("stopped", "") if signals else _exit_status(program.returncode)
    if status in ("stopped", "killed"):
        stop_process_tree(program.pid, supervisor=os.getpid())
    # Kill only the process group: a daemon that left it, like a licence server, may serve others.
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(program.pid, signal.SIGKILL)
    return status, reason


def _mtimes(paths: dict[str, str]) -> dict[str, int | None]:
    """When each file was last written; `None` if it is absent."""
    times: dict[str, int | None] = dict.fromkeys(paths)
    for name, path in paths.items():
        with suppress(OSError, ValueError):
            times[name] = Path(path).stat().st_mtime_ns
    return times


def main() -> None:
    """Carry out the run in the working directory."""
    folder = Path.cwd()
    job, start = json.loads((folder / JOB).read_text("utf-8")), time.monotonic()
    before = _mtimes(job["watched"])
    with (folder / LOG).open("w+b") as log, (folder / ERRORS).open("w+b") as errors:
        status, reason = _watch(job, folder, log, errors)
        # A program that tidies up may have deleted its logs, or its whole folder.
        folder.mkdir(exist_ok=True)
        for name, file in (LOG, log), (ERRORS, errors):
            if not (folder / name).exists():
                file.seek(0)
                with (folder / name).open("wb") as restored:
                    shutil.copyfileobj(file, restored)
    after = _mtimes(job["watched"])
    outcome = {
        "status": status,
        "reason": reason,
        "seconds": time.monotonic() - start,
        "attempt": job["attempt"],
        "kills": job["kills"] + (status == "killed"),
        "wrote": {name: None if mtime == before[name] else mtime for name, mtime in after.items()},
    }
    write_whole(folder / OUTCOME, json.dumps(outcome))


if __name__ == "__main__":
    main()
