"""Line a study's measurements up with what its first runs gave."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxcalib.loop.series import SeriesTable, by_name
from jaxcalib.study.field import FieldData, Records
from jaxcalib.study.noise import name_stem
from jaxcalib.study.records import RecordReader, Simulated, is_held_out
from jaxcalib.study.sampling import NotCovered, values_at
from jaxcalib.study.spec import Spec
from jaxcalib.tables.table import Table

# Series of one kind share their errors if they are within this factor in spread and in roughness.
_ALIKE = 3.0
# A series that two runs both give to this share of its size is an input that is passed through.
_ECHO = 1e-6


class FieldComparison(NamedTuple):
    """The measurements that are `fitted`, and those that are `held_out` for validation."""

    fitted: FieldData
    held_out: Records


def simulated(spec: Spec, singles: Sequence[str], tables: Sequence[SeriesTable]) -> Simulated:
    """What the simulator gives, judging by the `tables` of one run."""
    pairs = zip(spec.simulator.series, tables, strict=True)
    axes = {name: entry.axis for entry, table in pairs for name in table.names}
    # A table may echo an input, or have a column for an output that is also read by itself.
    taken = {*singles, *spec.variables}
    taken |= set(filter(spec.is_derivative, axes))
    series = {name: table for name, table in by_name(tables).items() if name not in taken}
    return Simulated(series, {name: axes[name] for name in series}, singles)


def _series_in(records: Records) -> dict[str, Records]:
    names = dict.fromkeys(records.name[~np.isnan(records.at)])
    return {name: records.only(records.name == name) for name in names}


def check_covered(records: Records, runs: Sequence[list[SeriesTable]]) -> None:
    """Refuse measurements at times that none of these `runs` reaches."""
    series, reasons = _series_in(records), []
    for tables in map(by_name, runs):
        try:
            for name, own in series.items():
                values_at(tables, name, np.sort(own.at))
            return
        except NotCovered as error:
            reasons.append(error)
    if reasons:
        raise NotCovered(
            f"The simulator {reasons[0]}. Nothing is extrapolated: check the units of the axis, "
            "lengthen the run, or leave those measurements out with calibrate = [first, last] in "
            "[field]."
        )


def echoes(records: Records, runs: Sequence[list[SeriesTable]]) -> list[str]:
    """The series that the `runs` all give just as the field file has them, such as a forcing."""

    def is_echo(name: str, own: Records) -> bool:
        given = [tables[name].at(name, own.at) for tables in map(by_name, runs) if name in tables]
        slack = _ECHO * np.abs(own.y).max()
        return len(given) > 1 and bool((np.abs(np.array(given) - own.y) <= slack).all())

    return [name for name, own in _series_in(records).items() if is_echo(name, own)]


def _sizes(own: Records) -> np.ndarray:
    """The logs of a series' spread, and of its typical second difference."""
    y = own.y[np.lexsort((own.at, *own.x.T))]
    roughness = np.abs(np.diff(y, 2)).mean() if len(y) > 2 else 0.0
    return np.log(np.array([y.std(), roughness]) + 1e-300)


def _with_groups(records: Records) -> Records:
    """Each series with the group whose errors it shares, which is named after its first."""
    leaders: dict[str, np.ndarray] = {}
    group = records.group.copy()
    for name, own in _series_in(records).items():
        sizes = _sizes(own)
        kin = (other for other in leaders if name_stem(other) == name_stem(name))
        alike = (other for other in kin if np.abs(leaders[other] - sizes).max() < np.log(_ALIKE))
        leader = next(alike, name)
        leaders.setdefault(leader, sizes)
        group[records.name == name] = own.group[0] or leader
    return records._replace(group=group)


def compare(
    spec: Spec, tables: Sequence[Table], known: Simulated, passed_over: Sequence[str]
) -> FieldComparison:
    """The measurements in the field `tables` of the outputs that are `known`."""
    records = RecordReader(spec, known, passed_over).read(tables)
    if (held_out := is_held_out(spec, records.at)).all():
        raise ValueError("[field] leaves no measurement to fit. Shorten the validate window.")
    fitted = FieldData.of_records(_with_groups(records.only(~held_out)), known.names)
    return FieldComparison(fitted, records.only(held_out))
