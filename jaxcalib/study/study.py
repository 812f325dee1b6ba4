"""A study with its stored runs and its folder of results."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from jaxcalib.loop.series import SeriesTable
from jaxcalib.loop.sqlite import DamagedStore, SQLiteStore
from jaxcalib.loop.store import Run
from jaxcalib.simulators.jobs import Job, JobResult, alone, ended, forget, prune
from jaxcalib.simulators.locks import owning
from jaxcalib.study import run_table
from jaxcalib.study.comparison import FieldComparison, check_covered, compare, echoes, simulated
from jaxcalib.study.contents import Contents
from jaxcalib.study.definition import Definition
from jaxcalib.study.field import FieldData, Records
from jaxcalib.study.folder import ResultsFolder
from jaxcalib.tables.table import Table

# The files that are derived from the runs, and so are set aside with them.
_PRODUCTS = (
    run_table.NAME,
    "posterior.csv",
    "forecast.csv",
    "best",
    "report.html",
    "calibration.npz",
    "robust.npz",
    "design.npz",
)
# This many finished runs show which series there are, and how far they reach.
WITNESSES = 3
RETRY = "If the inputs were not at fault, run again with --retry-failed."
_RESTORE = (
    "Put a backup of it in place; or run again with --keep-runs to restore the runs from runs.csv "
    "and their folders, or with --fresh to start anew. Both keep those files."
)


def record_result(run: Run, result: JobResult) -> None:
    """Write how a job ended into its `run`."""
    run.status, run.outputs, run.seconds = result.status, result.outputs, result.seconds
    run.error, run.series = result.reason or None, list(result.series)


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
        spec = self.spec
        self.simulator = Definition(self.program)
        self.seed = spec.seed if seed is None else seed
        self.budget = budget or spec.runs.budget
        self.retry_failed, self.stop = retry_failed, self.results / "stop"
        tables = [*spec.field.files, *spec.runs.files, spec.design.candidates]
        tables += [variable.file for variable in spec.environment.values()]
        self.files = ResultsFolder(self.results, (self.home / name for name in tables if name))
        self.notes = self.files.notes

    @cached_property
    def store(self) -> SQLiteStore:
        """The runs that were made or asked for here."""
        return SQLiteStore(self.results / "runs.sqlite", self.simulator)

    def check_store(self) -> None:
        """Refuse to go on with a store that has lost runs, whose other traces would be replaced."""
        # The traces are read first, since a command at work stores a run before it leaves any.
        traced = run_table.last_number(self.results)
        certain = run_table.last_number(self.results, self.files.is_untouched(run_table.NAME))
        try:
            stored = self.store.last_number()
            self.store.runs()
        except DamagedStore as error:
            raise DamagedStore(f"{error} {_RESTORE}") from error
        # A user may have typed rows into the table, which matter only if nothing else is left.
        if stored < (certain if stored else traced):
            raise DamagedStore(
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
        now = Definition(replace(self.program))
        if changes := now.changes_since(self.simulator.definition, self.store.series_names):
            raise ValueError(
                f"The simulator changed while its runs were being made: {', '.join(changes)}. Run "
                "again with --fresh, or with --keep-runs if the change does not affect them."
            )

    def runs(self) -> list[Run]:
        """All runs: the tables', then the stored ones, with any results that their folders hold."""
        stored = self.store.runs()
        if self.spec.simulator.runnable:
            for run in stored:
                result = ended(self.job(run)) if run.status == "pending" else None
                if result and result.status != "refused":
                    record_result(run, result)
        return self.given + stored

    def witnesses(self) -> list[list[SeriesTable]]:
        """The series of the first few runs that finished, which show what the simulator gives."""
        done = [run for run in self.runs() if run.status == "done"] if self.axes else []
        return [self.store.series(run) for run in done[:WITNESSES]]

    def compared(self) -> tuple[FieldComparison, list[Table], list[str]]:
        """The measurements beside the runs so far, their tables, and the series passed over."""
        runs = self.witnesses()
        if not self.spec.field.files:
            raise ValueError(f'{self.path} has no measurements. Add [field] file = "field.csv".')
        known = simulated(self.spec, self.outputs, runs[0] if runs else [])
        result = compare(self.spec, tables := self.record_tables(), known, ())
        passed_over = echoes(result.fitted.records, runs)
        if passed_over:
            result = compare(self.spec, tables := self.record_tables(), known, passed_over)
        check_covered(Records.joined([result.fitted.records, result.held_out]), runs)
        return result, tables, passed_over

    @cached_property
    def comparison(self) -> FieldComparison:
        """The measurements. Those of series can be read only once a run has finished."""
        if not self.by_records:
            names = [name for name in self.outputs if name in self.field]
            fitted = FieldData.of_columns(self.field, self.varying("controls"), names)
            return FieldComparison(fitted, fitted.records.only(np.zeros(0, int)))
        result, tables, passed_over = self.compared()
        self.account_for(tables)
        if passed_over:
            self.notes.append(
                f"{', '.join(passed_over)}: not fitted, as the runs repeat the field file's values."
            )
        return result

    @property
    def comparable(self) -> bool:
        """Whether there are measurements, and any runs that it takes to read them."""
        return self.measured and (not self.axes or any(r.status == "done" for r in self.runs()))

    def prune(self) -> int:
        """Empty the folders of the finished runs that are stored, and count them."""
        done = [run for run in self.store.runs() if run.status == "done"]
        for run in done:
            prune(self.folder_of(run))
        return len(done)

    def folder_of(self, run: Run) -> Path:
        """The folder of a stored run."""
        assert run.id is not None
        return self.program.folder_of(run.id, run.inputs, self.store.origin)

    def job(self, run: Run) -> Job:
        """The job of a stored run."""
        assert run.id is not None
        return self.program.job(run.id, run.inputs, self.store.origin, self.simulator.watched)

    def retry(self, runs: list[Run]) -> None:
        """Make these stored runs pending again, so that their failures count for nothing."""
        if self.spec.simulator.runnable:
            for run in runs:
                forget(self.job(run))
        self.store.save([Run(id=run.id) for run in runs])

    def _stop_leftovers(self) -> None:
        """Stop the runs that a killed command has left going."""
        if self.spec.simulator.runnable:
            self.stop.touch()
            for run in self.store.runs():
                if run.status == "pending" and (job := self.job(run)).folder.exists():
                    with alone(job):
                        pass

    def _start_afresh(self) -> None:
        after = run_table.last_number(self.results)
        try:
            self.check_store()
        except DamagedStore:
            self.files.set_aside([self.store.path.name, *_PRODUCTS])
            self.store = SQLiteStore(self.store.path, self.simulator)
        else:
            if self.store.runs():
                self._stop_leftovers()
                self.export_runs()
            self.files.set_aside(_PRODUCTS)
        self.store.start_afresh(after)

    def _keep_runs(self) -> None:
        try:
            self.check_store()
        except DamagedStore:
            self._restore()
        self.store.accept_changes()

    def _restore(self) -> None:
        """Rebuild the store from `runs.csv`, and from the folders of this simulator's runs."""
        listed = run_table.read(self.results, self.spec, self.outputs)
        if self.axes:  # The table holds no series, so they are read again or made again.
            listed = [
                Run(id=r.id, kind=r.kind, inputs=r.inputs) if r.status == "done" else r
                for r in listed
            ]
        last = run_table.last_number(self.results)
        self.files.set_aside([self.store.path.name, run_table.NAME])
        self.store = SQLiteStore(self.store.path, self.simulator)
        folders = run_table.in_folders(self.results, self.spec).items()
        made = [run for folder, run in folders if self.job(run).folder == folder]
        self.store.restore(list({run.id: run for run in made + listed}.values()), last)
        self.export_runs()
        self.notes.append(f"Restored {len(self.store.runs())} run(s).")

    @contextmanager
    def locked(self, fresh: bool = False, keep_runs: bool = False) -> Iterator[None]:
        """Hold the lock for planning runs. The lock ends with the process, however that ends."""
        if fresh and keep_runs:
            raise ValueError("Give --fresh or --keep-runs, not both.")
        self.results.mkdir(exist_ok=True)
        with owning(self.results, str(self.path)):
            if fresh:
                self._start_afresh()
            if keep_runs:
                self._keep_runs()
            self.check_simulator()
            untried = all(run.failed for run in self.store.runs())
            self.store.extend_definition(self.simulator.reached_files(with_data=untried))
            self.stop.unlink(missing_ok=True)
            yield

    def counts(self) -> dict[str, int]:
        """How many runs there are of each status; `failed` includes those that `timed_out`."""
        count = Counter(run.status for run in self.runs())
        return {
            "done": count["done"],
            "failed": count["failed"] + count["timed out"],
            "timed_out": count["timed out"],
            "pending": count["pending"],
            "asked": count["asked"],
        }

    def export_runs(self) -> Path:
        """Write every run to `runs.csv`."""
        with self.files.writing(run_table.NAME) as path:
            run_table.write(path, self.runs(), self.spec, self.outputs)
        return path
