"""Workbooks: sheets, formulas, and merged and hidden cells."""

import datetime

import pytest

from tests.tables.kit import assert_field, refusal, rewrite, runs_of, study, workbook

FIELD, OLD = [["t", "y"], [0.5, 1.455], [1, 0.94]], [["t", "y"], [3, 7]]
RUNS = [["t", "k", "y"], [1, 1, 2], [2, 0.5, 3]]


@pytest.fixture
def book(tmp_path):
    return tmp_path / "b.xlsx"


def opened(book, field="", **sections):
    return study(book.parent, field=f'file = "b.xlsx"\n{field}', **sections)


def hide(title):
    return lambda book: setattr(book[title], "sheet_state", "hidden")


def merge(*ranges):
    return lambda book: [book.active.merge_cells(own) for own in ranges]


def test_the_table_is_found_among_other_things(book):
    data = [
        ["Trial 4"],
        [],
        [None, "Y", "T"],
        [None, 1.455, 0.5, None, 7],
        [None, "0.94", 1, "wet"],
    ]
    workbook(book, notes=[["Read me first"]], data=data, prices=[["item", "cost"], ["a", 3]])
    assert_field(own := opened(book), t=[0.5, 1], y=[1.455, 0.94])
    assert "b.xlsx, sheet 'data'" in own.readings[0].sentence


@pytest.mark.parametrize("simulator", ["", 'outputs = ["y"]'])
def test_one_workbook_holds_the_field_and_the_runs(book, simulator):
    workbook(book, runs=RUNS, field=FIELD)
    own = opened(book, runs='files = "b.xlsx"', simulator=simulator)
    assert_field(own, y=[1.455, 0.94])
    assert runs_of(own) == RUNS[1:]
    assert "'runs', 'field' could each be" in refusal(opened(book))


def test_sheets_are_named(book):
    workbook(book, March=FIELD, **{"2024": OLD})
    assert 'sheet = "..." in [field]' in refusal(opened(book))
    assert_field(opened(book, 'sheet = "march"'), t=[0.5, 1])
    assert_field(opened(book, 'sheet = [2024, "March"]'), t=[3, 0.5, 1])
    assert "did you mean 'March'" in refusal(opened(book, 'sheet = "Marsh"'))
    own = study(book.parent, {"f.csv": "t,y\n1,2\n"}, field='file = "f.csv"\nsheet = "March"')
    assert "for 0 workbook(s)" in refusal(own)


def test_a_hidden_sheet_is_read_only_by_name(book):
    workbook(book, hide("old"), old=OLD, new=FIELD)
    assert_field(opened(book), t=[0.5, 1])
    assert_field(opened(book, 'sheet = "old"'), t=[3])
    workbook(book, hide("old"), old=OLD, notes=[["Read me"]])
    assert "no visible sheet" in refusal(opened(book))


def test_hidden_rows_are_read_and_counted(book):
    workbook(book, lambda own: setattr(own.active.row_dimensions[2], "hidden", True), data=FIELD)
    assert_field(own := opened(book), t=[0.5, 1])
    assert "1 of the rows used are hidden" in own.readings[0].sentence


def test_a_formula_counts_only_once_it_is_calculated(book):
    workbook(book, data=[["t", "y"], [1, "=A2-1"], [2, 0.5]])
    assert "row 2, column 'y': the formula '=A2-1' was never" in refusal(opened(book))
    rewrite(book, b"<v />", b"<v>0</v>")
    assert "never calculated" in refusal(opened(book))
    rewrite(book, b'fullCalcOnLoad="1"', b"")
    assert_field(opened(book), y=[0, 0.5])


def test_a_formula_that_sums_up_its_column_is_refused(book):
    workbook(book, data=[["y"], [1], [2], ["=AVERAGE(A2:A3)"]])
    rewrite(book, b"<v />", b"<v>1.5</v>")
    assert "row 4 sums up" in refusal(opened(book, controls=""))


def test_a_merged_setting_serves_all_its_rows_and_a_merged_result_is_refused(book):
    rows = [["Trial"], ["t", "Measured"], [None, "y", "y_sd"], [1, 0.9, 0.1], [None, 0.8], [2, 0.5]]
    workbook(book, merge("A1:C1", "A2:A3", "B2:C2", "A4:A5", "C4:C6"), data=rows)
    assert_field(opened(book), t=[1, 1, 2], y=[0.9, 0.8, 0.5], y_sd=[0.1] * 3)
    workbook(book, merge("B2:B3"), data=FIELD)
    assert "row 3, column 'y' is part of a merged cell" in refusal(opened(book))


@pytest.mark.parametrize("cell", ["#DIV/0!", True, datetime.date(2024, 5, 1), "1,450"])
def test_other_cells_are_no_numbers(book, cell):
    workbook(book, data=[*FIELD, [2, cell]])
    assert "row 4, column 'y'" in refusal(opened(book))


def test_a_damaged_workbook_is_refused(book):
    workbook(book, data=FIELD)
    rewrite(book, b"<v>0.5</v>", b"<v>0.5")
    assert "cannot be read as a workbook" in refusal(opened(book))
    book.write_text("t,y\n1,2\n")
    assert "cannot be read as a workbook" in refusal(opened(book))
