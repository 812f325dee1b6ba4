"""`tell`: read the results of runs that were asked for."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxcalib.simulators.jobs import Result
from jaxcalib.study.answer import Answer
from jaxcalib.study.given import STATUS_NAMES, read_endings
from jaxcalib.study.store import Record
from jaxcalib.study.study import Study
from jaxcalib.tables.files import read_table
from jaxcalib.tables.joins import SAME_VALUE, Join
from jaxcalib.tables.numerals import last_place
from jaxcalib.tables.table import Table

# An input may come back rounded by this share of the runs' spread, on the input's own scale.
_ROUNDING = 1e-3


def _slack(study: Study, names: list[str], asked: np.ndarray) -> np.ndarray:
    """How far each input that was `asked`, `[runs, names]`, may be from the one that is told."""
    slack = SAME_VALUE * np.abs(asked) + np.finfo(float).tiny
    for column, name in enumerate(names):
        if len(own := asked[np.isfinite(asked[:, column]), column]):
            on_logs = study.spec.inputs[name].prior.startswith("log") and own.min() > 0
            spread = asked[:, column] * np.ptp(np.log(own)) if on_logs else np.ptp(own)
            slack[:, column] += _ROUNDING * spread
    return slack


def _matches(study: Study, table: Table, records: list[Record]) -> Iterator[Record]:
    """The run that each row is of: by its number if there is one, and else by its inputs."""
    numbered, fixed = table.has("run"), study.spec.fixed
    names = [
        name for name in study.spec.inputs if table.has(name) or not (numbered or name in fixed)
    ]
    part = Join([table], ())
    places: dict[float | None, int] = {record.id: index for index, record in enumerate(records)}
    told, cells = part.matrix(names), [table.cells(name) for name in names]
    asked = np.array([[record.inputs.get(name, np.nan) for name in names] for record in records])
    slack = _slack(study, names, asked)
    numbers = table.numbers("run") if numbered else np.zeros(len(table))
    for row, number in enumerate(numbers.tolist()):
        if numbered and number not in places:
            raise ValueError(
                f"{table.where(row, 'run')} is not the number of a run that was asked for."
            )
        rivals = np.array([places[number]]) if numbered else np.arange(len(records))
        gaps = np.nan_to_num(np.abs(asked[rivals] - told[row]), nan=np.inf)
        close = gaps <= slack[rivals]
        if not (fits := close.all(axis=1)).any():
            name = names[close[close.sum(axis=1).argmax()].argmin()]
            raise ValueError(
                f"{table.where(row, name)} is not the input that was asked for. Keep the inputs "
                "with all their digits, or give `run` and the outputs alone; runs of your own go "
                "in [runs] files."
            )
        if fits.sum() > 1:
            fits &= (gaps <= [0.51 * last_place(own[row]) for own in cells]).all(axis=1)
        if fits.sum() != 1:
            raise ValueError(f"{table.where(row)} could be several runs. Add the column `run`.")
        yield records[rivals[fits.argmax()]]


def _results(study: Study, table: Table, records: list[Record]) -> list[Result]:
    """Each row's result. Rows whose outputs are all blank are left out."""
    part, outputs = Join([table], ()), study.outputs
    done = [record.outputs for record in records if record.outputs]
    earlier = np.array([[own.get(name, np.nan) for name in outputs] for own in done])
    values, blank, failed, _ = read_endings(
        part, study.spec, outputs, earlier.reshape(-1, len(outputs))
    )
    waiting = blank.all(axis=1) & ~failed
    if len(rows := np.flatnonzero(blank.any(axis=1) & ~failed & ~waiting)):
        place = table.where(rows[0], outputs[blank[rows[0]].argmax()])
        raise ValueError(f"{place} is blank. Give all of a run's outputs, or NaN if it failed.")
    table.leave_out(waiting, "no result yet")
    if failed.any():
        table.notes.append(f"{failed.sum():,} of the rows used are failed runs")
    return [
        Result("failed", None, "was told to have failed")
        if failed[row]
        else Result("done", dict(zip(outputs, values[row].tolist(), strict=True)))
        for row in np.flatnonzero(~waiting)
    ]


def _same(a: dict[str, float], b: dict[str, float] | None) -> bool:
    return b is not None and all(math.isclose(a.get(n, math.nan), b[n], rel_tol=1e-9) for n in b)


def _read(study: Study, path: Path) -> Table:
    request = study.request("tell", study.spec.runs, [], study.outputs)
    table = read_table(path, str(path), request._replace(names=["run", *request.names]))
    table.look_for([*table.request.names, *STATUS_NAMES])
    return table


def tell(study: Study, paths: list[Path]) -> Answer:
    """Store the results in the tables: all of them, or if any conflicts, none."""
    study.check_simulator()
    if not study.store.records():
        raise ValueError("No runs were asked for. Use ask first, or list tables in [runs] files.")
    study.check_tables()
    tables = [_read(study, path) for path in paths]
    with study.store.transaction() as connection:
        records, new, repeated = study.store.records(connection), dict[int | None, Result](), 0
        for table in tables:
            results = _results(study, table, study.given + records)
            pairs = zip(_matches(study, table, records), results, strict=True)
            for row, (record, result) in enumerate(pairs):
                known = new.get(record.id, record)
                if known.outputs is not None and not _same(known.outputs, result.outputs):
                    raise ValueError(
                        f"{table.where(row)} conflicts with the result that run {record.id} "
                        f"already has, {known.outputs!s:.200}. Nothing was stored: correct the "
                        "row, or delete it."
                    )
                if known.outputs is not None or (record.failed and not result.outputs):
                    repeated += 1
                else:
                    new[record.id] = result
        study.account_for(tables)
        study.store.update(new, connection)
    study.export_runs()
    counts = study.counts()
    text = f"Stored {len(new)} result(s); {repeated} were known; {counts['asked']} are still out."
    return Answer({"stored": len(new), "repeated": repeated, "runs": counts}, text)
