"""The folder of a model's own files, of which each run gets a copy."""

import os
from collections.abc import Collection
from functools import cached_property
from pathlib import Path

from jaxcalib.simulators.supervisor import ERRORS, JOB, LOG, OUTCOME, STARTED

# A folder with more files is probably not the model's alone.
MAX_MODEL_FILES = 20_000
# A larger file is data, and is not searched for the names of others.
_SEARCHED_BYTES = 2**20
# A folder that holds one of these is a study's results or a Python environment.
_FOREIGN = "runs.sqlite", "pyvenv.cfg"


class ModelFolder:
    """The files below `root`, without hidden ones, the study's `own`, and stale `outputs`."""

    def __init__(self, root: Path, own: Collection[Path], outputs: Collection[str]) -> None:
        if not root.is_dir():
            raise ValueError(
                f"[simulator] folder: {root} is not a folder. Paths in a study start from the "
                "study's folder."
            )
        self.root, self._own = root, own
        self._left_out = {os.path.normpath(name) for name in outputs} | {LOG, ERRORS}

    def _is_foreign(self, folder: Path) -> bool:
        by_name = folder.name.startswith(".") or folder.name == "__pycache__"
        return by_name or folder in self._own or any((folder / n).exists() for n in _FOREIGN)

    @cached_property
    def entries(self) -> dict[str, Path]:
        """Its files and folders, by their paths within it."""
        entries: dict[str, Path] = {}
        for folder, folders, files in self.root.walk(follow_symlinks=True):
            folders[:] = sorted(name for name in folders if not self._is_foreign(folder / name))
            for path in (folder / name for name in [*folders, *sorted(files)]):
                name = str(path.relative_to(self.root))
                # A program may read a hidden file, such as .spiceinit, but not these.
                is_litter = path.name.startswith((".DS_Store", ".git", "~$", ".~lock"))
                if not (is_litter or path in self._own or name in self._left_out) and path.exists():
                    entries[name] = path
            if len(entries) > MAX_MODEL_FILES:
                raise ValueError(
                    f"[simulator] folder: {self.root} has more than the limit of "
                    f"{MAX_MODEL_FILES:,} files. Put the model in a folder of its own."
                )
        if taken := entries.keys() & {JOB, STARTED, OUTCOME}:
            raise ValueError(
                f"[simulator] folder: jaxcalib keeps its own {min(taken)} in each run's folder. "
                "Rename the model's, or move it to a folder within."
            )
        return entries

    def mentions(self, name: str) -> bool:
        """Whether another of its files has this file's name in it."""
        files = (path for path in self.entries.values() if path.is_file() and path.name != name)
        small = (path for path in files if path.stat().st_size <= _SEARCHED_BYTES)
        return any(os.fsencode(name) in path.read_bytes() for path in small)
