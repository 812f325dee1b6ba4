"""The run store: every run of a study, with the simulator that it belongs to."""

import json
import sqlite3
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

from jaxcalib.simulators.jobs import Result
from jaxcalib.study import database
from jaxcalib.study.changes import changes_since, widened
from jaxcalib.study.simulator import Program


class Record(NamedTuple):
    """One run.

    Attributes:
        id: Its number; `None` for a run of the user's own tables, which is not stored.
        purpose: `"posterior"` or `"robust"`; empty for a run that serves both, such as a table's.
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


class _Simulator(NamedTuple):
    id: int
    definition: dict[str, Any]
    origin: dict[str, Any]


def _simulators(connection: sqlite3.Connection, condition: str = "1") -> list[_Simulator]:
    """Those that are not set aside, the one with the latest run that meets a condition first."""
    rows = connection.execute(
        "SELECT simulators.id, definition, origin FROM simulators LEFT JOIN runs "
        f"ON simulator = simulators.id WHERE NOT set_aside AND {condition} "
        "GROUP BY simulators.id ORDER BY max(runs.id) DESC"
    )
    return [_Simulator(number, *map(json.loads, texts)) for number, *texts in rows]


class Store:
    """The runs of one `program`. Those of others, and those set aside, stay in the file unseen."""

    def __init__(self, path: Path, program: Program) -> None:
        self.path, self.program, self.definition = path, program, program.definition
        self._own: _Simulator | None = None

    def transaction(self, write: bool = True) -> AbstractContextManager[sqlite3.Connection]:
        """A connection of the calling thread's own. Its changes are kept together or not at all."""
        return database.transaction(self.path, write)

    def _find(self, connection: sqlite3.Connection) -> _Simulator | None:
        if self._own is None:
            known = _simulators(connection)
            same = (own for own in known if not changes_since(self.program, own.definition))
            self._own = next(same, None)
        return self._own

    def _enter(self, connection: sqlite3.Connection, after: int = 0) -> _Simulator:
        if own := self._find(connection):
            return own
        text = json.dumps(self.definition, sort_keys=True)
        query = "INSERT INTO simulators (definition, origin, after) VALUES (?, ?, ?)"
        number = connection.execute(query, [text, text, after]).lastrowid
        return _Simulator(number or 0, self.definition, self.definition)

    @property
    def origin(self) -> dict[str, Any]:
        """The simulator's definition when its first run was stored."""
        if self._own is None:
            with self.transaction(write=False) as connection:
                self._find(connection)
        return self._own.origin if self._own else self.definition

    def _earlier(self, connection: sqlite3.Connection) -> _Simulator | None:
        """The simulator of the latest run worth keeping, if this one is new to the store."""
        if self._find(connection):
            return None
        return next(iter(_simulators(connection, "status IN ('done', 'asked')")), None)

    def changes(self) -> list[str]:
        """In what the simulator differs from that of the stored runs, unless that was settled."""
        with self.transaction(write=False) as connection:
            earlier = self._earlier(connection)
        return changes_since(self.program, earlier.definition) if earlier else []

    def _define(self, connection: sqlite3.Connection, number: int, definition: Any) -> None:
        query = "UPDATE simulators SET definition = ? WHERE id = ?"
        connection.execute(query, [json.dumps(definition, sort_keys=True), number])

    def keep_runs(self) -> None:
        """Accept a changed simulator, and the earlier runs as its own."""
        with self.transaction() as connection:
            if earlier := self._earlier(connection):
                self._define(connection, earlier.id, self.definition)

    def watch_more(self) -> None:
        """Add to the stored definition the files that it does not cover yet."""
        with self.transaction() as connection:
            if own := self._find(connection):
                untried = all(record.failed for record in self.records(connection))
                self._define(connection, own.id, widened(self.program, own.definition, untried))

    def start_afresh(self, after: int) -> None:
        """Set this simulator's runs aside, and number the next ones above `after`."""
        with self.transaction() as connection:
            while own := self._find(connection):
                connection.execute("UPDATE simulators SET set_aside = 1 WHERE id = ?", [own.id])
                self._own = None
            self._enter(connection, after)

    def last_number(self, connection: sqlite3.Connection | None = None) -> int:
        """The highest number that any run has been given."""
        if connection is None:
            with self.transaction(write=False) as own:
                return self.last_number(own)
        query = "SELECT max(id) FROM runs UNION SELECT max(after) FROM simulators"
        return max(number or 0 for (number,) in connection.execute(query))

    def records(self, connection: sqlite3.Connection | None = None) -> list[Record]:
        """Every run, in the order planned."""
        if connection is None:
            with self.transaction(write=False) as own:
                return self.records(own)
        if not (simulator := self._find(connection)):
            return []
        rows = connection.execute(
            "SELECT id, purpose, kind, inputs, status, outputs, reason, seconds FROM runs "
            "WHERE simulator = ? ORDER BY id",
            [simulator.id],
        )
        return [
            Record(*row)._replace(inputs=json.loads(row[3]), outputs=json.loads(row[5] or "null"))
            for row in rows
        ]

    def _insert(self, connection: sqlite3.Connection, records: list[Record]) -> None:
        simulator = self._enter(connection).id
        rows = (
            own._replace(inputs=json.dumps(own.inputs), outputs=_text(own.outputs))  # type: ignore[arg-type]
            for own in records
        )
        connection.executemany(
            "INSERT INTO runs (simulator, id, purpose, kind, inputs, status, outputs, reason, "
            "seconds) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
            ((simulator, *row) for row in rows),
        )

    def add(self, purpose: str, runs: Iterable[tuple[str, dict[str, float]]]) -> list[Record]:
        """Store pending runs, each a kind and its inputs, before any of them starts."""
        with self.transaction() as connection:
            numbered = enumerate(runs, self.last_number(connection) + 1)
            added = [Record(number, purpose, *run, "pending") for number, run in numbered]
            self._insert(connection, added)
        return added

    def restore(self, records: list[Record], last_number: int) -> None:
        """Store runs that the file has lost, under their own numbers."""
        with self.transaction() as connection:
            self._insert(connection, records)
            query = "UPDATE simulators SET after = ? WHERE id = ?"
            connection.execute(query, [last_number, self._enter(connection).id])

    def update(
        self, results: Mapping[Any, Result], connection: sqlite3.Connection | None = None
    ) -> None:
        """Record results, by the runs' numbers."""
        if connection is None:
            with self.transaction() as own:
                return self.update(results, own)
        rows = (
            (own.status, _text(own.outputs), own.reason, own.seconds, number)
            for number, own in results.items()
        )
        query = "UPDATE runs SET status = ?, outputs = ?, reason = ?, seconds = ? WHERE id = ?"
        connection.executemany(query, rows)
        return None


def _text(outputs: dict[str, float] | None) -> str | None:
    return None if outputs is None else json.dumps(outputs)
