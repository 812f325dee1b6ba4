"""A study's folder of results, in which nothing that a user may have typed is overwritten."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from jaxcalib.simulators.locks import read_record
from jaxcalib.simulators.supervisor import write_whole
from jaxcalib.study.digests import contents


def names_like(path: Path) -> Iterator[Path]:
    """`design.csv`, `design-2.csv`, and so on."""
    yield path
    for number in count(2):
        yield path.with_stem(f"{path.stem}-{number}")


def unused(path: Path) -> Path:
    """The first name like this one that no file has, or only an empty one."""
    return next(file for file in names_like(path) if not (file.exists() and file.stat().st_size))


class ResultsFolder:
    """Remembers what it wrote in a `folder`. `notes` say what it did about other files.

    The files `in_use` are the study's own tables, which stay as they are.
    """

    def __init__(self, folder: Path, in_use: Iterable[Path]) -> None:
        self.folder, self.in_use = folder, {path.resolve() for path in in_use}
        self.notes: list[str] = []
        self._digests = folder / ".written.json"

    def is_untouched(self, name: str) -> bool:
        """Whether the file is absent, or just as it was written."""
        path = self.folder / name
        return not path.exists() or read_record(self._digests).get(name) == contents(path)

    def _name(self, path: Path) -> str:
        return str(path.relative_to(self.folder))

    def _may_replace(self, path: Path) -> bool:
        in_use = path.exists() and path.resolve() in self.in_use
        return self.is_untouched(self._name(path)) and not in_use

    @contextmanager
    def writing(self, name: str, form: bool = False) -> Iterator[Path]:
        """The path to write a file of this name to.

        If the file that is there may hold the user's work, it gets another name. A `form`, which is
        meant to be filled in, stays where it is, and the new file gets another name.
        """
        path = wanted = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if not self._may_replace(wanted):
            if form or wanted.resolve() in self.in_use:
                path = next(filter(self._may_replace, names_like(wanted)))
                self.notes.append(f"{wanted} is left as it is. The new one is {path.name}.")
            else:
                kept = wanted.rename(unused(wanted.with_stem(f"{wanted.stem}-earlier")))
                self.notes.append(f"{wanted} may have been edited, and is kept as {kept.name}.")
        try:
            yield path
        finally:
            if path.exists():
                digests = read_record(self._digests) | {self._name(path): contents(path)}
                write_whole(self._digests, json.dumps(digests))

    def set_aside(self, names: Iterable[str]) -> None:
        """Move these files to a new folder, so that nothing replaces them or takes them for new."""
        paths = [self.folder / name for name in names]
        if paths := [file for file in paths if file.exists() and file.resolve() not in self.in_use]:
            aside = next(
                file for file in names_like(self.folder / "set-aside") if not file.exists()
            )
            aside.mkdir()
            for path in paths:
                path.rename(aside / path.name)
            self.notes.append(f"Moved {', '.join(path.name for path in paths)} to {aside}.")
