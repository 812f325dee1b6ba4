"""The run store's SQLite file: its format, and its transactions."""

import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

VERSION = 2
_SIMULATORS = """CREATE TABLE {name} (
    id INTEGER PRIMARY KEY,
    definition TEXT NOT NULL,
    origin TEXT NOT NULL,  -- the definition at first, which names the runs' folders
    after INTEGER NOT NULL DEFAULT 0,  -- its runs' numbers are above this
    set_aside INTEGER NOT NULL DEFAULT 0
)"""
# What brings a file of each older format up to date. An empty file has the version 0.
_UPGRADES = {
    0: [
        """CREATE TABLE runs (
            id INTEGER PRIMARY KEY,
            simulator INTEGER NOT NULL REFERENCES simulators,
            purpose TEXT NOT NULL,
            kind TEXT NOT NULL,
            inputs TEXT NOT NULL,
            status TEXT NOT NULL,
            outputs TEXT,
            reason TEXT NOT NULL DEFAULT '',
            seconds REAL
        )""",
        _SIMULATORS.format(name="simulators"),
    ],
    1: [
        _SIMULATORS.format(name="upgraded"),
        "INSERT INTO upgraded SELECT id, definition, definition, 0, 0 FROM simulators",
        "DROP TABLE simulators",
        "ALTER TABLE upgraded RENAME TO simulators",
    ],
}
# Seconds to wait for another process's transaction.
_PATIENCE = 60


class Damaged(OSError):
    """The file is no run store, or no longer a whole one."""


def _open(target: Path | str, stack: ExitStack) -> sqlite3.Connection:
    connection = sqlite3.connect(target, timeout=_PATIENCE, isolation_level=None)
    return stack.enter_context(closing(connection))


def _version(connection: sqlite3.Connection) -> int:
    return connection.execute("PRAGMA user_version").fetchone()[0]


@contextmanager
def transaction(path: Path, write: bool) -> Iterator[sqlite3.Connection]:
    """A transaction on the file in today's format. Reading neither creates nor upgrades a file."""
    try:
        with ExitStack() as stack:
            connection = _open(path if write or path.exists() else ":memory:", stack)
            if not write and _version(connection) < VERSION:
                connection.backup(copy := _open(":memory:", stack))
                connection = copy
            connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            if (version := _version(connection)) > VERSION:
                raise ValueError(
                    f"{path} has format version {version}, and this jaxcalib reads up to "
                    f"{VERSION}. Upgrade jaxcalib."
                )
            if version < VERSION:
                for statement in [*_UPGRADES[version], f"PRAGMA user_version = {VERSION}"]:
                    connection.execute(statement)
            yield connection
            connection.execute("COMMIT")
    except sqlite3.Error as error:
        if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
            raise Damaged(f"The run store {path} is damaged: {error}.") from error
        raise OSError(
            f"The run store {path} failed: {error}. Check the disk and the file, then run "
            "again: results in the runs' own folders are picked up."
        ) from error
