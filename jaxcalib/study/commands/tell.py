"""`tell`: read the results of runs that were asked for."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from jaxcalib.loop.store import Run
from jaxcalib.study.commands import Answer
from jaxcalib.study.given import STATUS_NAMES, read_endings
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
        if len(values := asked[np.isfinite(asked[:, column]), column]):
            on_logs = study.spec.inputs[name].prior.startswith("log") and values.min() > 0
            spread = asked[:, column] * np.ptp(np.log(values)) if on_logs else np.ptp(values)
            slack[:, column] += _ROUNDING * spread
    return slack


def _matches(study: Study, table: Table, runs: list[Run]) -> Iterator[Run]:
    """The run that each row is of: by its number if there is one, and else by its inputs."""
    numbered, fixed = table.has("run"), study.spec.fixed
    names = [
        name for name in study.spec.inputs if table.has(name) or not (numbered or name in fixed)
    ]
    part = Join([table], ())
    places: dict[float | None, int] = {run.id: index for index, run in enumerate(runs)}
    told, cells = part.matrix(names), [table.cells(name) for name in names]
    asked = np.array([[run.inputs.get(name, np.nan) for name in names] for run in runs])
    slack = _slack(study, names, asked)
    numbers = table.numbers("run") if numbered else np.zeros(len(table))
    for row, number in enumerate(numbers.tolist()):
        if numbered and number not in places:
            raise ValueError(
                f"{table.where(row, 'run')} is not the number of a run that was asked for."
            )
        possible = np.array([places[number]]) if numbered else np.arange(len(runs))
        gaps = np.nan_to_num(np.abs(asked[possible] - told[row]), nan=np.inf)
        close = gaps <= slack[possible]
        if not (fits := close.all(axis=1)).any():
            name = names[close[close.sum(axis=1).argmax()].argmin()]
            raise ValueError(
                f"{table.where(row, name)} is not the input that was asked for. Keep the inputs "
                "with all their digits, or give `run` and the outputs alone; runs of your own go "
                "in [runs] files."
            )
        if fits.sum() > 1:
            fits &= (gaps <= [0.51 * last_place(column[row]) for column in cells]).all(axis=1)
        if fits.sum() != 1:
            raise ValueError(f"{table.where(row)} could be several runs. Add the column `run`.")
        yield runs[possible[fits.argmax()]]


def _results(study: Study, table: Table, runs: list[Run]) -> list[Run]:
    """Each row's result. Rows whose outputs are all blank are left out."""
    part, outputs = Join([table], ()), study.outputs
    done = [run.outputs for run in runs if run.outputs]
    earlier = np.array([[values.get(name, np.nan) for name in outputs] for values in done])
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
        Run(status="failed", error="was told to have failed")
        if failed[row]
        else Run(status="done", outputs=dict(zip(outputs, values[row].tolist(), strict=True)))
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
    if not study.store.runs():
        raise ValueError("No runs were asked for. Use ask first, or list tables in [runs] files.")
    study.check_tables()
    tables = [_read(study, path) for path in paths]
    with study.store.transaction():
        runs, new, repeated = study.store.runs(), dict[int | None, Run](), 0
        for table in tables:
            results = _results(study, table, study.given + runs)
            pairs = zip(_matches(study, table, runs), results, strict=True)
            for row, (run, result) in enumerate(pairs):
                known = new.get(run.id, run)
                if known.outputs is not None and not _same(known.outputs, result.outputs):
                    raise ValueError(
                        f"{table.where(row)} conflicts with the result that run {run.id} "
                        f"already has, {known.outputs!s:.200}. Nothing was stored: correct the "
                        "row, or delete it."
                    )
                if known.outputs is not None or (run.failed and not result.outputs):
                    repeated += 1
                else:
                    new[run.id] = replace(result, id=run.id)
        study.account_for(tables)
        study.store.save(list(new.values()))
    study.export_runs()
    counts = study.counts()
    text = f"Stored {len(new)} result(s); {repeated} were known; {counts['asked']} are still out."
    return Answer({"stored": len(new), "repeated": repeated, "runs": counts}, text)
