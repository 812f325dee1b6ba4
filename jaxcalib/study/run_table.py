"""`runs.csv`: every run in one table, from which a lost store can be rebuilt."""

import csv
from collections.abc import Iterable
from pathlib import Path

from jaxcalib.simulators.locks import read_record
from jaxcalib.study.store import Record
from jaxcalib.tables.text_files import write_csv

NAME = "runs.csv"
_LAST_COLUMNS = ["run_status", "run_kind", "run_seconds", "run_reason"]


def write(path: Path, records: Iterable[Record], names: list[str]) -> None:
    """A row for each run, with the inputs and outputs of these `names`."""
    rows = (
        [
            own.id,
            *map((own.inputs | (own.outputs or {})).get, names),
            own.status,
            own.kind,
            own.seconds,
            own.reason,
        ]
        for own in records
    )
    write_csv(path, ["run", *names, *_LAST_COLUMNS], rows)


def last_number(results: Path, table: bool = True) -> int:
    """The highest number of a run of which its own folder, or the `table`, shows a trace."""
    numbers = [folder.name.partition("-")[0] for folder in results.glob("runs/*-*")]
    if table and (results / NAME).is_file():
        with (results / NAME).open(errors="replace") as lines:
            numbers += [line.partition(",")[0] for line in lines if "," in line]
    return max((int(own) for own in numbers if own.isdecimal()), default=0)


def read(results: Path, inputs: list[str], outputs: list[str]) -> list[Record]:
    """The stored runs in the table, if there is one."""
    if not (path := results / NAME).is_file():
        return []
    records, names = [], [*inputs, *outputs]
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            header, *rows = csv.reader(file, strict=True)
        if [own.removeprefix("'") for own in header] != ["run", *names, *_LAST_COLUMNS]:
            raise ValueError("its columns are not those of this study")
        for number, *cells, status, kind, seconds, reason in rows:
            if number:
                values = dict(zip(names, cells, strict=True))
                given = {name: float(values[name]) for name in inputs}
                found = (
                    {name: float(values[name]) for name in outputs} if status == "done" else None
                )
                time = float(seconds) if seconds else None
                records.append(Record(int(number), "", kind, given, status, found, reason, time))
    except (ValueError, csv.Error) as error:
        raise ValueError(
            f"The runs cannot be restored from {path}: {error}. Run again with --fresh, and list "
            "the table in [runs] files."
        ) from error
    return records


def in_folders(results: Path) -> dict[Path, Record]:
    """The runs that have folders, as pending ones."""
    return {
        folder: Record(int(number), "", "restored", inputs, "pending")
        for folder in results.glob("runs/*-*")
        if (number := folder.name.partition("-")[0]).isdecimal()
        if (inputs := read_record(folder / "input.json"))
    }
