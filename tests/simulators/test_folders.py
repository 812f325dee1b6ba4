"""A model's folder: each run's own copy, its templates, and changes to it."""

import shutil

import pytest

from jaxcalib.simulators.jobs import attend
from jaxcalib.study.study import Study, record_result
from tests.study import kit

FILES = {
    "run.sh": "#!/bin/sh\n. ./deck; . sub/rate.inc; cat mesh.bin > /dev/null; date +%N >> m.log\n"
    'echo "amount = $t$r" > out/result; echo made > made.bin; stat -c %i mesh.bin > inode\n',
    "deck": "t={time:.0f}",
    "sub/rate.inc.tpl": "r={rate}",
    "mesh.bin": "0" * 2**17,
    "m.log": "",
    "out/result": "amount = 99",
}
KEYS = 'folder = "{}"\ntemplates = ["deck", "sub/rate.inc.tpl"]\noutput_file = "out/result"'


def lay(folder, model="model", **changed):
    for name, text in (FILES | changed).items():
        (path := folder / model / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    (folder / model / "run.sh").chmod(0o755)
    return kit.with_command(folder, "./run.sh", simulator=KEYS.format(model))


def finish(path, rate=1.5):
    job = kit.add_job(path, rate)
    run = (study := Study(path)).store.runs()[-1]
    record_result(run, attend(job))
    study.store.save([run])
    return job.folder, run


def test_runs_have_their_own_files_and_a_large_one_is_copied_once(tmp_path):
    study = lay(tmp_path)
    (first, a), (second, b) = finish(study), finish(study, 0.25)
    assert (a.outputs, b.outputs) == ({"amount": 11.5}, {"amount": 10.25})
    assert {name: (tmp_path / "model" / name).read_text() for name in FILES} == FILES
    inodes = {(folder / "inode").read_text().strip() for folder in (first, second)}
    assert len(inodes) == 1 and inodes != {str((tmp_path / "model/mesh.bin").stat().st_ino)}
    assert len(list((tmp_path / "study-results").rglob("mesh.bin"))) == 0


def test_a_large_file_that_a_run_writes_to_reaches_no_other_run(tmp_path):
    script = '#!/bin/sh\necho 1 >> mesh.bin; echo "amount = $(wc -c < mesh.bin)" > out/result'
    study = lay(tmp_path, **{"run.sh": script})
    assert finish(study)[1].outputs == finish(study, 0.5)[1].outputs == {"amount": 2**17 + 2}


def test_an_old_result_in_the_folder_is_never_read(tmp_path):
    _, run = finish(lay(tmp_path, **{"run.sh": "#!/bin/sh\n"}))
    assert "without writing out/result" in run.error


@pytest.mark.parametrize("model", ["model", "."])
def test_only_a_change_to_an_input_makes_another_simulator(tmp_path, model):
    study, root = lay(tmp_path, model), tmp_path / model
    finish(study), finish(study, 0.5)
    for name in "m.log", "made.bin", "out/result", *(["notes.txt"] if model == "." else []):
        (root / name).write_text("by hand")
    (tmp_path / "field.csv").write_text("time,amount\n1,1\n")
    assert Study(study).store.changes() == []
    for name in "deck", "sub/rate.inc.tpl", "mesh.bin":
        (root / name).write_text(FILES[name] + " ")
        (change,) = Study(study).store.changes()
        assert change.endswith(name)
        (root / name).write_text(FILES[name])


def test_an_input_without_a_slot_is_refused(tmp_path):
    with pytest.raises(ValueError, match="'time' has no slot"):
        Study(lay(tmp_path, deck="t=1")).program.check()


def test_a_netlist_may_use_its_own_names_in_braces(tmp_path):
    Study(lay(tmp_path, deck=".param Time={time}\nR1 a b {Time}")).program.check()


def test_pruning_keeps_the_results_and_the_failed_runs(tmp_path):
    study = lay(tmp_path, **{"run.sh": FILES["run.sh"] + '[ "$r" = 1.5 ]'})
    (good, _), (bad, _) = finish(study), finish(study, 0.5)
    before = kit.fields(Study(study).runs())
    assert kit.run("prune", study)["pruned"] == 1
    assert not (good / "made.bin").exists() and (bad / "made.bin").exists()
    assert kit.fields(Study(study).runs()) == before
    shutil.rmtree(good.parent)
    assert kit.fields(Study(study).runs()) == before
