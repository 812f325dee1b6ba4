"""The run store: one SQLite file, in which every change is one transaction."""

import json
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from jaxcalib.simulators.jobs import Result

VERSION = 1
_SCHEMA = (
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
    "CREATE TABLE simulators (id INTEGER PRIMARY KEY, definition TEXT NOT NULL UNIQUE)",
    f"PRAGMA user_version = {VERSION}",
)


class Record(NamedTuple):
    """One run.

    Attributes:
        id: Its number; `None` for a run of the user's own tables, which is not stored.
        purpose: `"posterior"` or `"robust"`; empty for a run of a table, which serves both.
        status: `"pending"`, `"asked"` (handed out by `ask`), `"done"`, `"failed"` or `"timed out"`.
    """

    id: int | None
    purpose: str
    kind: str
    inputs: dict[str, float]
    status: str
    outputs: dict[str, float] | None = None
    reason: str = ""
    seconds: float | None = None

    @property
    def failed(self) -> bool:
        """Whether it ended without outputs."""
        return self.status in ("failed", "timed out")


@dataclass(frozen=True)
class Store:
    """The runs of one simulator `definition`. Those of others stay in the file, unseen."""

    path: Path
    definition: Mapping[str, Any]

    @contextmanager
    def transaction(self, write: bool = True) -> Iterator[sqlite3.Connection]:
        """A connection of the calling thread's own. Its changes are kept together or not at all."""
        try:
            with closing(sqlite3.connect(self.path, 60, isolation_level=None)) as connection:
                connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                (version,) = connection.execute("PRAGMA user_version").fetchone()
                if version > VERSION:
                    raise ValueError(
                        f"{self.path} has format version {version}, and this jaxcalib reads up to "
                        f"{VERSION}. Upgrade jaxcalib."
                    )
                for statement in () if version else _SCHEMA:
                    connection.execute(statement)
                yield connection
                connection.execute("COMMIT")
        except sqlite3.Error as error:
            raise OSError(
                f"The run store {self.path} failed: {error}. Check the disk and the file, then run "
                "again: results in the runs' own folders are picked up."
            ) from error

    @property
    def _text(self) -> str:
        return json.dumps(self.definition, sort_keys=True)

    def _simulator(self, connection: sqlite3.Connection) -> int:
        connection.execute("INSERT OR IGNORE INTO simulators (definition) VALUES (?)", [self._text])
        query = "SELECT id FROM simulators WHERE definition = ?"
        return connection.execute(query, [self._text]).fetchone()[0]

    def _earlier(self, connection: sqlite3.Connection) -> tuple[int, dict[str, Any]] | None:
        """The simulator of the latest run worth keeping, if this one is new to the store."""
        if connection.execute(
            "SELECT 1 FROM simulators WHERE definition = ?", [self._text]
        ).fetchone():
            return None
        found = connection.execute(
            "SELECT simulator, definition FROM runs JOIN simulators ON simulator = simulators.id "
            "WHERE status IN ('done', 'asked') ORDER BY runs.id DESC"
        ).fetchone()
        return found and (found[0], json.loads(found[1]))

    def changes(self) -> list[str]:
        """In what the simulator differs from that of the stored runs, unless that was settled."""
        if not self.path.exists():
            return []
        with self.transaction(write=False) as connection:
            if not (earlier := self._earlier(connection)):
                return []
        old, new = earlier[1], self.definition
        return sorted(key for key in {*old, *new} if old.get(key) != new.get(key))

    def settle(self, keep: bool) -> None:
        """Accept a changed simulator: `keep` the earlier runs as its own, or start without them."""
        with self.transaction() as connection:
            earlier = self._earlier(connection)
            own = self._simulator(connection)
            if earlier and keep:
                query = "UPDATE runs SET simulator = ? WHERE simulator = ?"
                connection.execute(query, [own, earlier[0]])
                connection.execute("DELETE FROM simulators WHERE id = ?", [earlier[0]])

    def records(self, connection: sqlite3.Connection | None = None) -> list[Record]:
        """Every run, in the order planned."""
        if connection is None:
            if not self.path.exists():
                return []
            with self.transaction(write=False) as own:
                return self.records(own)
        rows = connection.execute(
            "SELECT runs.id, purpose, kind, inputs, status, outputs, reason, seconds FROM runs "
            "JOIN simulators ON simulator = simulators.id WHERE definition = ? ORDER BY runs.id",
            [self._text],
        )
        return [
            record._replace(inputs=json.loads(row[3]), outputs=json.loads(row[5] or "null"))
            for row in rows
            for record in [Record(*row)]
        ]

    def add(self, purpose: str, runs: Iterable[tuple[str, dict[str, float]]]) -> list[Record]:
        """Store pending runs, each a kind and its inputs, before any of them starts."""
        query = "INSERT INTO runs (simulator, purpose, kind, inputs, status) VALUES (?, ?, ?, ?, ?)"
        with self.transaction() as connection:
            own, added = self._simulator(connection), []
            for kind, inputs in runs:
                row = own, purpose, kind, json.dumps(inputs), "pending"
                number = connection.execute(query, row).lastrowid
                added.append(Record(number, purpose, kind, inputs, "pending"))
        return added

    def update(
        self, results: Mapping[Any, Result], connection: sqlite3.Connection | None = None
    ) -> None:
        """Record results, by the runs' numbers."""
        if connection is None:
            with self.transaction() as own:
                return self.update(results, own)
        rows = (
            (own.status, own.outputs and json.dumps(own.outputs), own.reason, own.seconds, number)
            for number, own in results.items()
        )
        query = "UPDATE runs SET status = ?, outputs = ?, reason = ?, seconds = ? WHERE id = ?"
        connection.executemany(query, rows)
        return None
