"""Random tables in random spellings: ordinary ones are read exactly, and others that or refused."""

import csv
import io
import random
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxcalib.tables import numerals
from tests.tables.kit import runs_of, study, with_field, with_runs, workbook

NOTES = ["", "", "ok", "wet, cold", '6" pipe', "see 3; or 4", "total loss of signal", "a|b"]


class Sketch:
    """A table of known values, as rows of cells that a hazard may then change."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.separator = rng.choice([",", ";", "\t", "|", " ", "xlsx"])
        self.mark = rng.choice(".,") if self.separator in ";\t" else "."
        form, scale = rng.choice([".2f", ".4f", ".5e", ".17g"]), rng.choice([1, 30, 4000])
        self.names = rng.sample(
            ["t", "y", *rng.sample(["id", "note", "heat"], rng.randrange(4))], 2
        )
        self.names = list(dict.fromkeys([*self.names, "t", "y"]))
        self.truth, self.rows = [], []
        for row in range(rng.randint(1, 9)):
            t, y = (f"{own:{form}}" for own in (rng.uniform(0, 5), scale * rng.gauss(0, 1)))
            self.truth.append([float(t), float(y)])
            self.rows.append(self.row(t, y, f"S{row}"))
        case, unit = rng.choice([str, str.upper]), rng.choice(["", " (m)", " [m s-1]"])
        self.top = [[case(name) + unit for name in self.names]]
        if not unit and rng.random() < 0.3:
            self.top.append([rng.choice(["-", "mm", "1/s"]) for _ in self.names])
        if rng.random() < 0.3:
            self.top[:0] = [["Trial of spring"], ["Gain", "10"], []]

    def row(self, t, y, label="S99"):
        note = self.rng.choice(NOTES) or ("NA" if self.separator == " " else "")
        cells = {"t": t, "y": y, "id": label, "note": note, "heat": "20.5"}
        return [cells[name].replace(".", self.mark) for name in self.names]

    def insert(self, *rows):
        place = self.rng.randint(0, len(self.rows))
        self.rows[place:place] = rows
        return place

    def read(self, folder):
        rows = self.top + self.rows
        if self.separator == "xlsx":
            typed = [[float(c) if numerals.is_number(c) else c for c in row] for row in rows]
            workbook(folder / "f.xlsx", data=typed)
            field = study(folder, field='file = "f.xlsx"').field
        else:
            ends, text = self.rng.choice(["\n", "\r\n"]), io.StringIO()
            quoting = self.rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
            csv.writer(
                text, delimiter=self.separator, lineterminator=ends, quoting=quoting
            ).writerows(rows)
            encoding = self.rng.choice(["utf-8", "utf-8-sig", "utf-16"])
            field = with_field(folder, text.getvalue().replace("DITTO", '"').encode(encoding)).field
        # A workbook keeps 16 digits.
        return [
            pytest.approx(list(row), rel=1e-15) for row in zip(field["t"], field["y"], strict=True)
        ]


def hashed_label(own):
    if "id" in own.names:
        own.rng.choice(own.rows)[own.names.index("id")] = "#7"


def summary(own):
    if "id" in own.names:
        own.rows.append(own.row("2.5", "0.25", own.rng.choice(["Avg", "Std dev", "SD", "TOTAL:"])))


def ditto_marks(own):
    for row in own.rng.choices(own.rows, k=2) if "note" in own.names else []:
        row[own.names.index("note")] = "DITTO"


def bound(own):
    own.truth.insert(own.insert(own.row("1.5", "~0.01")), "cannot be read")


def code(own):
    if max(abs(y) for _, y in own.truth) < 3000:
        own.insert(own.row("1.5", "-9999"))


def thousands(own):
    group = "." if own.mark == "," else ","
    if own.separator != "xlsx":
        row = [cell.replace("G", group) for cell in own.row("1.5", "1G450")]
        own.truth.insert(own.insert(row), [1.5, 1450])


def second_block(own):
    own.names = own.rng.sample([*own.names, "y_sd"], len(own.names) + 1)
    cells = {"t": "1", "y": "2", "y_sd": "3", "id": "B1"}
    own.rows += [[], own.names, [cells.get(name, "4") for name in own.names]]
    own.truth.append([1, 2])


def extra_cell(own):
    row = own.rng.choice(own.rows)
    if own.separator != "xlsx" and row[-1]:
        row.insert(own.rng.randrange(len(row)), "5")


def lost_cell(own):
    row = own.rng.choice(own.rows)
    if own.separator != "xlsx" and len(row) > 2 and row[-1]:
        del row[own.rng.randrange(len(row))]


HAZARDS = [
    lost_cell,
    hashed_label,
    summary,
    ditto_marks,
    bound,
    code,
    thousands,
    second_block,
    extra_cell,
]


def test_ordinary_tables_are_read_exactly(tmp_path, seeds=range(150)):
    for seed in seeds:
        assert (own := Sketch(seed)).read(tmp_path) == own.truth, seed


@pytest.mark.parametrize("hazard", HAZARDS, ids=lambda hazard: hazard.__name__)
def test_hazards_are_read_exactly_or_refused(tmp_path, hazard, seeds=range(40)):
    for seed in seeds:
        hazard(own := Sketch(seed))
        with suppress(ValueError):
            assert own.read(tmp_path) == own.truth, seed


def test_shuffled_files_are_paired_rightly(tmp_path):
    for seed in range(40):
        rng = random.Random(seed)
        key, style = rng.choice(["run", "job", "", "Unnamed: 0", "dir"]), rng.choice(["", "c", "#"])
        runs = [[rng.random() for _ in "tky"] for _ in range(rng.randint(2, 12))]
        inputs = [f"{style}{i},{t},{k}\n" for i, (t, k, _) in enumerate(runs)]
        outputs = [f"{style}{i},{y}\n" for i, (*_, y) in enumerate(runs)]
        texts = [
            f"{key},{names}\n" + "".join(rng.sample(rows, len(rows)))
            for names, rows in (("t,k", inputs), ("y", outputs))
        ]
        assert sorted(runs_of(with_runs(tmp_path, *texts))) == sorted(runs), seed


@given(st.floats(allow_nan=False, allow_infinity=False), st.sampled_from(".,"))
def test_every_number_reads_back(value, mark):
    assert numerals.parse(repr(value).replace(".", mark), mark) == value
    assert numerals.parse(numerals.spell(value)) == value
