"""What the user wrote: a study's file, its measurements and its tables of runs."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from jaxcalib._util.limits import (
    MAX_CANDIDATES,
    MAX_ENVIRONMENTS,
    MAX_OUTPUTS,
    MAX_RUN_NUMBERS,
    MAX_RUNS,
)
from jaxcalib.loop.store import Run
from jaxcalib.study.given import STATUS_NAMES, given_runs, other_columns, refuse_counters
from jaxcalib.study.keys import TableOptions
from jaxcalib.study.measurements import check_fixed, companions, read_measurements
from jaxcalib.study.program import Program
from jaxcalib.study.records import read_axis
from jaxcalib.study.spec import read_spec
from jaxcalib.tables.files import read_table
from jaxcalib.tables.grids import MAX_ROWS, Request
from jaxcalib.tables.headings import match, units_differ
from jaxcalib.tables.joins import Columns, Join, join
from jaxcalib.tables.numerals import is_missing
from jaxcalib.tables.table import Reading, Table


def _check_count(count: int, most: int, place: str, what: str) -> None:
    if count > most:
        raise ValueError(f"{place}: {count:,} {what} are above the limit of {most:,}. Keep fewer.")


class Contents:
    """Tables are read when they are first needed, and without JAX, which is slow to import.

    `readings` has the account of every table that has been read so far.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.spec = path, read_spec(path)
        self.home = path.resolve().parent
        self.results = self.home / f"{path.stem}-results"
        self.program = Program(self.spec, self.home / path.name, self.results)
        self.readings: list[Reading] = []
        self._units: dict[str, dict[str, str]] = {}  # For each name, where each unit was met.

    def varying(self, section: str) -> list[str]:
        """The names of a section's inputs that are not fixed."""
        return self.spec.varying(section)

    def request(
        self, role: str, options: TableOptions, inputs: Sequence[str], outputs: Sequence[str] = ()
    ) -> Request:
        """What to look for in a table that has these inputs and outputs."""
        sds = companions(outputs) if role == "field" else []
        names = list(dict.fromkeys([*inputs, *self.spec.inputs, *outputs, *sds]))
        section = {"tell": "runs", "candidates": "design"}.get(role, role)
        ranges = {name: v.range for name, v in self.spec.inputs.items() if not v.file}
        return Request(
            role,
            f"[{section}]",
            names,
            inputs,
            outputs,
            ranges,
            missing=options.missing,
            not_missing=options.not_missing or (),
            decimal=options.decimal,
            levels=self.spec.levels,
        )

    def _read(
        self,
        files: list[str],
        options: TableOptions,
        request: Request,
        others: Sequence[Table] = (),
    ) -> list[Table]:
        """The tables in some files. A workbook's sheet is not one that the `others` are in."""
        tables: dict[tuple[Path, str | None], Table] = {}
        for file, sheet in options.places(files):
            path = (self.home / file).resolve()
            taken = [o.grid.sheet for o in others if (self.home / o.grid.file).resolve() == path]
            table = read_table(self.home / file, file, request, sheet, taken)
            if tables.setdefault((path, table.grid.sheet), table) is not table:
                raise ValueError(f"{request.section} names {table.label} twice. Name it once.")
        return list(tables.values())

    def account_for(self, tables: Sequence[Table]) -> None:
        """Note what was read, and refuse a column whose unit is not that of its namesakes."""
        for table in tables:
            for name in table.used:
                unit, places = table.unit(name), self._units.setdefault(name, {})
                if others := [other for other in places if units_differ(other, unit)]:
                    raise ValueError(
                        f"{name!r} is in {others[0]!r} in {places[others[0]]}, but in {unit!r} in "
                        f"{table.label}. Units are not converted: convert one column, or if the "
                        "unit is the same, spell it alike."
                    )
                places.setdefault(unit, table.label)
        self.readings += [table.reading for table in tables]

    @cached_property
    def _run_tables(self) -> list[Table]:
        spec = self.spec
        varying = [name for name in spec.inputs if name not in spec.fixed]
        request = self.request("runs", spec.runs, varying, self.program.outputs)
        return self._read(spec.runs.files, spec.runs, request)

    @cached_property
    def _simulated(self) -> list[str]:
        """The outputs as declared, or else every column of the runs that could be one."""
        return self.program.outputs or other_columns(self._run_tables, [*self.spec.inputs])

    @cached_property
    def _field_tables(self) -> list[Table]:
        if self.by_records:
            return self.record_tables()
        field = self.spec.field
        request = self.request("field", field, self.varying("controls"), self._simulated)
        return self._read(field.files, field, request, self._run_tables)

    @property
    def by_records(self) -> bool:
        """Whether the measurements are of series, or in a long table."""
        return bool(self.spec.simulator.series or self.spec.field.long)

    @property
    def axes(self) -> list[str]:
        """The names of the series' axes."""
        return list(dict.fromkeys(entry.axis for entry in self.spec.simulator.series))

    def record_tables(self) -> list[Table]:
        """The field tables of such a study, with none of their rows left out yet."""
        field, long = self.spec.field, self.spec.field.long
        labels = list(filter(None, [long.name, long.group])) if long else []
        inputs = [*self.varying("controls"), *self.axes, *labels]
        request = self.request("field", field, inputs, [long.value] if long else [])
        request = request._replace(
            names=[*request.names, *self.outputs], date_order=field.date_order, labels=labels
        )
        return self._read(field.files, field, request, self._run_tables)

    @property
    def measured(self) -> bool:
        """Whether there are measurements yet."""
        return any((self.home / file).exists() for file in self.spec.field.files) and any(
            len(table.row_numbers) for table in self._field_tables
        )

    @property
    def is_robust(self) -> bool:
        """Whether the study can only be, or is set up to be, about the environment."""
        asked = "robust" in self.spec.model_fields_set or not self.spec.field.files
        return asked and bool(self.varying("environment"))

    def check_tables(self) -> None:
        """Read the tables now, so that a mistake in one is reported before JAX has started."""
        self.given, self.environment  # noqa: B018
        if self.measured and self.by_records:
            self._check_axes()
        elif self.measured:
            self.field  # noqa: B018
        if (file := self.spec.design.candidates) and (self.home / file).exists():
            self.candidates  # noqa: B018

    def _check_axes(self) -> None:
        """Check as much of the measurements as can be before a run has shown its series."""
        for table in self._field_tables:
            for axis in filter(table.has, self.axes):
                read_axis(table, axis, self.spec)
            if (
                self.axes
                and not any(map(table.has, [*self.axes, *self.outputs]))
                and not self.spec.field.long
            ):
                raise table.lacks(self.axes[0])

    def _is_measured(self, name: str) -> bool:
        tables = (table for table in self._field_tables if table.has(name))
        return any(not all(map(is_missing, table.columns[table.index(name)])) for table in tables)

    @cached_property
    def outputs(self) -> list[str]:
        """What a run returns: as declared, or else the columns that the tables share."""
        spec, cost = self.spec, self.spec.robust.cost
        if spec.simulator.runnable or spec.simulator.outputs:
            return self.program.outputs
        if spec.field.long or not self.measured:
            columns = [] if cost else self._simulated
        elif spec.runs.files:
            columns = list(filter(self._is_measured, self._simulated))
        else:
            columns = other_columns(self._field_tables, [*spec.inputs])
        if cost and not match(columns, [cost]):
            columns = [*columns, cost]
        if not columns:
            raise ValueError(
                f"{self.path} has no outputs. Name them with [simulator] outputs, or give the runs "
                "and the field file a column of numbers in common; the runs have "
                f"{self._simulated[:8] or 'none'}."
            )
        _check_count(len(columns), MAX_OUTPUTS, str(self.path), "outputs")
        refuse_counters(self._run_tables, columns)
        return columns

    @cached_property
    def field(self) -> Columns:
        """The controls, each output that was measured, and its `_sd` (NaN where there is none)."""
        if not self.spec.field.files:
            raise ValueError(f'{self.path} has no measurements. Add [field] file = "field.csv".')
        tables, cost = self._field_tables, self.spec.robust.cost
        names = [*self._simulated, *self.outputs]
        for table in tables:
            table.look_for([*self.spec.inputs, *names, *companions(names)])
        outputs = [name for name in self.outputs if name != cost or self._is_measured(name)]
        if not outputs:
            raise tables[-1].lacks(self.outputs[0])
        columns = read_measurements(tables, self.spec, outputs)
        _check_count(len(columns[outputs[0]]), MAX_ROWS, "[field] file", "rows")
        self.account_for(tables)
        return columns

    @cached_property
    def given(self) -> list[Run]:
        """The runs in the user's own tables. One with a blank output has failed."""
        if not (tables := self._run_tables):
            return []
        for table in tables:
            table.look_for([*self.spec.inputs, *self.outputs, *STATUS_NAMES])
        parts = join(tables, tables[0].request.inputs, self.outputs)
        _check_count(count := sum(map(len, parts)), MAX_RUNS, "[runs] files", "runs")
        _check_count(count * len(self.outputs), MAX_RUN_NUMBERS, "[runs] files", "results")
        runs = [run for part in parts for run in given_runs(part, self.spec, self.outputs)]
        self.account_for(tables)
        return runs

    def _points(
        self, role: str, file: str, options: TableOptions, section: str, most: int
    ) -> np.ndarray:
        """A table of a section's inputs alone, `[rows, inputs]`."""
        names = self.varying(section)
        part = Join(self._read([file], options, self.request(role, options, names)), ())
        if options.missing:
            part.leave_out(np.isnan(part.matrix(names)).any(axis=1), "a value is missing")
        if not len(part):
            raise ValueError(f"{part.tables[0].label} has no rows of {', '.join(names)}.")
        _check_count(len(part), most, part.tables[0].label, "rows")
        inputs = getattr(self.spec, section)
        check_fixed(part, {name: v for name, v in self.spec.fixed.items() if name in inputs})
        points = part.inputs(names)
        self.account_for(part.tables)
        return points

    @cached_property
    def environment(self) -> Columns | None:
        """The environment's samples, if it is a file."""
        if not (source := self.spec.environment_file):
            return None
        points = self._points(
            "environment", str(source.file), source, "environment", MAX_ENVIRONMENTS
        )
        return dict(zip(self.varying("environment"), points.T, strict=True))

    @cached_property
    def candidates(self) -> np.ndarray | None:
        """The points that a design may choose from, `[points, controls]`, if there is a file."""
        design = self.spec.design
        if not design.candidates or not self.varying("controls"):
            return None
        return self._points("candidates", design.candidates, design, "controls", MAX_CANDIDATES)
