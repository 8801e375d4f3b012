"""A run survives interruption, a full disk and other processes, and is never mixed with another."""

import errno
import json
import os
import signal
import subprocess
import sys
import time
from functools import partial

import numpy as np
import pytest
import torch
from commands import as_bytes, pinprick_command, read_rows, write_model
from helpers import shapes

from pinprick.audit.worker import Worker
from pinprick.runs import store

IMAGES, LABELS = shapes(12)


@pytest.fixture
def command(tmp_path, net):
    np.savez(tmp_path / "data.npz", images=as_bytes(IMAGES), labels=LABELS)
    usual = write_model(tmp_path, net)

    def words(out="run", model=usual, data="data.npz", steps=10, target="random", batch=2, form="plain"):
        options = "--steps", steps, "--batch-size", batch, "--form", form, "--target", target, "--device", "cpu"
        return [str(word) for word in ("attack", tmp_path / data, "--model", model, "--out", tmp_path / out, *options)]

    return words


def assert_as_if_undisturbed(tmp_path, command):
    assert pinprick_command(*command("undisturbed")).status == 0
    rows, expected = ([row | {"seconds": ""} for row in read_rows(tmp_path / run)] for run in ("run", "undisturbed"))
    assert rows == expected
    assert pinprick_command("verify", tmp_path / "run").status == 0


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and ".locks" not in path.parts}


@pytest.fixture
def worked(monkeypatch):
    """The batches that were begun. Ctrl-C comes during the one numbered `worked.stop`."""

    class Log(list):
        stop = None

    log, work = Log(), Worker.work

    def logged(self, batch, *rest):
        log.append(batch.start)
        if len(log) == log.stop:
            raise KeyboardInterrupt
        return work(self, batch, *rest)

    monkeypatch.setattr(Worker, "work", logged)
    return log


def test_ctrl_c_loses_only_the_batch_in_flight(tmp_path, command, worked):
    worked.stop = 3
    assert pinprick_command(*command()).status == 130
    assert len(read_rows(tmp_path / "run")) == 4
    assert "unfinished" in pinprick_command("verify", tmp_path / "run").out
    assert "already holds 4 of 12" in pinprick_command(*command(batch=5)).err
    assert worked == [0, 2, 4, 4, 6, 8, 10]
    assert_as_if_undisturbed(tmp_path, command)


def test_a_run_goes_on_after_an_upgrade_and_says_so(tmp_path, command, worked, monkeypatch):
    worked.stop = 3
    with monkeypatch.context() as earlier:
        earlier.setattr("pinprick.__version__", "0.0.7")
        pinprick_command(*command())
    assert pinprick_command(*command()).status == 0
    assert worked == [0, 2, 4, 4, 6, 8, 10]
    assert "begun with Pinprick 0.0.7" in (tmp_path / "run" / "report.html").read_text()
    assert_as_if_undisturbed(tmp_path, command)


def test_a_continued_run_keeps_its_form(tmp_path, command, worked):
    worked.stop, words = 2, command()
    pinprick_command(*command(form="fused"))
    del words[words.index("--form") : words.index("--form") + 2]
    assert pinprick_command(*words).status == 0
    assert {row["form"] for row in read_rows(tmp_path / "run") if row["status"] == "success"} == {"fused"}


@pytest.mark.parametrize("full_at", ["run.json", "000005.png", "000000006.json", "results.csv", "summary.json"])
def test_a_full_disk_stops_with_one_line_and_the_run_goes_on_later(tmp_path, command, monkeypatch, full_at):
    def filling(path, *arguments, write):
        if full_at in (path.name, arguments[0]):
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, *arguments)

    with monkeypatch.context() as patch:
        for name in ("write_atomically", "write_checked"):
            patch.setattr(store, name, partial(filling, write=getattr(store, name)))
        outcome = pinprick_command(*command())
    assert outcome.status == 1
    assert "No space left" in outcome.err.splitlines()[-1]
    assert pinprick_command(*command()).status == 0
    assert_as_if_undisturbed(tmp_path, command)


def test_another_model_data_or_threat_is_refused_by_name_and_changes_nothing(tmp_path, net, command):
    pinprick_command(*command(), "--limit", 2)
    before = files_in(tmp_path / "run")
    np.savez(tmp_path / "other.npz", images=as_bytes(IMAGES.flip(0)), labels=LABELS)
    np.save(tmp_path / "labels.npy", [1, 1])
    same_weights = write_model(tmp_path, net, "net[2] = torch.nn.Tanh(); return net", "tanh")
    with torch.no_grad():
        net[-1].bias += 1e-3
    others = {
        "weights": command(model=write_model(tmp_path, net, name="tuned")),
        "answers": command(model=same_weights),
        "the data (the run has other images": command(data="other.npz"),
        "labels": [*command(), "--labels", tmp_path / "labels.npy"],
        "budget (none in the run, 3 now)": [*command(), "--budget", 3],
        "structure (pixel in the run, region now)": [*command(), "--structure", "region"],
        "structure (pixel in the run, element now)": [*command(), "--structure", "element", "--method", "atos"],
        "max_change (none in the run": [*command(), "--max-change", 0.5],
        "target (random in the run, best now)": command(target="best"),
        "mean (none in the run": [*command(), "--mean", 0.1, "--std", 1],
    }
    for difference, words in others.items():
        outcome = pinprick_command(*words, "--limit", 2)
        assert (outcome.status, difference in outcome.err) == (2, True), outcome.err
    assert pinprick_command(*command(), "--limit", 2).status == 0
    assert files_in(tmp_path / "run") == before


def test_a_folder_with_other_results_is_left_alone(tmp_path, command):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "results.csv").write_text("mine")
    assert pinprick_command(*command()).status == 2
    assert files_in(tmp_path / "run") == {tmp_path / "run" / "results.csv": b"mine"}


# Each process notes that it works, then waits in its second batch for as long as the file `hold` is there.
STALLING = """import os, time
    from pinprick.audit.worker import Worker
    def work(self, batch, *rest, work=Worker.work, begun=[]):
        begun.append(batch.start)
        if "RANK" in os.environ:
            Path(__file__).with_name(f"began-{os.environ['RANK']}-{batch.start}-{os.getpid()}").touch()
            while len(begun) == 2 and Path(__file__).with_name("hold").exists():
                time.sleep(0.02)
        return work(self, batch, *rest)
    Worker.work = work
    return net"""


def wait_for_second_batches(tmp_path, processes):
    """The process id of each rank, once both have stored one batch and are inside the next."""
    deadline = time.monotonic() + 200
    while len(list(tmp_path.glob("began-*"))) < 4 or len(list(tmp_path.glob("run/parts/*.json"))) < 2:
        assert time.monotonic() < deadline
        assert all(process.poll() is None for process in processes)
        time.sleep(0.05)
    began = sorted(tuple(map(int, path.name.split("-")[1:])) for path in tmp_path.glob("began-*"))
    assert [(rank, start) for rank, start, _ in began] == [(0, 0), (0, 4), (1, 2), (1, 6)]
    return {rank: pid for rank, _, pid in began}


@pytest.fixture
def stalling(tmp_path, net, monkeypatch):
    monkeypatch.setattr(Worker, "work", Worker.work)  # Undoes what the model's file does in this process.
    (tmp_path / "hold").touch()
    yield write_model(tmp_path, net, STALLING, "stalling")
    (tmp_path / "hold").unlink(missing_ok=True)


def test_torchrun_with_one_process_killed_continues_with_another_count(tmp_path, command, stalling):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    team = subprocess.Popen([*launcher, "--nproc-per-node", "2", "-m", "pinprick", *command(model=stalling)])
    os.kill(wait_for_second_batches(tmp_path, [team])[1], signal.SIGKILL)
    assert team.wait(200) != 0
    assert not json.loads((tmp_path / "run" / "run.json").read_text())["complete"]
    assert "already holds 4 of 12" in pinprick_command(*command(model=stalling)).err
    assert_as_if_undisturbed(tmp_path, command)


def test_a_process_takes_over_the_batches_of_one_that_dies(tmp_path, command, stalling):
    words = [sys.executable, "-m", "pinprick", *command(model=stalling)]
    team = [subprocess.Popen(words, env=os.environ | {"RANK": str(rank), "WORLD_SIZE": "2"}) for rank in (0, 1)]
    wait_for_second_batches(tmp_path, team)
    team[1].kill()
    team[1].wait()
    (tmp_path / "hold").unlink()
    assert team[0].wait(200) == 0
    assert sorted(int(path.name.split("-")[2]) for path in tmp_path.glob("began-*")) == [0, 2, 4, 6, 6, 8, 10]
    assert_as_if_undisturbed(tmp_path, command)


def test_a_batch_that_is_held_or_done_is_not_given_out_again(tmp_path, command, worked):
    worked.stop = 2
    pinprick_command(*command())
    one, other = store.Store(tmp_path / "run"), store.Store(tmp_path / "run")
    assert one.claim(0, wait=True) is None
    held = one.claim(2, wait=False)
    assert other.claim(2, wait=False) is None
    held.release()
    assert other.claim(2, wait=False) is not None
