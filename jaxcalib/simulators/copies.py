"""Give each run its own copies of a model's files, without copying large ones again.

A large file that a run has left unchanged is moved to a folder of spares, and from there into a
later run. No two runs ever share a file, as they would through a link, so none can spoil another's
or the user's own.
"""

import hashlib
import shutil
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

SPARES = ".spare"
# Smaller files stay in the run's folder, where they cost little and show what was run.
_LARGE_BYTES = 2**16


def _spares(results: Path, source: Path) -> Path:
    return results / SPARES / hashlib.sha256(bytes(source)).hexdigest()[:16]


def _is_unchanged(copy: Path, source: Path) -> bool:
    a, b = copy.stat(), source.stat()
    return (a.st_size, a.st_mtime_ns) == (b.st_size, b.st_mtime_ns)


def _took_spare(source: Path, target: Path, results: Path) -> bool:
    for spare in _spares(results, source).glob("*"):
        with suppress(FileNotFoundError):  # Another run may take it first.
            spare.rename(target)
            if _is_unchanged(target, source):
                return True
            target.unlink()
    return False


def place(copies: Mapping[str, Path], folder: Path, results: Path) -> None:
    """Put each source, a file or an empty folder, under its name in a run's `folder`."""
    for name, source in copies.items():
        target = folder / name
        (target if source.is_dir() else target.parent).mkdir(parents=True, exist_ok=True)
        if source.is_file():
            target.unlink(missing_ok=True)
            if not _took_spare(source, target, results):
                shutil.copy2(source, target)


def take_back(copies: Mapping[str, Path], folder: Path, results: Path) -> None:
    """Keep as spares the large files that an ended run has not changed."""
    for name, source in copies.items():
        with suppress(FileNotFoundError):
            copy = folder / name
            if (
                copy.is_file()
                and copy.stat().st_size >= _LARGE_BYTES
                and _is_unchanged(copy, source)
            ):
                (spares := _spares(results, source)).mkdir(parents=True, exist_ok=True)
                copy.rename(spares / uuid.uuid4().hex)


def delete_spares(results: Path) -> None:
    """Free the spares' space, once no more runs are to be made."""
    shutil.rmtree(results / SPARES, ignore_errors=True)
