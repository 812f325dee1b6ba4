"""The run store of a study: an SQLite file that knows which simulator made each run."""

import json
import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from compression.zstd import ZstdError
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from jaxcalib.loop.series import SeriesTable
from jaxcalib.loop.store import Run, RunStore

VERSION = 2
_SIMULATORS = """CREATE TABLE {name} (
    id INTEGER PRIMARY KEY,
    definition TEXT NOT NULL,
    origin TEXT NOT NULL,  -- the definition at first, which names the runs' folders
    after INTEGER NOT NULL DEFAULT 0,  -- its runs' numbers are above this
    set_aside INTEGER NOT NULL DEFAULT 0
)"""
_SERIES = """CREATE TABLE series (
    run INTEGER NOT NULL REFERENCES runs,
    place INTEGER NOT NULL,  -- among the run's tables
    heading TEXT NOT NULL,
    kind TEXT NOT NULL,
    names TEXT NOT NULL,
    data BLOB NOT NULL,  -- as SeriesTable.packed gives it
    PRIMARY KEY (run, place)
)"""
# The statements that bring a file of each older version up to date. An empty file has version 0.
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
        _SERIES,
    ],
    1: [
        _SIMULATORS.format(name="upgraded"),
        "INSERT INTO upgraded SELECT id, definition, definition, 0, 0 FROM simulators",
        "DROP TABLE simulators",
        "ALTER TABLE upgraded RENAME TO simulators",
        _SERIES,
    ],
}
# Seconds to wait for another process's transaction, which may be slow on a network disk.
_LOCK_TIMEOUT = 60


class DamagedStore(OSError):
    """The file is not a run store, or has lost runs."""


class DefinedSimulator(Protocol):
    """What the store needs to tell one simulator from another."""

    @property
    def definition(self) -> dict[str, Any]:
        """All that decides what a run returns, as JSON can hold it."""

    def changes_since(self, old: Mapping[str, Any], series: Callable[[], list[str]]) -> list[str]:
        """The differences from an `old` definition that may change the results.

        `series` gives the names of the series in the store.
        """

    def named(self, inputs: Mapping[str, float]) -> dict[str, Any]:
        """The inputs as they are stored, with a level's name in place of its index."""

    def numbered(self, inputs: Mapping[str, Any]) -> dict[str, float]:
        """The inverse of `named`."""


class _SimulatorRow(NamedTuple):
    id: int
    definition: dict[str, Any]
    origin: dict[str, Any]


def _version(connection: sqlite3.Connection) -> int:
    return connection.execute("PRAGMA user_version").fetchone()[0]


def _begin(path: Path, write: bool, stack: ExitStack) -> sqlite3.Connection:
    """Begin a transaction in the current format. Reading neither creates nor upgrades the file."""

    def connect(target: Path | str) -> sqlite3.Connection:
        connection = sqlite3.connect(target, timeout=_LOCK_TIMEOUT, isolation_level=None)
        return stack.enter_context(closing(connection))

    connection = connect(path if write or path.exists() else ":memory:")
    if not write and _version(connection) < VERSION:
        connection.backup(copy := connect(":memory:"))
        connection = copy
    connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
    if (version := _version(connection)) > VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this jaxcalib reads up to {VERSION}. "
            "Upgrade jaxcalib."
        )
    if version < VERSION:
        for statement in [*_UPGRADES[version], f"PRAGMA user_version = {VERSION}"]:
            connection.execute(statement)
    return connection


def _result_columns(run: Run) -> tuple[Any, ...]:
    outputs = None if run.outputs is None else json.dumps(run.outputs)
    return run.status, outputs, run.error or "", run.seconds


class SQLiteStore(RunStore):
    """The runs of one `simulator`. Those of others, and those set aside, stay in the file unseen.

    Several processes may share the file. One store object is for one thread.
    """

    def __init__(self, path: Path, simulator: DefinedSimulator) -> None:
        self.path, self.simulator, self.definition = path, simulator, simulator.definition
        self._connection: sqlite3.Connection | None = None
        self._row: _SimulatorRow | None = None

    @contextmanager
    def transaction(self, write: bool = True) -> Iterator[sqlite3.Connection]:
        """A block whose changes are kept together or not at all. An inner block joins the outer."""
        if self._connection:
            yield self._connection
            return
        try:
            with ExitStack() as stack:
                self._connection = _begin(self.path, write, stack)
                yield self._connection
                self._connection.execute("COMMIT")
        except sqlite3.Error as error:
            name = getattr(error, "sqlite_errorname", "")
            if name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
                raise DamagedStore(f"The run store {self.path} is damaged: {error}.") from error
            raise OSError(
                f"The run store {self.path} failed: {error}. Check the disk and the file, then run "
                "again: results in the runs' own folders are picked up."
            ) from error
        finally:
            self._connection = None

    def _read(self, query: str, *values: Any) -> list[Any]:
        with self.transaction(write=False) as connection:
            return connection.execute(query, values).fetchall()

    def _write(self, query: str, rows: Sequence[Sequence[Any]]) -> None:
        with self.transaction() as connection:
            connection.executemany(query, rows)

    def runs(self) -> list[Run]:
        if not (simulator := self._current()):
            return []
        rows = self._read(
            "SELECT id, purpose, kind, inputs, status, outputs, reason, seconds FROM runs "
            "WHERE simulator = ? ORDER BY id",
            simulator.id,
        )
        return [
            Run(
                id=number,
                purpose=purpose,
                kind=kind,
                inputs=self.simulator.numbered(json.loads(inputs)),
                status=status,
                outputs=json.loads(outputs or "null"),
                error=reason or None,
                seconds=seconds,
            )
            for number, purpose, kind, inputs, status, outputs, reason, seconds in rows
        ]

    def append(self, runs: Sequence[Run]) -> None:
        with self.transaction():
            for number, run in enumerate(runs, self.last_number() + 1):
                run.id = number
            self._insert(runs)

    def save(self, runs: Sequence[Run]) -> None:
        with self.transaction():
            self._write(
                "UPDATE runs SET status = ?, outputs = ?, reason = ?, seconds = ? WHERE id = ?",
                [(*_result_columns(run), run.id) for run in runs],
            )
            for run in (run for run in runs if run.series):
                rows = [
                    (run.id, place, t.heading, t.axis.kind, json.dumps(t.names), t.packed())
                    for place, t in enumerate(run.series)
                ]
                self._write("INSERT OR REPLACE INTO series VALUES (?, ?, ?, ?, ?, ?)", rows)
        for run in runs:
            run.series = []

    def series(self, run: Run) -> list[SeriesTable]:
        """A finished run's series. They are large, so `runs` leaves them in the file."""
        if run.series:
            return run.series
        query = "SELECT heading, kind, names, data FROM series WHERE run = ? ORDER BY place"
        try:
            return [
                SeriesTable.unpacked(heading, kind, json.loads(names), data)
                for heading, kind, names, data in self._read(query, run.id)
            ]
        except (ValueError, ZstdError) as error:
            raise DamagedStore(
                f"The run store {self.path} is damaged in the series of run {run.id}. Put a backup "
                "in place, or delete it and run again with --keep-runs."
            ) from error

    def series_names(self) -> list[str]:
        """The names of all the series in the file."""
        rows = self._read("SELECT DISTINCT names FROM series")
        return [name for (names,) in rows for name in json.loads(names)]

    def restore(self, runs: Sequence[Run], last_number: int) -> None:
        """Store lost runs under their old numbers, and number later ones above `last_number`."""
        with self.transaction():
            self._register(after=last_number)
            self._insert(runs)

    def _insert(self, runs: Sequence[Run]) -> None:
        simulator, named = self._register(), self.simulator.named
        self._write(
            "INSERT INTO runs (simulator, id, purpose, kind, inputs, status, outputs, reason, "
            "seconds) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
            [
                (
                    simulator,
                    r.id,
                    r.purpose,
                    r.kind,
                    json.dumps(named(r.inputs)),
                    *_result_columns(r),
                )
                for r in runs
            ],
        )

    def last_number(self) -> int:
        """The highest number that any run has been given."""
        rows = self._read("SELECT max(id) FROM runs UNION SELECT max(after) FROM simulators")
        return max(number or 0 for (number,) in rows)

    def _simulators(self, condition: str = "1") -> list[_SimulatorRow]:
        """Those that are not set aside, by their latest run that meets the SQL `condition`."""
        rows = self._read(
            "SELECT simulators.id, definition, origin FROM simulators LEFT JOIN runs "
            f"ON simulator = simulators.id WHERE NOT set_aside AND {condition} "
            "GROUP BY simulators.id ORDER BY max(runs.id) DESC"
        )
        return [_SimulatorRow(number, *map(json.loads, texts)) for number, *texts in rows]

    def _changes_since(self, row: _SimulatorRow) -> list[str]:
        return self.simulator.changes_since(row.definition, self.series_names)

    def _current(self) -> _SimulatorRow | None:
        """The row of this simulator, if the file has one."""
        if self._row is None:
            rows = self._simulators()
            same = (row for row in rows if not self._changes_since(row))
            self._row = next(same, None)
        return self._row

    def _previous(self) -> _SimulatorRow | None:
        """If this simulator is new to the file, the row of the latest one with runs to keep."""
        rows = [] if self._current() else self._simulators("status IN ('done', 'asked')")
        return rows[0] if rows else None

    def _register(self, after: int = 0) -> int | None:
        """The number of this simulator's row, which is added if there is none."""
        if row := self._current():
            return row.id
        text = json.dumps(self.definition, sort_keys=True)
        with self.transaction() as connection:
            query = "INSERT INTO simulators (definition, origin, after) VALUES (?, ?, ?)"
            return connection.execute(query, [text, text, after]).lastrowid

    def _redefine(self, row: _SimulatorRow, definition: Mapping[str, Any]) -> None:
        text = json.dumps(definition, sort_keys=True)
        self._write("UPDATE simulators SET definition = ? WHERE id = ?", [(text, row.id)])

    @property
    def origin(self) -> dict[str, Any]:
        """The simulator's definition when its first run was stored."""
        row = self._current()
        return row.origin if row else self.definition

    def changes(self) -> list[str]:
        """How the simulator differs from that of the stored runs, if it is new to the file."""
        previous = self._previous()
        return self._changes_since(previous) if previous else []

    def accept_changes(self) -> None:
        """Count the previous simulator's runs as runs of this one."""
        with self.transaction():
            if previous := self._previous():
                self._redefine(previous, self.definition)

    def extend_definition(self, entries: Mapping[str, Any]) -> None:
        """Add to the stored definition those `entries` that it lacks."""
        with self.transaction():
            if row := self._current():
                self._redefine(row, {**entries, **row.definition})

    def start_afresh(self, after: int) -> None:
        """Set this simulator's runs aside, and number the next ones above `after`."""
        with self.transaction():
            while row := self._current():
                self._write("UPDATE simulators SET set_aside = 1 WHERE id = ?", [(row.id,)])
                self._row = None
            self._register(after)
