"""Short names for contents, by which a study tells what has changed."""

import hashlib
import json
from pathlib import Path
from typing import Any

EMPTY = hashlib.sha256().hexdigest()


def digest(value: Any) -> str:
    """A short name for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def contents(path: Path) -> str:
    """A digest of a file, or of the files in a folder."""
    if path.is_dir():
        files = (file for file in path.rglob("[!.]*") if file.is_file() and file.suffix != ".pyc")
        return digest({str(file.relative_to(path)): contents(file) for file in files})
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
