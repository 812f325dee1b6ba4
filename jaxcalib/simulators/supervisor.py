"""Watch over one run, in a process of its own, so that the run outlives whoever started it.

This file is run as a script, and so imports nothing of jaxcalib. It reads `job.json` in the run's
folder, starts the program, stops it at its time-out or on request, and leaves `outcome.json`.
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

JOB, STARTED, OUTCOME = "job.json", "started.json", "outcome.json"
LOG, ERRORS = "run.log", "errors.log"
# A file is touched every so many seconds, to show other machines that its owner is alive.
HEARTBEAT = 2.0
# Seconds between TERM and KILL, in which a wrapper can return a licence or cancel its jobs.
_GRACE = 5.0
# A scheduler signals a job's processes one by one, and the program may react before our turn
# comes. So its end is believed after a pause: a share of its time, within these seconds.
_PAUSE_SHARE, _SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 0.03, 1.0
# These come from outside, where others, such as a segmentation fault, come from the run itself.
_STOP_SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGHUP
_PR_SET_CHILD_SUBREAPER = 36


def write_whole(path: Path, text: str) -> None:
    """Replace the file only once the new text is complete."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_bytes(text.encode("utf-8", "surrogateescape"))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def stop_family(session: int, guardian: int | None = None) -> None:
    """Send TERM, and later KILL, to a session's processes, their descendants and a guardian's."""
    import psutil  # Only runs that must be stopped pay for this import.

    known: set[psutil.Process] = set()

    def living() -> list[psutil.Process]:
        for pid in psutil.pids():
            with suppress(psutil.Error, OSError):
                if pid == guardian or os.getsid(pid) == session:
                    known.update([own := psutil.Process(pid)], own.children(recursive=True))
        alive = []
        for process in known:
            with suppress(psutil.Error):
                if process.pid != guardian and process.status() != psutil.STATUS_ZOMBIE:
                    alive.append(process)
        return alive

    def send(number: int, processes: list[psutil.Process]) -> None:
        # Parents come first, so that a wrapper hears of it before it sees its child end.
        for process in sorted(processes, key=lambda own: own.pid):
            with suppress(psutil.Error):
                process.send_signal(number)

    send(signal.SIGTERM, living())
    start = time.monotonic()
    while (left := living()) and (waited := time.monotonic() - start) < 2 * _GRACE:
        if waited > _GRACE:
            send(signal.SIGKILL, left)
        time.sleep(0.05)


def _adopt_orphans() -> None:
    """Have Linux hand us the descendants whose parents end, so that none can slip away."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _ending(code: int) -> tuple[str, str]:
    """The status and its reason. A shell reports its child's signal as 128 and the number."""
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
    start, beat = time.monotonic(), -math.inf
    owner = {"pid": program.pid, "supervisor": os.getpid(), "host": os.uname().nodename}
    started = json.dumps(owner | {"time": time.time()})
    (waiter := threading.Thread(target=program.wait)).start()
    while True:
        if time.monotonic() > beat + HEARTBEAT:
            beat = time.monotonic()
            with suppress(OSError):
                write_whole(folder / STARTED, started)
        waiter.join(0.1)
        if not waiter.is_alive():
            break
        overdue = time.monotonic() - start > (job["timeout"] or math.inf)
        if overdue or signals or Path(job["stop"]).exists():
            stop_family(program.pid, guardian=os.getpid())
            if overdue:
                return "timed out", f"was stopped after {job['timeout']:g} s"
            return "stopped", ""
    pause = max(_PAUSE_SHARE * (time.monotonic() - start), _SHORTEST_PAUSE)
    time.sleep(min(pause, _LONGEST_PAUSE))
    status, reason = ("stopped", "") if signals else _ending(program.returncode)
    if status in ("stopped", "killed"):
        stop_family(program.pid, guardian=os.getpid())
    # A daemon that has left the group, such as a licence server, may serve other runs.
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(program.pid, signal.SIGKILL)
    return status, reason


def _modified(paths: dict[str, str]) -> dict[str, int | None]:
    """When each file was last written."""
    times: dict[str, int | None] = dict.fromkeys(paths)
    for name, path in paths.items():
        with suppress(OSError, ValueError):
            times[name] = Path(path).stat().st_mtime_ns
    return times


def main() -> None:
    """Make the run whose folder is the working one."""
    folder = Path.cwd()
    job, start = json.loads((folder / JOB).read_text("utf-8")), time.monotonic()
    before = _modified(job["watched"])
    with (folder / LOG).open("w+b") as log, (folder / ERRORS).open("w+b") as errors:
        status, reason = _watch(job, folder, log, errors)
        # A program that tidies up may have deleted its logs, or its whole folder.
        folder.mkdir(exist_ok=True)
        for name, file in (LOG, log), (ERRORS, errors):
            if not (folder / name).exists():
                file.seek(0)
                with (folder / name).open("wb") as restored:
                    shutil.copyfileobj(file, restored)
    after = _modified(job["watched"])
    outcome = {
        "status": status,
        "reason": reason,
        "seconds": time.monotonic() - start,
        "attempt": job["attempt"],
        "kills": job["kills"] + (status == "killed"),
        "wrote": {name: None if own == before[name] else own for name, own in after.items()},
    }
    write_whole(folder / OUTCOME, json.dumps(outcome))


if __name__ == "__main__":
    main()
