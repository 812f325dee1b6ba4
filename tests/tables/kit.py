"""Small studies around tables, which are read without JAX."""

import zipfile

import numpy as np
import openpyxl
import pytest

from jaxcalib.study.study import Study

STUDY = """
[controls]
{controls}
[parameters]
{parameters}
[simulator]
{simulator}
[runs]
{runs}
[field]
{field}
{more}
"""
SECTIONS = {
    "controls": "t = [0, 5]",
    "parameters": "k = [0.2, 2]",
    "simulator": 'outputs = ["y"]',
    "runs": "",
    "field": "",
    "more": "",
}


def study(folder, files=None, **sections):
    for name, text in (files or {}).items():
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    (path := folder / "study.toml").write_text(STUDY.format(**SECTIONS | sections))
    return Study(path)


def with_field(folder, text, options="", **sections):
    return study(folder, {"f.csv": text}, field=f'file = "f.csv"\n{options}', **sections)


def with_runs(folder, *texts, options="", **sections):
    files = {f"r{index}.csv": text for index, text in enumerate(texts)}
    return study(folder, files, runs=f"files = {list(files)}\n{options}", **sections)


def runs_of(own):
    """Each run's inputs, and then its outputs unless it failed."""
    return [[*run.inputs.values(), *(run.outputs or {}).values()] for run in own.given]


def assert_field(own, **columns):
    np.testing.assert_equal({name: own.field[name].tolist() for name in columns}, columns)


def refusal(own):
    with pytest.raises(ValueError) as caught:
        own.check_tables()
    return str(caught.value)


def workbook(path, change=lambda book: None, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    change(book)
    book.save(path)


def rewrite(path, old, new):
    """Edit a workbook's XML, to store what other programs than openpyxl do."""
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    assert any(old in part for part in parts.values())
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, part in parts.items():
            archive.writestr(name, part.replace(old, new))
