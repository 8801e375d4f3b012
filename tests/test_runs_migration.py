"""Runs that earlier releases stored open whole. The fixtures are never made again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from commands import pinprick_command, read_rows
from pages import made_up_run

from pinprick.runs.png import digest
from pinprick.runs.stored import read_run

FIXTURES = Path(__file__).parent / "fixtures"
MODEL = f"{FIXTURES / 'run-format-1' / 'model.py'}:load"


@pytest.fixture
def runs(tmp_path):
    return shutil.copytree(FIXTURES / "runs-0.4.0", tmp_path / "runs")


def again(runs, name, *options):
    words = "attack", runs / "colours.npz", "--model", MODEL, "--budget", 2, "--batch-size", 2
    return pinprick_command(*words, "--out", runs / name, *options)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and ".locks" not in path.parts}


def test_a_run_of_the_first_release_opens_whole(tmp_path):
    run = shutil.copytree(FIXTURES / "run-format-1" / "run", tmp_path / "run")
    stored = read_run(run)
    assert [(record.image, record.status) for record in stored.rows("auto")] == [
        ("blue/=1+1.png", "success"),
        ("green/strong.png", "failure"),
        ("red/wrong.png", "misclassified"),
    ]
    assert (stored.manifest.skipped[0].image, stored.class_name(2)) == ("red/broken.png", "blue")
    for words in (("verify", run, "--model", MODEL), ("report", run), ("verify", run, "--model", MODEL)):
        assert pinprick_command(*words).status == 0


def test_a_finished_run_verifies_and_is_reused_as_it_is(runs):
    before = files_in(runs)
    assert pinprick_command("verify", runs / "finished", "--model", MODEL).status == 0
    assert "Left by auto with at most 2 pixels changed: 50.0%" in again(runs, "finished").out
    assert files_in(runs) == before


@pytest.mark.parametrize(
    "name", ["run.json", "results.csv", "summary.json", "saliency.json", "detection.json", "report.html"]
)
def test_its_seals_still_show_an_edit(runs, name):
    path = runs / "finished" / name
    old, new = {"run.json": ("colours", "hues"), "results.csv": ("plain", "fused")}.get(name, ("images", "pictures"))
    path.write_text(path.read_text().replace(old, new, 1))
    outcome = pinprick_command("verify", runs / "finished", "--model", MODEL)
    assert (outcome.status, name in outcome.out) == (1, True)


def test_an_unfinished_run_goes_on_and_no_longer_holds_its_models_path(runs):
    rows = read_rows(runs / "unfinished")
    assert again(runs, "unfinished").status == 0
    assert (read_rows(runs / "unfinished")[:2], len(read_rows(runs / "unfinished"))) == (rows, 4)
    assert json.loads((runs / "unfinished/run.json").read_text())["model"]["spec"] == "model.py:load"
    assert pinprick_command("verify", runs / "unfinished").status == 0


def test_the_gate_does_not_rest_on_a_failure_on_gradients_alone(runs, monkeypatch):
    monkeypatch.setattr("pinprick.methods.auto._STEPS_WITH_BUDGET", 320)
    rows = read_rows(runs / "finished")
    assert "Passed: 50" in again(runs, "finished", "--fail-under", 0.5).out
    assert read_rows(runs / "finished")[::2] == rows
    assert {row["method"] for row in read_rows(runs / "finished")[1::2]} == {"auto-gate"}
    assert pinprick_command("verify", runs / "finished").status == 0


@pytest.mark.parametrize(
    ("settings", "robust"),
    [
        ({}, False),
        ({"budget": 64}, False),
        ({"budget": 192, "structure": "element"}, False),
        ({"max_change": 1.0}, False),
        ({"mask": digest(np.full((3, 8, 8), 255, np.uint8))}, False),
        ({"budget": 0}, True),
        ({"budget": 63}, True),
        ({"budget": 191, "structure": "element"}, True),
        ({"max_change": 254 / 255}, True),
        ({"mask": "another"}, True),
    ],
)
def test_a_stored_failure_is_robustness_only_under_a_limit(tmp_path, settings, robust):
    summary = read_run(made_up_run(tmp_path / "run", [{"status": "failure"}], **settings)).summary
    assert {point["accuracy"] for point in summary["best"]["accuracy"]} == {robust}
    assert ("attack's weakness" in " ".join(summary["warnings"])) != robust
