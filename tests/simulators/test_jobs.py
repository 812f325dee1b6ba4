"""One run of a program, from its inputs to its result, with all that can befall it."""

import fcntl
import json
import math
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from jaxcalib.simulators import locks
from jaxcalib.simulators.jobs import attend
from jaxcalib.simulators.results import MAX_OUTPUT_BYTES
from jaxcalib.study.study import Study
from tests.study.kit import add_job, alive, calls, edit, until, with_command, write

RIGHT = {"amount": pytest.approx(2 / math.e)}
# The first attempt leaves a provisional output, and waits.
LINGERS = """mkdir "$4/once" && { echo '{"amount": 9}' > "$3"; %s sleep 987 & wait; exit 0; }"""


@pytest.mark.parametrize(
    ("before", "retries", "reason", "starts"),
    [
        ("exit 0", 0, "without writing output.json", 1),
        ("""echo '{"amount": 1}' > "$3"; exit 1""", 1, "status 1", 2),
        ("""[ -e tried ] || { touch tried; echo '{"amount": 9}' > "$3"; exit 1; }""", 2, "", 2),
        ("kill -SEGV $$", 0, "Segmentation", 1),
        ("kill -KILL $$", 0, "out of memory", 3),
        ('mkdir "$4/once" && exit 143', 0, "", 2),
        ("rm -f *.log *.json .lock", 0, "", 1),
        ("echo no mesh; rm *.log; exit 1", 0, "no mesh", 1),
        ('rm -r "$PWD"; exit 0', 0, "without writing", 1),
    ],
)
def test_how_a_run_ends(tmp_path, before, retries, reason, starts):
    job = add_job(write(tmp_path, simulator=f"retries = {retries}", before=before))
    assert (result := attend(job)) == attend(job) and reason in result.reason
    assert result.outputs == (None if reason else RIGHT)
    assert len(calls(tmp_path, "start")) == starts


def sleeping(folder):
    return [own for own in alive(folder) if own.info["name"] == "sleep"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL, signal.SIGHUP])
@pytest.mark.parametrize("victims", ["all", "children first", "supervisor"])
def test_a_run_stopped_from_outside_is_made_again(tmp_path, number, victims):
    job = add_job(write(tmp_path, before=LINGERS % 'trap "exit 0" TERM HUP;'))
    with ThreadPoolExecutor() as pool:
        result = pool.submit(attend, job)
        until(lambda: sleeping(tmp_path) and (job.folder / "started.json").exists())
        watcher = psutil.Process(locks.read_record(job.folder / "started.json")["supervisor"])
        family = [watcher, *watcher.children(recursive=True)]
        chosen = {"all": family, "children first": family[::-1], "supervisor": [watcher]}
        for process in chosen[victims]:
            with suppress(ProcessLookupError):
                os.kill(process.pid, number)
        assert result.result().outputs == RIGHT
    assert len(calls(tmp_path, "start")) == 2 and not alive(tmp_path)


def test_a_time_out_lets_a_wrapper_clean_up_and_leaves_no_child(tmp_path):
    before = """
        trap 'sleep 0.2; touch "$4/cleaned"; echo 9 > "$3"; exit 0' TERM
        (env -i setsid sleep 987 &)
        (trap '' TERM; sleep 987) & wait
    """
    result = attend(add_job(write(tmp_path, simulator="timeout = 1", before=before)))
    assert result.status == "timed out" and (tmp_path / "cleaned").exists() and not alive(tmp_path)


@pytest.mark.parametrize(("excess", "reason"), [(0, ""), (1, "limit of 4 MB")])
def test_the_limit_of_an_output_file(tmp_path, excess, reason):
    last = "\namount = 2.5\n"
    text = ("step 1 residual 0.5\n" * 2**18)[: MAX_OUTPUT_BYTES - len(last) + excess] + last
    (tmp_path / "big.txt").write_text(text)
    result = attend(add_job(with_command(tmp_path, "cp", "{study}/big.txt", "{output}")))
    assert reason in result.reason and result.outputs == (None if reason else {"amount": 2.5})


@pytest.mark.parametrize(("last", "outputs"), [("amount = 2.5", {"amount": 2.5}), ("17", None)])
def test_of_a_long_log_the_end_is_read(tmp_path, last, outputs):
    (tmp_path / "big.txt").write_text(f"amount = 1\n{'.' * MAX_OUTPUT_BYTES}\n{last}\n")
    assert attend(add_job(with_command(tmp_path, "cat", "{study}/big.txt"))).outputs == outputs


@pytest.mark.parametrize(
    ("slot", "filled"),
    [
        ("{rate:>12.4f}", "      1.0000"),
        ("{rate:<8.3E}|{rate:08.4f}|{rate:6}|{rate:.3G}", "1.000E+00|001.0000|   1.0|1"),
        ("{n} {n:d} {n:04d} {n:.1f} {m} {m:d}", "100 100 0100 100.0 3.0 3"),
        ("{rate: {rate}} ${rate} {rate: 3} { print }", "{rate: 1.0} ${rate} {rate: 3} { print }"),
    ],
)
def test_slots_are_filled(tmp_path, slot, filled):
    edit(
        study := with_command(tmp_path, "echo", slot),
        "[parameters]",
        "n = 100\nm = 3.0\n[parameters]",
    )
    Study(study).program.check()
    assert add_job(study).command[1] == filled


@pytest.mark.parametrize(
    ("slot", "message"),
    [
        ("{rate:d}", "not a whole number"),
        ("{rate:%10.4f}", "format is not known"),
        ("{rate!r}", "format is not known"),
        ("{rtae:.4f}", "did you mean {rate}"),
        ("{rate:.0f}", "more digits"),
        ("{output:.3f}", "Write {output}"),
    ],
)
def test_a_bad_slot_is_refused(tmp_path, slot, message):
    with pytest.raises(ValueError, match=message):
        Study(with_command(tmp_path, "echo", slot)).program.check()


def test_another_machine_owns_a_folder_only_while_its_heart_beats(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    monkeypatch.setattr(locks, "_HEARTBEAT_TIMEOUT", 0.5)
    with locks.owning(tmp_path, "it"), pytest.raises(RuntimeError, match="Another jaxcalib"):
        locks.owning(tmp_path, "it").__enter__()

    (owner := tmp_path / ".owner").write_text(json.dumps({"host": "node7", "pid": 1, "time": 0}))
    done = threading.Event()

    def beat():
        while not done.wait(0.02):
            owner.touch()

    with ThreadPoolExecutor() as pool:
        pool.submit(beat)
        try:
            with pytest.raises(RuntimeError, match="on node7"):
                locks.owning(tmp_path, "it").__enter__()
        finally:
            done.set()
    with locks.owning(tmp_path, "it"):
        assert locks.read_record(owner)["pid"] == os.getpid()


def test_a_run_is_not_made_twice_where_locks_do_not_reach(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    job = add_job(write(tmp_path, before="sleep 0.5"))
    with ThreadPoolExecutor() as pool:
        first = pool.submit(attend, job)
        until((job.folder / "started.json").exists)
        assert attend(job) == first.result() and len(calls(tmp_path, "start")) == 1
