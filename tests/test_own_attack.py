"""A user's own attack gets our verdict, has its passes counted, and runs only at the user's word."""

from functools import partial

import numpy as np
import pytest
import torch
from commands import as_bytes, pinprick_command, read_rows, write_model
from helpers import assert_true_result, linear_case, linear_optimum

import pinprick

ATTACKS = """
from __future__ import annotations
from dataclasses import dataclass
from pathlib import Path
import pinprick, torch

Path(__file__).with_name("ran").touch()

def swap(model, inputs, labels, targeted=False, shift=1):
    print("working")
    model(inputs)
    return inputs.roll(shift, 0)

@dataclass(frozen=True, kw_only=True)
class Impostor(pinprick.Method):
    name = "auto"
    supports = pinprick.Support((pinprick.Structure.PIXEL,))
    shift: int = 1

    def run(self, problem):
        problem.attempt(problem.images.roll(self.shift, 0) - problem.images)

class Nameless(pinprick.Method):
    def run(self, problem): ...

def broken(model, inputs, labels): return 1 / 0
def mute(model, inputs, labels): pass
def needy(model, inputs, labels, eps): return inputs
"""


@pytest.fixture
def attack(tmp_path, net, batch):
    np.savez(tmp_path / "data.npz", images=as_bytes(batch[0][:3]), labels=batch[1][:3])
    (tmp_path / "mine.py").write_text(ATTACKS)
    words = "attack", tmp_path / "data.npz", "--model", write_model(tmp_path, net), "--out", tmp_path / "run"
    return lambda name, *options: pinprick_command(*words, "--method", f"{tmp_path / 'mine.py'}:{name}", *options)


def greedy(model, inputs, labels, targeted=False, steps=108):
    """It sets one element at a time to its best extreme, for the images that are not fooled yet."""
    result = inputs.clone()
    for _ in range(steps):
        with torch.no_grad():
            rows = ((model(result).argmax(1) == labels) != targeted).nonzero()[:, 0]
        if not len(rows):
            break
        part = result[rows].requires_grad_()
        logits = model(part)
        (logits.gather(1, labels[rows, None]) - logits.gather(1, 1 - labels[rows, None])).sum().backward()
        slope = part.grad.flatten(1) * (1 if targeted else -1)
        best = (slope * ((slope > 0).float() - result[rows].flatten(1))).argmax(1)
        result.flatten(1)[rows, best] = (slope > 0).float()[range(len(rows)), best]
    return result


@pytest.mark.parametrize("targeted", [False, True])
def test_a_function_reaches_the_optimum_with_exactly_its_own_passes(targeted):
    model, images, labels = linear_case(6, classes=2)
    result = pinprick.attack(model, images, labels, greedy, "element", target=1 - labels if targeted else None)
    fewest = linear_optimum(model, images, labels, "element")
    assert_true_result(model, images, labels, result)
    assert torch.equal(result.elements, fewest)
    assert torch.equal(result.backwards, fewest)
    assert torch.equal(result.forwards, fewest + fewest.max() + 1)
    assert model[1].weight.grad is None


def test_candidates_in_bulk_are_charged_to_their_own_images():
    model, images, labels = linear_case(3)

    def asking(model, inputs, labels):
        model(inputs[[0, 0, 0, 0, 2]] * 0.9)
        return inputs

    assert pinprick.attack(model, images, labels, asking).forwards.tolist() == [4, 0, 1]


def test_what_a_function_claims_is_not_taken_on_trust():
    def model(images):
        return torch.stack([torch.zeros(len(images)), 1e4 * (images[:, 0, 0, 0] - 128.2 / 255)], 1)

    def outcome(change, model=model, **options):
        def function(model, inputs, labels):
            model(inputs * 0.5)
            return inputs + change

        result = pinprick.attack(model, torch.full((1, 1, 4, 4), 128 / 255), None, function, **options)
        return f"{result.status[0]}: {result.notes[0]}"

    assert outcome(2.0) == "success: "
    assert outcome(2.0, budget=3) == outcome(-0.1, budget=3) == "failure: "
    assert "rounded to 8 bits" in outcome(0.4 / 255, budget=3)
    assert "held to the limits" in outcome(0.1, mask=torch.eye(4) == 0)
    assert "not finite" in outcome(torch.nan, budget=3)
    assert "did not respond" in outcome(0.0, lambda x: torch.eye(2)[model(x).argmax(1)], budget=3)


def test_missing_gradients_and_a_cap_on_queries_never_read_as_robustness():
    model, images, labels = linear_case(2, classes=2)
    short = pinprick.from_adv_lib(partial(greedy, steps=3))
    blind = pinprick.attack(lambda x: model(x).detach(), images, labels, short, budget=1, max_change=0.01)
    assert all("gradients" in note for note in blind.notes)
    shown = []

    def endless(model, inputs, labels):
        while True:
            model(inputs)

    capped = pinprick.attack(
        lambda x: shown.append(len(x)) or model(x), images[:1], None, endless, budget=1, queries=60
    )
    assert (capped.status, 30 < sum(shown) <= 60) == (["inconclusive"], True)


def test_the_command_takes_a_function_and_a_method_and_a_run_never_runs_them(tmp_path, attack):
    outcome, run = attack("swap", "--set", "shift=2", "--steps", 5), tmp_path / "run"
    assert (outcome.status, "working" in outcome.out, "Left by swap with" in outcome.out) == (0, False, True)
    assert "Accuracy" not in attack("Impostor").out
    rows = read_rows(run)
    assert [(row["method"], row["status"], row["forwards"]) for row in rows[:2]] == [
        ("swap", "success", "1"),
        ("own-auto", "success", "1"),
    ]
    assert rows[0]["adversarial_sha256"] == rows[2]["original_sha256"]

    (tmp_path / "ran").unlink()
    again = "attack", tmp_path / "data.npz", "--model", tmp_path / "model.py:load", "--out", run, "--steps", 12
    assert [pinprick_command(*words).status for words in (("verify", run), ("report", run), again)] == [0] * 3
    assert not (tmp_path / "ran").exists()

    attack("Impostor")
    (tmp_path / "mine.py").write_text(ATTACKS.replace("roll(self.shift", "roll(-self.shift"))
    attack("Impostor")
    assert list(pinprick.read_run(run).attacks) == ["swap", "own-auto", "auto", "own-auto-2"]


def test_a_faulty_attack_gets_one_line_and_leaves_the_run_as_it_was(tmp_path, attack):
    attack("swap")
    before = (tmp_path / "run/run.json").read_bytes()
    for name, message in {
        "absent": "has no attack 'absent'",
        "broken": "raised ZeroDivisionError",
        "mute": "returned NoneType",
        "needy": "a default for each other argument",
        "Nameless": "`name` and `supports`",
    }.items():
        outcome = attack(name)
        assert (outcome.status, message in outcome.err.splitlines()[-1]) == (2, True), outcome.err
    assert (tmp_path / "run/run.json").read_bytes() == before
    assert pinprick_command("verify", tmp_path / "run").status == 0


def test_the_same_source_around_other_values_is_another_attack(tmp_path):
    def rolling(shift):
        return lambda model, inputs, labels, norm=None: inputs.roll(shift, 0) + 0 * model(inputs).sum()

    model, images, labels = linear_case(3)
    for function in (rolling(1), rolling(2), rolling(1), partial(rolling(1), norm=float("inf"))):
        run = pinprick.evaluate(model, (images, labels), tmp_path, function)
    assert list(run.attacks) == ["lambda", "lambda-2", "lambda-3"]
