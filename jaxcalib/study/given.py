"""The runs in a user's tables: which columns are outputs, and how each run ended."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxcalib.loop.store import Run
from jaxcalib.study.measurements import companions
from jaxcalib.study.spec import Spec
from jaxcalib.tables.headings import heading, match
from jaxcalib.tables.joins import Join, are_labels, differs, keys
from jaxcalib.tables.numerals import is_blank, is_failure, is_quantity
from jaxcalib.tables.table import Table

# The columns that may say how a run ended, unless the study has a use for the name.
_VERDICTS = ("converged", "success")
STATUS_NAMES = ("run_status", "status", *_VERDICTS)
_YES, _NO = {"true", "t", "yes", "y", "1"}, {"false", "f", "no", "n", "0"}
_FINISHED = {"ok", "done", "complete", "completed", "finished", "success", "converged"}
_UNFINISHED = {"pending", "asked", "queued", "running"}
# This many consecutive whole numbers are unlikely to be a simulator's results.
_LEAST_COUNT = 5


def other_columns(tables: Sequence[Table], inputs: Sequence[str]) -> list[str]:
    """The headings of the columns of numbers that are not inputs, labels, or about another."""
    headings: list[str] = []
    for table in tables:
        known = match(table.header, [*inputs, *headings, "run_seconds"])
        taken = {index for indices in known.values() for index in indices}
        headings += dict.fromkeys(
            cell.lstrip("#' ")
            for index, (cell, column) in enumerate(zip(table.header, table.columns, strict=True))
            if index not in taken
            and any(map(is_quantity, column))
            and not heading(cell).is_unnamed
            and not are_labels(table, index)
        )
    sds = {heading(name).loose for name in companions([*inputs, *headings])}
    return [name for name in headings if heading(name).loose not in sds]


def refuse_counters(tables: Sequence[Table], outputs: Sequence[str]) -> None:
    """Refuse to take a column that only counts the runs for one of several outputs."""
    for table in tables:
        for name, (index, *_) in match(table.header, outputs if len(outputs) > 1 else ()).items():
            column, count = table.columns[index], len(table)
            if count >= _LEAST_COUNT and all(map(str.isdecimal, column)):
                start = int(min(column, key=float))
                if set(keys(table, index)) == set(range(start, start + count)):
                    raise ValueError(
                        f"{table.label}: column {name!r} counts the rows, and may be no output. "
                        "Name the outputs with [simulator] outputs, or call this column `run`."
                    )


class Endings(NamedTuple):
    """How the runs of a table ended.

    Attributes:
        values: `[runs, outputs]`, with NaN where there is none.
        blank: Likewise: where a cell is empty or NA, which says nothing of a failure.
        failed: `[runs]`: NaN, a code of `missing`, or a word for it in an output or the status.
        unfinished: `[runs]`: where the status says so, and no output is there yet.
    """

    values: np.ndarray
    blank: np.ndarray
    failed: np.ndarray
    unfinished: np.ndarray


def _statuses(part: Join, taken: Sequence[str]) -> tuple[str, list[str]]:
    """The name of the column that says how the runs ended, and its cells in lower case."""
    names = [name for name in STATUS_NAMES if part.has(name) and name not in taken]
    columns = {n: [cell.casefold() for cell in part.holder(n).cells(n)] for n in names}
    first = next((name for name in names if name not in _VERDICTS), "")
    statuses = columns.get(first, [""] * len(part))
    for verdicts in (columns[name] for name in names if name in _VERDICTS):
        if all(cell in _YES | _NO or is_blank(cell) for cell in verdicts):
            pairs = zip(verdicts, statuses, strict=True)
            statuses = ["failed" if a in _NO and b not in _UNFINISHED else b for a, b in pairs]
    return first, statuses


def read_endings(part: Join, spec: Spec, outputs: Sequence[str], earlier: np.ndarray) -> Endings:
    """Each row's outputs. `earlier` results, `[runs, outputs]`, help to tell a code from data."""
    values = part.matrix(outputs, failures=True)
    blank, codes = np.isnan(values), {str(code).casefold() for code in spec.runs.missing or ()}
    for column in np.flatnonzero(blank.any(axis=0)).tolist():
        cells = part.holder(outputs[column]).cells(outputs[column])
        for row in np.flatnonzero(blank[:, column]).tolist():
            blank[row, column] = is_blank(cells[row]) and cells[row].casefold() not in codes
    name, statuses = _statuses(part, [*outputs, *spec.inputs])
    failed = (np.isnan(values) & ~blank).any(axis=1) | np.fromiter(map(is_failure, statuses), bool)
    part.check_results(outputs, np.vstack([np.where(failed[:, None], np.nan, values), earlier]))
    empty = blank.all(axis=1)
    # Where some runs are marked as finished, any other word may mark one that is not.
    unclear = {"queued", "running"}
    if _FINISHED.intersection(statuses):
        unclear |= (
            {word for word in statuses if not is_blank(word)} - _FINISHED - {"pending", "asked"}
        )
    for row, status in enumerate(statuses):
        if status in unclear and not (empty[row] or failed[row]):
            raise ValueError(
                f"{part.holder(name).where(row, name)} is {status!r}, so the row's outputs may not "
                "be final. Write 'ok' or 'failed' there, or clear them."
            )
    waiting = np.array([status in _UNFINISHED for status in statuses], bool)
    return Endings(values, blank, failed, waiting & empty)


def given_runs(part: Join, spec: Spec, outputs: Sequence[str]) -> Iterator[Run]:
    """The runs of tables side by side. One with a blank output has failed."""
    present = [name for name in spec.inputs if name not in spec.fixed or part.has(name)]
    endings = read_endings(part, spec, outputs, np.zeros((0, len(outputs))))
    empty = np.isnan(np.hstack([part.matrix(present), endings.values])).all(axis=1)
    part.leave_out(empty, "no values")
    part.leave_out(endings.unfinished[~empty], "not finished")
    kept = ~empty & ~endings.unfinished
    values, failed = endings.values[kept], (endings.failed | endings.blank.any(axis=1))[kept]

    varying = [name for name in present if name not in spec.fixed]
    columns = dict(zip(varying, part.inputs(varying).T, strict=True))
    elsewhere = np.zeros(len(part), bool)
    for name, value in spec.fixed.items():
        numbers = part.numbers(name) if part.has(name) else np.full(len(part), np.nan)
        columns[name] = np.where(differs(numbers, value), numbers, value)
        elsewhere |= differs(numbers, value)
    # These stay among the study's runs, though no command of this study can use them.
    part.leave_out(elsewhere, "a fixed input has another value")
    if count := (failed & ~elsewhere).sum():
        part.tables[-1].notes.append(f"{count:,} of the rows used are failed runs")

    for row, numbers in enumerate(
        np.column_stack([columns[name] for name in spec.inputs]).tolist()
    ):
        inputs = dict(zip(spec.inputs, numbers, strict=True))
        if failed[row]:
            yield Run(inputs=inputs, status="failed", error="has no result")
        else:
            results = dict(zip(outputs, values[row].tolist(), strict=True))
            yield Run(inputs=inputs, status="done", outputs=results)
