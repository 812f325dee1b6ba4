"""A study at work: its runs, and its folder of results."""

import fcntl
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from jaxcalib.simulators.jobs import Job, ended
from jaxcalib.study.contents import Contents
from jaxcalib.study.simulator import Program
from jaxcalib.study.store import Record, Store
from jaxcalib.tables.text_files import write_csv


class Study(Contents):
    """A study's contents with its stored runs. `seed` and `budget` replace those of the file."""

    def __init__(self, path: Path, seed: int | None = None, budget: int | None = None) -> None:
        super().__init__(path)
        self.results = self.home / f"{path.stem}-results"
        self.program = Program(self.spec, self.home)
        self.seed = self.spec.seed if seed is None else seed
        self.budget = budget or self.spec.runs.budget

    @cached_property
    def store(self) -> Store:
        """The runs that were made or asked for here."""
        return Store(self.results / "runs.sqlite", self.program.definition)

    def check_simulator(self) -> None:
        """Refuse to go on if the stored runs came from another simulator."""
        if changes := self.store.changes():
            raise ValueError(
                f"The simulator has changed since the stored runs were made: {', '.join(changes)}. "
                "Run again with --fresh to set those runs aside, or with --keep-runs if the change "
                "does not affect their results. Undoing the change brings them back too."
            )

    def records(self) -> list[Record]:
        """All runs: the tables', then the stored ones, with any results that their folders hold."""
        stored = self.store.records()
        if self.spec.simulator.runnable:
            for index, record in enumerate(stored):
                if record.status == "pending" and (result := ended(self.job(record))):
                    stored[index] = record._replace(**result._asdict())
        return self.given + stored

    def job(self, record: Record) -> Job:
        """The job of a stored run."""
        assert record.id is not None
        return self.program.job(self.results, record.id, record.inputs)

    @contextmanager
    def driving(self, fresh: bool = False, keep_runs: bool = False) -> Iterator[None]:
        """Be the only one to plan runs. The lock ends with the process, however that ends."""
        if fresh and keep_runs:
            raise ValueError("Give --fresh or --keep-runs, not both.")
        self.results.mkdir(exist_ok=True)
        with (self.results / ".lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise RuntimeError(
                    f"Another jaxcalib is working on {self.path}. Wait for it, or stop it."
                ) from None
            if fresh or keep_runs:
                self.store.settle(keep_runs)
            self.check_simulator()
            (self.results / "stop").unlink(missing_ok=True)
            yield

    def counts(self) -> dict[str, int]:
        """How many runs there are of each status; `failed` includes those that `timed_out`."""
        count = Counter(record.status for record in self.records())
        return {
            "done": count["done"],
            "failed": count["failed"] + count["timed out"],
            "timed_out": count["timed out"],
            "pending": count["pending"],
            "asked": count["asked"],
        }

    def export_runs(self) -> Path:
        """Write every run to `runs.csv`."""
        names = [*self.spec.inputs, *self.outputs]
        rows = (
            [
                own.id,
                *map((own.inputs | (own.outputs or {})).get, names),
                own.status,
                own.kind,
                own.seconds,
                own.reason,
            ]
            for own in self.records()
        )
        header = ["run", *names, "run_status", "run_kind", "run_seconds", "run_reason"]
        write_csv(path := self.results / "runs.csv", header, rows)
        return path
