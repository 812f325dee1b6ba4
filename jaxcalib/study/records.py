"""Read measurements of series, or in a long table, and match them with the outputs by name."""

import difflib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxcalib._util.text import suggestion
from jaxcalib.loop.series import Axis, SeriesTable
from jaxcalib.study.field import Records
from jaxcalib.study.given import other_columns
from jaxcalib.study.measurements import check_unused_inputs, companions, own_sd
from jaxcalib.study.sections import Window
from jaxcalib.study.spec import Spec
from jaxcalib.tables.headings import heading, match, units_differ
from jaxcalib.tables.joins import Join
from jaxcalib.tables.table import Table

# An unread column whose name is this like that of an unmeasured series is taken for a slip.
_ALIKE = 0.8


class Simulated(NamedTuple):
    """What a run gives: the table and the `axes` of each series, and the single values' names."""

    series: Mapping[str, SeriesTable]
    axes: Mapping[str, str]
    singles: Sequence[str]

    @property
    def names(self) -> list[str]:
        """All of them."""
        return [*self.singles, *self.series]


class _Source(NamedTuple):
    """The `column` and the `rows` of a table that measure the output of this `name`."""

    name: str
    column: str
    rows: np.ndarray


def _within(places: np.ndarray, windows: Sequence[Window]) -> np.ndarray:
    inside = [(window.low <= places) & (places <= window.high) for window in windows]
    return np.any([np.zeros(len(places), bool), *inside], axis=0)


def is_held_out(spec: Spec, places: np.ndarray) -> np.ndarray:
    """Whether each place on the axis is for validation, and so is never fitted."""
    return _within(places, spec.field.validation or ())


def read_axis(table: Table, name: str, spec: Spec) -> Axis:
    """The table's axis, which must be of the windows' kind."""
    axis = table.axis(name)
    for window in [*(spec.field.calibrate or ()), *(spec.field.validation or ())]:
        if window.dated == (axis.kind == "numbers") and len(table):
            kind = "dates" if window.dated else "numbers"
            raise ValueError(
                f"[field] has a window of {kind}, but {name!r} in {table.label} does not hold "
                f"{kind}. Write the window as the file has its axis."
            )
    return axis


def _check_alike(table: Table, name: str, axis: Axis, simulated: SeriesTable) -> None:
    """Refuse a measured axis that may not mean what the simulator's does."""
    if not len(table):
        return
    kinds = {axis.kind, simulated.axis.kind}
    both = f"{table.label} has {name!r} as {axis.kind}, and the simulator as {simulated.axis.kind}"
    if "numbers" in kinds and len(kinds) > 1:
        raise ValueError(f"{both}. Have both give numbers, or both dates.")
    if kinds == {"dates", "zoned dates"}:
        raise ValueError(f"{both}. Give both a time zone, or neither.")
    if axis.kind == "numbers" and units_differ(
        unit := heading(simulated.heading).unit, table.unit(name)
    ):
        raise ValueError(
            f"{table.label} has {name!r} in {table.unit(name)!r}, and the simulator in {unit!r}. "
            "Units are not converted: convert one, or if the unit is the same, spell it alike."
        )


class RecordReader:
    """Reads a study's field tables, apart from the outputs that are `passed_over`."""

    def __init__(self, spec: Spec, simulated: Simulated, passed_over: Collection[str] = ()) -> None:
        self.spec, self.field, self.simulated = spec, spec.field, simulated
        ignored = match(self.field.ignore, simulated.names)
        self.passed_over = {*passed_over, *ignored}
        self.axes = list(dict.fromkeys(simulated.axes.values()))
        self.known = [*spec.inputs, *self.axes]

    def read(self, tables: Sequence[Table]) -> Records:
        """The measurements in the windows, those for validation among them."""
        names = list(self.field.file) if isinstance(self.field.file, dict) else [None] * len(tables)
        parts = [part for pair in zip(tables, names, strict=True) for part in self._records(*pair)]
        if not any(len(part.y) for part in parts):
            window = " in the calibrate window" if self.field.calibrate else ""
            raise ValueError(
                f"{tables[0].label} has no measurements{window}; fill in one of "
                f"{', '.join(self.simulated.names[:8])}."
            )
        records = Records.joined(parts)
        if not self.field.long:
            self._refuse_slips(tables, set(records.name))
        return records

    def _refuse_slips(self, tables: Sequence[Table], measured: set[str]) -> None:
        unmeasured = {heading(n).loose: n for n in self.simulated.names if n not in measured}
        for table in tables:
            ignored = match(table.header, [*self.field.ignore, *table.matches])
            taken = {*table.used.values(), *(i for indices in ignored.values() for i in indices)}
            for cell in (cell for index, cell in enumerate(table.header) if index not in taken):
                if close := difflib.get_close_matches(heading(cell).loose, unmeasured, 1, _ALIKE):
                    raise ValueError(
                        f"{table.label}: column {cell!r} is no output, but is spelt much like "
                        f"{unmeasured[close[0]]!r}. Rename it, or list it in [field] ignore."
                    )

    def _wide(self, table: Table) -> list[_Source]:
        names = self.simulated.names
        table.look_for([*self.known, *names, *companions([heading(n).name for n in names])])
        if not (found := list(filter(table.has, names))):
            raise ValueError(
                f"{table.label} has no column for any output. Those are {', '.join(names[:8])}, "
                f"and its columns {', '.join(table.header[:8])}. Rename a column; or if the "
                f'file holds one series, write file = {{ "{names[-1]}" = "{table.grid.file}" }}.'
            )
        return [_Source(name, name, np.arange(len(table))) for name in found]

    def _of_one_series(self, table: Table, wanted: str) -> list[_Source]:
        if not (names := list(match([wanted], self.simulated.names))):
            mend = suggestion(wanted, self.simulated.names)
            raise ValueError(f"[field] file: {wanted!r} is no output; {mend}")
        columns = other_columns([table], [*self.known, *self.field.ignore])
        columns = names if match(table.header, names) else columns
        if len(columns) != 1:
            raise ValueError(
                f"{table.label} has {len(columns)} columns of numbers that could be {wanted!r}. "
                f"Call one of them {wanted!r}, or list the others in [field] ignore."
            )
        table.look_for([*self.known, *columns, *companions([heading(columns[0]).name])])
        return [_Source(names[0], columns[0], np.arange(len(table)))]

    def _long(self, table: Table) -> list[_Source]:
        long = self.field.long
        assert long is not None
        optional = filter(None, [long.sd or "sd", long.group])
        table.look_for([*self.known, long.name, long.value, *companions([long.value]), *optional])
        rows = defaultdict(list)
        for row, label in enumerate(table.cells(long.name)):
            rows[label].append(row)
        labels, sources = list(rows), []
        # A table may spell one name in several ways, each of which matches in a turn of its own.
        while found := match(labels, [*self.simulated.names, *self.field.ignore]):
            for name, indices in found.items():
                if name in self.simulated.series or name in set(self.simulated.singles):
                    own = np.array([row for index in indices for row in rows[labels[index]]])
                    sources.append(_Source(name, long.value, own))
            matched = {index for indices in found.values() for index in indices}
            labels = [label for index, label in enumerate(labels) if index not in matched]
        for label in labels:
            if any(table.only(np.array(rows[label])).cells(long.value)):
                raise ValueError(
                    f"{table.where(rows[label][0], long.name)}: {label!r:.40} is no output; "
                    f"{suggestion(label, self.simulated.names)} Or list it in [field] ignore."
                )
        return sources

    def _records(self, table: Table, series: str | None) -> Iterator[Records]:
        """The measurements in one table. The rows that give none are left out, with the reason."""
        if self.field.long:
            sources = self._long(table)
        else:
            sources = self._of_one_series(table, series) if series else self._wide(table)
        sources = [source for source in sources if source.name not in self.passed_over]
        check_unused_inputs(Join([table], ()), self.spec)
        needed = {self.simulated.axes.get(source.name) for source in sources}
        axes = {name: read_axis(table, name, self.spec) for name in self.axes if name in needed}
        used, outside, held_out = np.zeros((3, len(table)), bool)
        for source in sources:
            places = np.full(len(table), np.nan)
            if axis := self.simulated.axes.get(source.name):
                _check_alike(table, axis, axes[axis], self.simulated.series[source.name])
                places = axes[axis].values
            # What lies outside the windows is not read, so a warm-up may hold anything.
            rows, at = source.rows, places[source.rows]
            wanted = is_held_out(self.spec, at) | _within(at, self.field.calibrate or ())
            wanted |= np.isnan(at) | (not self.field.calibrate)
            outside[rows[~wanted]] = True
            rows = rows[wanted]
            records, measured = self._measured(table, source._replace(rows=rows), places[rows])
            if axis and len(lacking := rows[measured & np.isnan(places[rows])]):
                place = table.where(lacking[0], axis)
                raise ValueError(f"{place} has no value. Fill it in, or delete the row.")
            used[rows[measured]] = True
            held_out[rows[measured]] = is_held_out(self.spec, records.at)
            yield records
        if held_out.any():
            table.notes.append(f"{held_out.sum():,} of the rows used are for validation alone")
        table.leave_out(outside & ~used, "outside the windows")
        table.leave_out(~used[used | ~outside], "nothing measured")

    def _measured(
        self, whole: Table, source: _Source, at: np.ndarray
    ) -> tuple[Records, np.ndarray]:
        """The records of one output, and which of its rows have a value."""
        name, column, long = source.name, source.column, self.field.long
        table = whole.only(source.rows)
        y, side = table.numbers(column, limits=True), table.sides(column)
        if units_differ(heading(name).unit, table.unit(column)):
            raise ValueError(
                f"{table.label} has {name!r} in {table.unit(column)!r}. Units are not converted: "
                "convert the values, or if the unit is the same, spell it alike."
            )
        table.refuse_merged(column, y)
        table.refuse_codes(column, np.where(side == 0, y, np.nan), np.zeros(0))
        part = Join([table.only(measured := ~np.isnan(y))], ())
        stem, count = heading(column).name, len(part)
        sd = (long.sd or "sd") if long and (long.sd or table.has("sd")) else f"{stem}_sd"
        if long and long.sd:
            table.index(sd)
        counted = "binomial" in str(self.field.errors) and table.has(f"{stem}_trials")
        group = part.tables[0].cells(long.group) if long and long.group else [""] * count
        return Records(
            part.inputs(self.spec.varying("controls")),
            np.full(count, name, object),
            np.array(group, object),
            at[measured],
            y[measured],
            own_sd(part, column, sd),
            side[measured],
            part.numbers(f"{stem}_trials") if counted else np.full(count, np.nan),
        ), measured
