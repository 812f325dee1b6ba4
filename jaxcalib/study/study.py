"""A study at work: its runs, and its folder of results."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from jaxcalib.simulators.jobs import Job, Result, alone, ended, forget
from jaxcalib.simulators.locks import owning
from jaxcalib.study import run_table
from jaxcalib.study.changes import changes_since
from jaxcalib.study.contents import Contents
from jaxcalib.study.database import Damaged
from jaxcalib.study.results import Results
from jaxcalib.study.simulator import Program
from jaxcalib.study.store import Record, Store

# What the runs have led to, and so goes with them when they are set aside.
_PRODUCTS = (
    run_table.NAME,
    "posterior.csv",
    "report.html",
    "calibration.npz",
    "robust.npz",
    "design.npz",
)
RETRY = "If the inputs were not at fault, run again with --retry-failed."
_RESTORE = (
    "Put a backup of it in place; or run again with --keep-runs to restore the runs from runs.csv "
    "and their folders, or with --fresh to start anew. Both keep those files."
)


class Study(Contents):
    """A study's contents with its stored runs. `seed` and `budget` replace those of the file.

    Its `notes` tell the user of what a command did along the way.
    """

    def __init__(
        self,
        path: Path,
        seed: int | None = None,
        budget: int | None = None,
        retry_failed: bool = False,
    ) -> None:
        super().__init__(path)
        spec, self.results = self.spec, self.home / f"{path.stem}-results"
        self.program = Program(spec, self.home / path.name, self.results)
        self.seed = spec.seed if seed is None else seed
        self.budget = budget or spec.runs.budget
        self.retry_failed = retry_failed
        tables = [*spec.field.file, *spec.runs.files, spec.design.candidates]
        tables += [own.file for own in spec.environment.values()]
        self.files = Results(self.results, (self.home / name for name in tables if name))
        self.notes = self.files.notes

    @cached_property
    def store(self) -> Store:
        """The runs that were made or asked for here."""
        return Store(self.results / "runs.sqlite", self.program)

    def check_store(self) -> None:
        """Refuse to go on with a store that has lost runs, whose other traces would be replaced."""
        # The traces are read first, since a command at work stores a run before it leaves any.
        traced = run_table.last_number(self.results)
        certain = run_table.last_number(self.results, self.files.is_untouched(run_table.NAME))
        try:
            stored = self.store.last_number()
            self.store.records()
        except Damaged as error:
            raise Damaged(f"{error} {_RESTORE}") from error
        # A user may have typed rows into the table, which matter only if nothing else is left.
        if stored < (certain if stored else traced):
            raise Damaged(
                f"The run store {self.store.path} has lost runs: it ends at run {stored}, and its "
                f"folder has traces of run {traced}. {_RESTORE}"
            )

    def check_simulator(self) -> None:
        """Refuse to go on if the stored runs are not all there, or came from another simulator."""
        self.check_store()
        if changes := self.store.changes():
            raise ValueError(
                f"The simulator has changed since the stored runs were made: {', '.join(changes)}. "
                "Run again with --fresh to set those runs aside, or with --keep-runs if the change "
                "does not affect their results. Undoing the change brings them back too."
            )

    def check_unchanged(self) -> None:
        """Refuse to conclude if the simulator's files have been edited since the command began."""
        if changes := changes_since(replace(self.program), self.program.definition):
            raise ValueError(
                f"The simulator changed while its runs were being made: {', '.join(changes)}. Run "
                "again with --fresh, or with --keep-runs if the change does not affect them."
            )

    def records(self) -> list[Record]:
        """All runs: the tables', then the stored ones, with any results that their folders hold."""
        stored = self.store.records()
        if self.spec.simulator.runnable:
            for index, record in enumerate(stored):
                result = ended(self.job(record)) if record.status == "pending" else None
                if result and result.status != "refused":
                    stored[index] = record._replace(**result._asdict())
        return self.given + stored

    def job(self, record: Record) -> Job:
        """The job of a stored run."""
        assert record.id is not None
        return self.program.job(record.id, record.inputs, self.store.origin)

    def retry(self, records: Iterable[Record]) -> None:
        """Make these stored runs pending again, so that their failures count for nothing."""
        records = [record for record in records if record.id is not None]
        if self.spec.simulator.runnable:
            for record in records:
                forget(self.job(record))
        self.store.update({record.id: Result("pending") for record in records})

    def _stop_leftovers(self) -> None:
        """Stop the runs that a killed command has left going."""
        if self.spec.simulator.runnable:
            (self.results / "stop").touch()
            for record in self.store.records():
                if record.status == "pending" and (job := self.job(record)).folder.exists():
                    with alone(job):
                        pass

    def _start_afresh(self) -> None:
        after = run_table.last_number(self.results)
        try:
            self.check_store()
        except Damaged:
            self.files.set_aside([self.store.path.name, *_PRODUCTS])
            self.store = Store(self.store.path, self.program)
        else:
            if self.store.records():
                self._stop_leftovers()
                self.export_runs()
            self.files.set_aside(_PRODUCTS)
        self.store.start_afresh(after)

    def _keep_runs(self) -> None:
        try:
            self.check_store()
        except Damaged:
            self._restore()
        self.store.keep_runs()

    def _restore(self) -> None:
        """Rebuild the store from `runs.csv`, and from the folders of this simulator's runs."""
        listed = run_table.read(self.results, list(self.spec.inputs), self.outputs)
        last = run_table.last_number(self.results)
        self.files.set_aside([self.store.path.name, run_table.NAME])
        self.store = Store(self.store.path, self.program)
        folders = run_table.in_folders(self.results).items()
        made = [own for folder, own in folders if self.job(own).folder == folder]
        self.store.restore(list({own.id: own for own in made + listed}.values()), last)
        self.export_runs()
        self.notes.append(f"Restored {len(self.store.records())} run(s).")

    @contextmanager
    def driving(self, fresh: bool = False, keep_runs: bool = False) -> Iterator[None]:
        """Be the only one to plan runs. The lock ends with the process, however that ends."""
        if fresh and keep_runs:
            raise ValueError("Give --fresh or --keep-runs, not both.")
        self.results.mkdir(exist_ok=True)
        with owning(self.results, str(self.path)):
            if fresh:
                self._start_afresh()
            if keep_runs:
                self._keep_runs()
            self.check_simulator()
            self.store.watch_more()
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
        records, names = self.records(), [*self.spec.inputs, *self.outputs]
        with self.files.writing(run_table.NAME) as path:
            run_table.write(path, records, names)
        return path
