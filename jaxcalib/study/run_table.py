"""`runs.csv`: every run in one table, from which a lost store can be rebuilt."""

import csv
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jaxcalib.loop.store import Run
from jaxcalib.simulators.locks import read_record
from jaxcalib.simulators.supervisor import JOB
from jaxcalib.study.spec import Spec
from jaxcalib.tables.text_files import write_csv

NAME = "runs.csv"
_LAST_COLUMNS = ["run_status", "run_kind", "run_seconds", "run_reason"]


def write(path: Path, runs: Iterable[Run], spec: Spec, outputs: list[str]) -> None:
    """A row for each run, with its inputs and these `outputs`."""
    names = [*spec.inputs, *outputs]

    def row(run: Run) -> list[Any]:
        values = map((spec.named(run.inputs) | (run.outputs or {})).get, names)
        return [run.id, *values, run.status, run.kind, run.seconds, run.error or ""]

    write_csv(path, ["run", *names, *_LAST_COLUMNS], map(row, runs))


def last_number(results: Path, table: bool = True) -> int:
    """The highest number of a run of which its own folder, or the `table`, shows a trace."""
    numbers = [folder.name.partition("-")[0] for folder in results.glob("runs/*-*")]
    if table and (results / NAME).is_file():
        with (results / NAME).open(errors="replace") as lines:
            numbers += [line.partition(",")[0] for line in lines if "," in line]
    return max((int(text) for text in numbers if text.isdecimal()), default=0)


def read(results: Path, spec: Spec, outputs: list[str]) -> list[Run]:
    """The stored runs in the table, if there is one."""
    if not (path := results / NAME).is_file():
        return []
    runs, names = [], [*spec.inputs, *outputs]
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            header, *rows = csv.reader(file, strict=True)
        if [cell.removeprefix("'") for cell in header] != ["run", *names, *_LAST_COLUMNS]:
            raise ValueError("its columns are not those of this study")
        for number, *cells, status, kind, seconds, reason in rows:
            if number:
                values = dict(zip(names, cells, strict=True))
                run = Run(id=int(number), kind=kind, status=status, error=reason or None)
                run.inputs = spec.numbered(
                    {
                        n: values[n].removeprefix("'") if n in spec.levels else float(values[n])
                        for n in spec.inputs
                    }
                )
                run.seconds = float(seconds) if seconds else None
                if status == "done":
                    run.outputs = {name: float(values[name]) for name in outputs}
                runs.append(run)
    except (ValueError, csv.Error) as error:
        raise ValueError(
            f"The runs cannot be restored from {path}: {error}. Run again with --fresh, and list "
            "the table in [runs] files."
        ) from error
    return runs


def in_folders(results: Path, spec: Spec) -> dict[Path, Run]:
    """The runs that have folders, as pending ones."""
    return {
        folder: Run(id=int(number), kind="restored", inputs=spec.numbered(inputs))
        for folder in results.glob("runs/*-*")
        if (number := folder.name.partition("-")[0]).isdecimal()
        if (inputs := read_record(folder / JOB).get("inputs") or read_record(folder / "input.json"))
    }
