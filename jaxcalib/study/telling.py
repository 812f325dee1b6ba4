"""`tell`: read the results of runs that were asked for."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxcalib.simulators.jobs import Result
from jaxcalib.study.answer import Answer
from jaxcalib.study.store import Record
from jaxcalib.study.study import Study
from jaxcalib.tables.numerals import is_missing
from jaxcalib.tables.sheets import Sheet, read_sheet

_FAILURES = {"failed", "fail", "error", "crashed", "timed out", "timeout", "inf", "-inf"}


def _matches(study: Study, sheet: Sheet, records: list[Record]) -> Iterator[Record]:
    """The run that each row is of: by its number if there is one, and else by its inputs."""
    numbered, varying = sheet.has("run"), set(study.spec.inputs) - set(study.spec.fixed)
    names = [n for n in study.spec.inputs if sheet.has(n) or (n in varying and not numbered)]
    told = np.array([sheet.numbers(name) for name in names]).reshape(len(names), len(sheet.rows)).T
    asked = np.array([[r.inputs.get(n, np.nan) for n in names] for r in records])
    # Inputs may come back rounded, though not by enough to change the result.
    slack = 1e-3 * np.nanmax(np.abs(asked - asked[:1]), axis=0) + 1e-5 * np.abs(asked).max(axis=0)
    places = {record.id: index for index, record in enumerate(records)}
    for row, number in enumerate(sheet.numbers("run") if numbered else [None] * len(told)):
        if numbered and number not in places:
            raise ValueError(f"{sheet.where(row, 'run')}: run {number:g} was never asked for.")
        rivals = [places[number]] if numbered else range(len(records))
        gaps = np.abs(asked[rivals] - told[row]) / (slack + 1e-300)
        nearest = int(gaps.max(axis=1, initial=0).argmin())
        if not gaps[nearest].max(initial=0) <= 1:
            raise ValueError(
                f"{sheet.where(row, names[gaps[nearest].argmax()])} is not the input that was "
                "asked for. Keep the inputs as they were; runs of your own go in [runs] files."
            )
        yield records[rivals[nearest]]


def _results(study: Study, sheet: Sheet) -> Iterator[Result | None]:
    """Each row's result; `None` where its outputs are still blank."""
    own = [
        n
        for n in ("run_status", "status")
        if sheet.has(n) and n not in [*study.outputs, *study.spec.inputs]
    ]
    statuses = sheet.cells(own[0]) if own else [""] * len(sheet.rows)
    for row, (status, *cells) in enumerate(
        zip(statuses, *map(sheet.cells, study.outputs), strict=True)
    ):
        named = dict(zip(study.outputs, cells, strict=True))
        if (
            any(c.lower() in _FAILURES or (c and is_missing(c)) for c in cells)
            or status.lower() in _FAILURES
        ):
            yield Result("failed", None, "was told to have failed")
        elif not any(cells):
            yield None
        elif not all(cells):
            blank = sheet.where(row, study.outputs[cells.index("")])
            raise ValueError(f"{blank} is blank. Give all of a run's outputs, or NaN if it failed.")
        else:
            yield Result("done", {n: sheet.number(row, n, cell) for n, cell in named.items()})


def _same(a: dict[str, float], b: dict[str, float] | None) -> bool:
    return b is not None and all(math.isclose(a.get(n, math.nan), b[n], rel_tol=1e-9) for n in b)


def tell(study: Study, paths: list[Path]) -> Answer:
    """Store the results in the tables: all of them, or if any conflicts, none."""
    study.check_simulator()
    if not study.store.records():
        raise ValueError("No runs were asked for. Use ask first, or list tables in [runs] files.")
    sheets = [read_sheet(path, ["run", *study.spec.inputs, *study.outputs]) for path in paths]
    with study.store.transaction() as connection:
        records, new, repeated = study.store.records(connection), dict[int | None, Result](), 0
        for sheet in sheets:
            pairs = zip(_matches(study, sheet, records), _results(study, sheet), strict=True)
            for row, (record, result) in enumerate(pairs):
                known = new.get(record.id, record)
                if result is None:
                    continue
                if known.outputs is not None and not _same(known.outputs, result.outputs):
                    raise ValueError(
                        f"{sheet.label}, row {sheet.rows[row][0]} conflicts with the result that "
                        f"run {record.id} already has, {known.outputs}. Nothing was stored: "
                        "correct the row, or delete it."
                    )
                if known.outputs is not None or (record.failed and not result.outputs):
                    repeated += 1
                else:
                    new[record.id] = result
        study.store.update(new, connection)
    study.export_runs()
    counts = study.counts()
    text = f"Stored {len(new)} result(s); {repeated} were known; {counts['asked']} are still out."
    return Answer({"stored": len(new), "repeated": repeated, "runs": counts}, text)
