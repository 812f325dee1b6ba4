"""Read all that a run gives from its folder: its outputs in any form, and its series."""

from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxcalib.loop.series import SeriesTable
from jaxcalib.simulators import dakota
from jaxcalib.simulators.call_function import RETURNED
from jaxcalib.simulators.instructions import Instructions
from jaxcalib.simulators.markers import Marker
from jaxcalib.simulators.outputs import as_numbers, parse_outputs
from jaxcalib.simulators.supervisor import LOG
from jaxcalib.tables.grids import MAX_TABLE_BYTES
from jaxcalib.tables.series import SeriesSource, read_series, returned_series, told_apart
from jaxcalib.tables.text_files import read_text

MAX_OUTPUT_BYTES = 4 * 2**20


def tail(path: Path, size: int) -> str:
    """The last whole lines within `size` bytes, after an ellipsis if there were others."""
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        start = file.seek(max(0, path.stat().st_size - size))
        text = file.read().decode("utf-8-sig", "replace")
    return "…\n" + text.partition("\n")[2] if start else text


def _written(folder: Path, name: str) -> Path:
    if not (folder / name).is_file():
        raise ValueError(f"ended without writing {name}")
    return folder / name


class ResultFiles(NamedTuple):
    """Where a run leaves its results. Each error completes the sentence "The run ...".

    Attributes:
        inputs, outputs: The names of the run's inputs, and of the outputs in the `output_file`.
        required: Whether `output_file` must be written. If not, the printed output will do.
        function: Whether the simulator is a Python function, whose result stands for that output.
        dakota: Whether `output_file` is Dakota's results file.
        markers, instructions, series: How to find the other results.
    """

    inputs: list[str]
    outputs: list[str]
    output_file: str
    required: bool
    function: bool
    dakota: bool
    markers: dict[str, Marker]
    instructions: list[Instructions]
    series: list[SeriesSource]

    @property
    def files(self) -> set[str]:
        """The files that are read. No run may start with one of them in its folder."""
        sources: list[Any] = [*self.markers.values(), *self.instructions, *self.series]
        return {self.output_file, RETURNED} | {source.file for source in sources if source.file}

    def read(self, folder: Path) -> tuple[dict[str, float], list[SeriesTable]]:
        """The outputs and the series."""
        outputs = self._named(folder) if self.outputs else {}
        text_of = cache(partial(read_text, max_bytes=MAX_TABLE_BYTES))
        for name, marker in self.markers.items():
            file = marker.file or (LOG if self.function else None)
            path = _written(folder, file) if file else self._output_path(folder)
            if (value := marker.find(text_of(path))) is None:
                raise ValueError(f"wrote no value for {name} in {path.name}")
            outputs |= as_numbers([name], [value])
        for each in self.instructions:
            values = each.read(text_of(_written(folder, each.file)))
            outputs |= as_numbers(list(values), list(values.values()))
        tables = [self._series(folder, source) for source in self.series]
        return outputs, told_apart(tables, [source.file or "output" for source in self.series])

    def _output_path(self, folder: Path) -> Path:
        written = self.required or (folder / self.output_file).is_file()
        return _written(folder, self.output_file if written else LOG)

    def _named(self, folder: Path) -> dict[str, float]:
        path = self._output_path(folder)
        if path != folder / LOG and path.stat().st_size > MAX_OUTPUT_BYTES:
            raise ValueError(
                f"wrote more than the limit of {MAX_OUTPUT_BYTES >> 20} MB to {path.name}. Have it "
                "write the outputs to a file of their own"
            )
        text = tail(path, MAX_OUTPUT_BYTES)
        if self.dakota:
            return as_numbers(self.outputs, dakota.read_results(text, self.outputs))
        return parse_outputs(text, self.outputs, self.inputs)

    def _series(self, folder: Path, source: SeriesSource) -> SeriesTable:
        returned = self.function and not source.file
        path = self._output_path(folder) if not source.file else _written(folder, source.file)
        try:
            if not returned:
                return read_series(path, source.file or path.name, source)
            with np.load(_written(folder, RETURNED)) as arrays:
                names = arrays["names"].tolist()
                return returned_series({n: arrays[f"arr_{i}"] for i, n in enumerate(names)}, source)
        except ValueError as error:
            raise ValueError(f"gave series that cannot be read: {error}".rstrip(".")) from None
