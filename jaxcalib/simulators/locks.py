"""Let one process at a time work in a folder, on one machine or several.

`flock` is enough on one machine, but on GPFS and some Lustre mounts other machines do not see it.
So the owner also writes its host and process id to a file, and touches that as a heartbeat.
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

# An owner on another machine is presumed dead after this many seconds without a heartbeat.
_HEARTBEAT_TIMEOUT = 15 * HEARTBEAT
# Clocks are assumed to agree within this many seconds, so an older heartbeat needs no waiting.
_MAX_CLOCK_SKEW = 600.0


def read_record(path: Path) -> dict[str, Any]:
    """The JSON object in a file; empty if the file is absent or damaged."""
    with suppress(OSError, ValueError):
        if isinstance(record := json.loads(path.read_bytes()), dict):
            return record
    return {}


def try_lock(file: IO[str]) -> bool:
    """Lock the file; false if another process holds it. A file system without locks gives true."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def is_local(owner: dict[str, Any]) -> bool:
    """Whether the owner is, or was, on this machine."""
    return owner.get("host") == os.uname().nodename


def is_reused(pid: int, since: float) -> bool:
    """Whether the id now belongs to another process, which started after the time `since`."""
    try:
        return psutil.Process(pid).create_time() > since + HEARTBEAT
    except psutil.Error:
        return False


def is_running(pid: int, since: float) -> bool:
    """Whether the process that had this id at the time `since` is still running."""
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE and not is_reused(pid, since)
    except psutil.Error:
        return False


def _mtime(path: Path) -> float:
    # Opening the file makes NFS fetch its time anew.
    with path.open("rb") as file:
        return os.fstat(file.fileno()).st_mtime


def has_heartbeat(path: Path) -> bool:
    """Whether the file is still being touched. This waits for a heartbeat, or for the time-out."""
    with suppress(FileNotFoundError):
        first, start = _mtime(path), time.monotonic()
        while (
            time.monotonic() - start < _HEARTBEAT_TIMEOUT and time.time() - first < _MAX_CLOCK_SKEW
        ):
            time.sleep(0.1)
            if _mtime(path) != first:
                return True
    return False


def _claim(path: Path, what: str) -> None:
    """Create the owner's file, replacing a dead owner's. A live owner means `FileExistsError`."""
    if path.exists():
        owner = read_record(path)
        if is_local(owner):
            alive = is_running(owner["pid"], owner["time"])
        else:
            logging.getLogger(__name__).warning(
                f"Waiting up to {_HEARTBEAT_TIMEOUT:g} s to see if another machine is working on "
                f"{what}."
            )
            alive = has_heartbeat(path)
        if not alive and read_record(path) == owner:
            path.unlink(missing_ok=True)
    with path.open("x") as file:
        json.dump({"host": os.uname().nodename, "pid": os.getpid(), "time": time.time()}, file)


@contextmanager
def owning(folder: Path, what: str) -> Iterator[None]:
    """Lock the folder until the block or the process ends. `what` names it in messages."""
    path, done = folder / ".owner", threading.Event()

    def busy_error() -> RuntimeError:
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
            raise busy_error()
        try:
            _claim(path, what)
        except FileExistsError:
            raise busy_error() from None
        threading.Thread(target=beat, daemon=True).start()
        try:
            yield
        finally:
            done.set()
            path.unlink(missing_ok=True)
