"""Robust means that our best search failed: the gate, and how a weaker search's figure is worded."""

import json

import numpy as np
import pytest
import torch
from commands import as_bytes, pinprick_command, read_rows, write_model

import pinprick
from pinprick.methods import auto

WITHOUT_GRADIENTS = "return lambda x: net(x).detach()"


@pytest.fixture(autouse=True)
def _short_search_on_scores(monkeypatch):
    monkeypatch.setattr(auto, "_STEPS_WITH_BUDGET", 400)
    monkeypatch.setattr(auto, "_STEPS_WITHOUT", 400)


@pytest.fixture
def command(tmp_path, net, batch):
    np.savez(tmp_path / "data.npz", images=as_bytes(batch[0][:4]), labels=batch[1][:4])

    def run(options, body="return net"):
        model = write_model(tmp_path, net, body)
        return pinprick_command(
            "attack", tmp_path / "data.npz", "--model", model, "--out", tmp_path / "run", *options.split()
        )

    return run


@pytest.mark.parametrize(
    "weak",
    ["--method atos-linf --steps 40", "--method ead --steps 40", "--method gse --steps 40", "--method spgd --steps 1"],
)
def test_a_weak_method_is_worded_as_such_and_cannot_pass_the_gate(tmp_path, command, weak):
    options = f"{weak} --budget 12"
    left, rows = command(options), read_rows(tmp_path / "run")
    assert "failure" in {row["status"] for row in rows}
    assert f"Left by {weak.split()[1]} in" in left.out
    assert "Accuracy" not in left.out + (tmp_path / "run/report.html").read_text()

    gated = command(f"{options} --fail-under 0.25")
    assert (gated.status, "Failed: 0.00%" in gated.out, "Accuracy with at most 12" in gated.out) == (1, True, True)
    grown = read_rows(tmp_path / "run")
    assert (grown[::2], {(row["method"], row["status"]) for row in grown[1::2]}) == (rows, {("auto", "success")})
    assert pinprick_command("verify", tmp_path / "run").status == 0
    assert (command(options).status, read_rows(tmp_path / "run")) == (0, grown)


def test_few_steps_do_not_weaken_the_gate(tmp_path, command):
    assert command("--steps 5 --budget 6 --fail-under 0.25").status == 1
    assert [row["status"] for row in read_rows(tmp_path / "run") if row["method"] == "auto-gate"] == ["success"] * 4


def test_a_gate_that_is_stopped_goes_on_and_loses_no_row(tmp_path, command, monkeypatch):
    command(options := "--method ead --steps 40 --budget 12 --batch-size 2")
    rows, usual = read_rows(tmp_path / "run"), auto.Auto.run
    calls = iter([usual, lambda *_: (_ for _ in ()).throw(KeyboardInterrupt), usual])
    monkeypatch.setattr(auto.Auto, "run", lambda *arguments: next(calls)(*arguments))
    assert command(f"{options} --fail-under 0.25").status == 130
    assert "Left by" in command(options).out  # The gate's search has not taken every image yet.
    assert "Failed" in command(f"{options} --fail-under 0.25").out
    assert read_rows(tmp_path / "run")[::2] == rows
    assert pinprick_command("verify", tmp_path / "run").status == 0


@pytest.mark.parametrize(
    ("body", "options"), [("return net", ""), (WITHOUT_GRADIENTS, ""), (WITHOUT_GRADIENTS, "--method atos")]
)
def test_the_gate_judges_the_true_accuracy(tmp_path, net, batch, command, body, options):
    truth = 1 - pinprick.exhaustive(net, batch[0][:4], quiet=True).success.float().mean().item()
    assert truth > 0
    passed = command(f"{options} --budget 1 --fail-under {truth}", body)
    assert (passed.status, f"Passed: {truth:.2%}" in passed.out) == (0, True)
    assert len(read_rows(tmp_path / "run")) == (8 if options else 4)
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert summary["best"]["accuracy"][-1]["accuracy"] == truth


def test_an_accuracy_just_under_the_gate_fails(tmp_path, net, batch, command):
    np.savez(tmp_path / "data.npz", images=as_bytes(batch[0][:4]), labels=[*batch[1][:3], (batch[1][3] + 1) % 4])
    statuses = [command(f"--budget 1 --max-change 1/255 --fail-under {least}").status for least in ("0.75", "75.1%")]
    assert statuses == [0, 1]


@pytest.mark.parametrize("steps", [None, 300])
def test_a_gradient_that_misleads_is_not_the_last_word(net, batch, steps):
    def model(x):
        return 2 * net(x).detach() - net(x)  # The true values, with the opposite gradient.

    assert pinprick.attack(model, *batch, "sigma-zero", budget=8, steps=100).status == ["failure"] * 8
    assert pinprick.attack(model, *batch, budget=8, steps=steps).success.all()


@pytest.mark.parametrize(
    "limit", [{"budget": 1}, {"max_change": 1 / 255}, {"mask": torch.eye(12)[0][:, None] * torch.eye(12)[0]}]
)
@pytest.mark.parametrize("steps", [4, 6, 12, 40])
def test_auto_says_failure_only_after_a_search_on_scores(net, batch, limit, steps):
    result = pinprick.attack(net, *batch, steps=steps, **limit)
    failed = torch.tensor([status == "failure" for status in result.status])
    assert failed.any() or steps < 12
    assert (result.forwards - result.backwards >= 3)[failed].all()


def test_a_figure_with_nothing_behind_it_is_not_measured(tmp_path, command):
    outcome = command("--budget 3 --steps 1")
    assert ("changed: not measured" in outcome.out, ": 0.0%" in outcome.out) == (True, False)
    assert "not measured" in (tmp_path / "run/report.html").read_text()


@pytest.mark.parametrize(
    ("budget", "body"),
    [(144, "return lambda x: net(x) + 1e3 * torch.eye(4)[0]"), (1, "return lambda x: torch.eye(4)[net(x).argmax(1)]")],
)
def test_a_search_that_shows_nothing_does_not_pass_the_gate(command, budget, body):
    outcome = command(f"--limit 1 --budget {budget} --max-change {1 if budget > 1 else '8/255'} --fail-under 0", body)
    assert (outcome.status, "not measured" in outcome.out.splitlines()[-1]) == (1, True)


@pytest.mark.parametrize(
    ("options", "structure"),
    [("--method gse", "pixel"), ("--method gse --structure region", "region"), ("--method ead", "element")],
)
def test_the_gate_faces_the_threat_that_was_asked_for(tmp_path, command, options, structure):
    command(f"{options} --steps 5 --budget 30 --fail-under 0")
    assert json.loads((tmp_path / "run/run.json").read_text())["settings"]["methods"]["auto"]["structure"] == structure


def test_a_search_for_elements_does_not_vouch_for_pixels(tmp_path, command):
    assert "Accuracy with at most 2 elements" in command("--method ead --steps 5 --budget 2 --fail-under 0").out
    assert "Accuracy" not in command("--method spgd --steps 5 --budget 2").out
    assert "Accuracy with at most 2 pixels" in command("--method spgd --steps 5 --budget 2 --fail-under 0").out
    assert pinprick.read_run(tmp_path / "run").attacks["auto-gate"].structure == "pixel"


def test_steps_that_cut_the_search_on_scores_short_are_not_full_effort(tmp_path, net, batch, monkeypatch):
    monkeypatch.setattr(auto, "_STEPS_WITH_BUDGET", 4000)
    run = pinprick.evaluate(net, batch, tmp_path / "run", budget=30, steps=400)
    assert "Left by auto in 400 steps" in repr(run)


def test_a_search_on_scores_that_compared_nothing_is_no_failure(net, batch):
    assert set(pinprick.attack(net, batch[0][:2], budget=1, max_change=0.01, steps=4).status) == {"inconclusive"}
