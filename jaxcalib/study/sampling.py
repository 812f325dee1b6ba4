"""Take the measured outputs from a run: its single values, and its series at the measured times."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from jaxcalib.loop.series import SeriesTable, by_name, spell_places
from jaxcalib.loop.store import Run
from jaxcalib.study.field import Output


class NotCovered(ValueError):
    """A run has no value at a measured time. The message completes the sentence "The run ..."."""


def values_at(tables: dict[str, SeriesTable], name: str, places: np.ndarray) -> np.ndarray:
    """A series at these places, each of which the run must reach."""
    if name not in tables:
        raise NotCovered(f"gave no series {name!r}")
    table = tables[name]
    if len(gaps := places[np.isnan(values := table.at(name, places))]):
        steps, ends = table.axis.values, [gaps[0], *table.axis.values[[0, -1]]]
        place, first, last = spell_places(ends, table.axis.kind)
        where = f"{table.heading} = {place}, where it was measured"
        if steps[0] <= gaps[0] <= steps[-1]:
            raise NotCovered(f"gave no finite {name} at {where}")
        raise NotCovered(f"gave {name} from {first} to {last}, and so not at {where}")
    return values


class OutputSampler:
    """Gives the `outputs` of a run, whose tables come from `series`."""

    def __init__(
        self, outputs: Sequence[Output], series: Callable[[Run], list[SeriesTable]]
    ) -> None:
        self.size, self._series = len(outputs), series
        self.singles = {i: output.name for i, output in enumerate(outputs) if output.at is None}
        columns = defaultdict(list)
        for index, output in enumerate(outputs):
            if output.at is not None:
                columns[output.name].append(index)
        places = np.array([output.at for output in outputs], float)
        self._places = {name: (np.array(own), places[own]) for name, own in columns.items()}

    def __call__(self, run: Run) -> np.ndarray:
        values, singles = np.empty(self.size), run.outputs or {}
        values[list(self.singles)] = [singles[name] for name in self.singles.values()]
        tables = by_name(self._series(run)) if self._places else {}
        for name, (columns, places) in self._places.items():
            values[columns] = values_at(tables, name, places)
        return values
