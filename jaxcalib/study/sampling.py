"""Take the measured outputs from a run: its single values, and its series at the measured times."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from jaxcalib.loop.series import SeriesTable, by_name, spell_places
from jaxcalib.loop.store import Run
from jaxcalib.simulators.call_function import derivative
from jaxcalib.study.field import Output
from jaxcalib.study.spec import Spec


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
        if lacking := [name for name in self.singles.values() if name not in singles]:
            raise NotCovered(f"gave no {lacking[0]}")
        values[list(self.singles)] = [singles[name] for name in self.singles.values()]
        tables = by_name(self._series(run)) if self._places else {}
        for name, (columns, places) in self._places.items():
            values[columns] = values_at(tables, name, places)
        return values


class JacobianSampler:
    """Gives the derivatives `[q, p]` of a run's `outputs`, in the parameters that vary."""

    def __init__(
        self, spec: Spec, outputs: Sequence[Output], series: Callable[[Run], list[SeriesTable]]
    ) -> None:
        names, varying = spec.differentiated, spec.varying("parameters")
        entries = [
            Output(derivative(each.name, name), each.at) for each in outputs for name in names
        ]
        self.entries = OutputSampler(entries, series)
        # The simulator differentiates in what it receives, which may be tied and scaled.
        self._chain = np.zeros((len(names), len(varying)))
        for row, name in zip(self._chain, names, strict=True):
            variable = spec.parameters[name]
            row[varying.index(variable.tied or name)] = variable.scale

    def __call__(self, run: Run) -> np.ndarray | None:
        """`None` for a run without them, such as one from a table."""
        try:
            return self.entries(run).reshape(-1, len(self._chain)) @ self._chain
        except NotCovered:
            return None
