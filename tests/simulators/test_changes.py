"""A simulator has changed if a file that it rests on has, and not if its runs merely wrote one."""

import json
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest

from jaxcalib.loop.store import Run
from jaxcalib.simulators.jobs import attend
from jaxcalib.simulators.sources import reached
from jaxcalib.study.study import Study, record_result
from tests.study.kit import add_job, edit, fields, with_command, with_function, write


def make_runs(study, count=2):
    for number in range(count):
        job = add_job(study, rate=1 + number / 10)
        result = attend(job)
        assert result.status == "done", result
        record_result(run := Run(id=int(job.folder.name[:5])), result)
        Study(study).store.save([run])
    return job, result.outputs["amount"]


def lay(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


HELPER = {"helper.py": "SCALE = 2"}
PYTHON = {
    "import": ("import helper\nSCALE = helper.SCALE", HELPER),
    "through another": ("from middle import SCALE", {"middle.py": "from helper import *"} | HELPER),
    "by name": ("import importlib\nSCALE = importlib.import_module('helper').SCALE", HELPER),
    "package": (
        "from pkg.a import SCALE",
        {"pkg/__init__.py": "", "pkg/a.py": "from .b import SCALE", "pkg/b.py": "SCALE = 2"},
    ),
    "search path": (
        "import sys\nsys.path.append(str(HERE / 'lib'))\nfrom helper import SCALE",
        {"lib/helper.py": "SCALE = 2"},
    ),
    "data": ("SCALE = int((HERE / 'data' / 'k.txt').read_text())", {"data/k.txt": "2"}),
}


@pytest.mark.parametrize(
    ("arguments", "files"),
    [
        (["-m", "pkg"], {"pkg/__main__.py": "print(2)"}),
        (["-c", "import os, helper; print(helper.SCALE)"], HELPER),
        (["model.pl"], {"model.pl": "use Helper;", "Helper.pm": "$scale = 2;"}),
    ],
)
def test_a_module_is_followed_without_its_suffix(tmp_path, arguments, files):
    lay(tmp_path, files)
    study = with_command(tmp_path, sys.executable, *arguments)
    before = Study(study).simulator.definition
    edit(tmp_path / list(files)[-1], "2", "3")
    assert Study(study).simulator.definition != before


@pytest.mark.parametrize(("source", "files"), PYTHON.values(), ids=PYTHON)
def test_a_mended_helper_is_noticed(tmp_path, source, files):
    lay(tmp_path, files | {"unrelated.py": ""})
    head = "import pathlib\nHERE = pathlib.Path(__file__).parent"
    study = with_function(tmp_path, f"{head}\n{source}\ndef f(time, rate): return SCALE")
    make_runs(study, 1)
    lay(tmp_path, {"unrelated.py": "1", "field.csv": "time,amount\n1,2"})
    assert not Study(study).store.changes()
    edit(tmp_path / list(files)[-1], "2", "3")
    assert Study(study).store.changes() == [f"file {list(files)[-1]}"]


@pytest.mark.parametrize(
    ("command", "files"),
    [
        (["sh", "run.sh"], {"run.sh": '. "$(dirname "$0")/lib.sh"', "lib.sh": "echo 2"}),
        (["sh", "-c", ". {study}/lib.sh"], {"lib.sh": "echo 2"}),
        (["cat", "deck.in"], {"deck.in": "2"}),
        (["sh", "-c", 'cp "$0" . && cat deck.in', "deck.in"], {"deck.in": "2"}),
        (["sh", "-c", 'cd "${0%/*}"; cat $(cat "$0")', "deck.in"], {"deck.in": "a/k", "a/k": "2"}),
    ],
)
def test_a_changed_input_of_a_program_is_noticed(tmp_path, command, files):
    lay(tmp_path, files)
    _, amount = make_runs(study := with_command(tmp_path, *command))
    assert amount == 2
    edit(tmp_path / list(files)[-1], "2", "3")
    assert Study(study).store.changes() == [f"file {list(files)[-1]}"]


def test_a_folder_may_be_depended_on(tmp_path):
    lay(tmp_path, {"mesh/a/b.dat": "2"})
    make_runs(study := write(tmp_path, simulator='depends_on = ["mesh"]'), 1)
    lay(tmp_path, {"mesh/a/c.dat": "2"})
    assert Study(study).store.changes() == ["file mesh"]


@pytest.mark.parametrize("there_at_first", [True, False])
@pytest.mark.parametrize("options", ["", 'output_file = "result.dat"'])
def test_files_that_runs_write_are_their_own(tmp_path, there_at_first, options):
    by_hand = {"result.dat": "amount = 9", "solver.log": "made by hand"}
    lay(tmp_path, by_hand if there_at_first else {})
    script = 'echo "amount = $0" | tee "$1"; echo done >> "$2"'
    command = "sh", "-c", script, "{rate}", "./result.dat", "solver.log"
    assert make_runs(study := with_command(tmp_path, *command, simulator=options))[1] == 1.1
    for name, text in by_hand.items():
        path = tmp_path / name
        assert path.read_text() == text if there_at_first else not path.exists()
        path.write_text("again by hand")
    assert not Study(study).store.changes()


def test_a_scripts_own_scratch_files_are_no_change(tmp_path):
    python = "open('b.csv', 'w').write('2')\nprint(open('b.csv').read())"
    shell = f'{sys.executable} "${{0%/*}}/part.py" | tee a.txt'
    lay(tmp_path, {"run.sh": shell, "part.py": python, "a.txt": "", "b.csv": ""})
    make_runs(study := with_command(tmp_path, "sh", "run.sh"), 1)
    lay(tmp_path, {"a.txt": "by hand", "b.csv": "by hand", "part.py": "print(3)"})
    assert Study(study).store.changes() == ["file part.py"]


def test_a_log_that_all_runs_share_is_no_change(tmp_path):
    lay(tmp_path, {"all.txt": "", "calls": ""})
    study = write(tmp_path, before='echo "$2" >> "$5"')
    edit(study, '"{study}"]', '"{study}", "{study}/all.txt"]')
    make_runs(study, 3)
    assert not Study(study).store.changes() and len(Study(study).runs()) == 3


def test_an_edit_while_runs_are_made_is_noticed(tmp_path):
    study = Study(write(tmp_path))
    with study.locked():
        edit(tmp_path / "model.sh", "2 * exp", "3 * exp")
        with pytest.raises(ValueError, match="changed while its runs were being made"):
            study.check_unchanged()


def test_a_store_of_format_one_comes_to_watch_the_helpers(tmp_path):
    lay(tmp_path, HELPER)
    study = with_function(tmp_path, "from helper import SCALE\ndef f(time, rate): return SCALE")
    store = Study(study).store
    store.path.parent.mkdir()
    shutil.copy(Path(__file__).parents[1] / "study" / "format-1.sqlite", store.path)
    old = {key: own for key, own in store.definition.items() if "helper" not in key}
    with closing(sqlite3.connect(store.path)) as connection, connection:
        connection.execute("UPDATE simulators SET definition = ?", [json.dumps(old)])
    written, records = store.path.read_bytes(), store.runs()
    assert len(records) == 3 and store.path.read_bytes() == written
    with (opened := Study(study)).locked():
        assert fields(opened.runs()) == fields(records) and opened.store.origin == old
    edit(tmp_path / "helper.py", "2", "3")
    assert Study(study).store.changes() == ["file helper.py"]


def test_a_python_behind_a_link_is_no_part_of_the_simulator(tmp_path, monkeypatch):
    (library := tmp_path / "python" / "lib").mkdir(parents=True)
    (library / "installed.py").touch()
    (link := tmp_path / "link").symlink_to(library.parent)
    monkeypatch.setattr("sys.base_prefix", str(link))
    monkeypatch.setattr("sys.path", ["", str(link / "lib")])
    (home := tmp_path / "study").mkdir()
    (model := home / "model.py").write_text("import installed")
    assert reached([model], set(), home, home / "results") == {model}
