"""Let one process at a time work in a folder, on one machine or several.

`flock` settles it on one machine. On GPFS and some Lustre mounts it does not reach the others, so
an owner also names itself in a file, which it keeps touching.
"""

import fcntl
import json
import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import psutil

from jaxcalib.simulators.supervisor import HEARTBEAT

# An owner on another machine is taken for dead after this many seconds without a heartbeat.
_SILENCE = 15 * HEARTBEAT
# The machines' clocks are trusted to agree within this many seconds.
_CLOCK_ERROR = 600.0


def read_record(path: Path) -> dict[str, Any]:
    """The JSON object in a file; empty if the file is absent or damaged."""
    with suppress(OSError, ValueError):
        if isinstance(found := json.loads(path.read_bytes()), dict):
            return found
    return {}


def try_lock(file: IO[str]) -> bool:
    """Lock the file unless somebody has. Where there are no locks, heartbeats must do."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def is_here(owner: dict[str, Any]) -> bool:
    """Whether the owner is, or was, on this machine."""
    return owner.get("host") == os.uname().nodename


def is_reused(pid: int, since: float) -> bool:
    """Whether the number now belongs to a process that began after that time."""
    try:
        return psutil.Process(pid).create_time() > since + HEARTBEAT
    except psutil.Error:
        return False


def is_running(pid: int, since: float) -> bool:
    """Whether the process that had this number at that time is still at work."""
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE and not is_reused(pid, since)
    except psutil.Error:
        return False


def _touched(path: Path) -> float:
    # Opening the file makes NFS fetch its time anew.
    with path.open("rb") as file:
        return os.fstat(file.fileno()).st_mtime


def is_beating(path: Path) -> bool:
    """Wait until the file is touched, or it is clear that it no longer will be."""
    with suppress(FileNotFoundError):
        first, start = _touched(path), time.monotonic()
        while time.monotonic() - start < _SILENCE and time.time() - first < _CLOCK_ERROR:
            time.sleep(0.1)
            if _touched(path) != first:
                return True
    return False


def _claim(path: Path, what: str) -> None:
    if path.exists():
        owner = read_record(path)
        if is_here(owner):
            alive = is_running(owner["pid"], owner["time"])
        else:
            logging.getLogger(__name__).warning(
                f"Waiting up to {_SILENCE:g} s to see if another machine is working on {what}."
            )
            alive = is_beating(path)
        if not alive and read_record(path) == owner:
            path.unlink(missing_ok=True)
    with path.open("x") as file:
        json.dump({"host": os.uname().nodename, "pid": os.getpid(), "time": time.time()}, file)


@contextmanager
def owning(folder: Path, what: str) -> Iterator[None]:
    """Be the folder's only owner, until the block or the process ends."""
    path, done = folder / ".owner", threading.Event()

    def taken() -> RuntimeError:
        host = read_record(path).get("host", "this machine")
        return RuntimeError(
            f"Another jaxcalib is working on {what}, on {host}. Wait for it, or stop it."
        )

    def beat() -> None:
        while not done.wait(HEARTBEAT):
            with suppress(OSError):
                os.utime(path)

    with (folder / ".lock").open("w") as lock:
        if not try_lock(lock):
            raise taken()
        try:
            _claim(path, what)
        except FileExistsError:
            raise taken() from None
        threading.Thread(target=beat, daemon=True).start()
        try:
            yield
        finally:
            done.set()
            path.unlink(missing_ok=True)
