"""The command, as its users call it."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from commands import as_bytes, pinprick_command, read_png, read_rows, write_folders, write_model
from helpers import shapes
from pages import words
from PIL import Image

from pinprick.methods import METHODS


@pytest.fixture
def attack(tmp_path, net, batch):
    """Runs `pinprick attack` on the eight images, briefly, into tmp_path/run."""
    np.savez(tmp_path / "data.npz", images=as_bytes(batch[0]), labels=batch[1])
    usual = write_model(tmp_path, net)

    def run(*options, data=tmp_path / "data.npz", model=usual, out=tmp_path / "run"):
        steps = [] if "--steps" in options else ["--steps", 20]
        return pinprick_command("attack", data, "--model", model, "--out", out, *steps, *options)

    return run


def summary_of(run):
    return json.loads((run / "summary.json").read_text())


def test_saved_images_fool_the_model_with_the_stated_pixels(tmp_path, net, batch, attack):
    outcome, run = attack("--batch-size", 3), tmp_path / "run"
    assert outcome.status == 0
    median = np.median([int(row["pixels"]) for row in read_rows(run)])
    first = (
        f"model.py:load was fooled on 8 of the 8 images that it got right, with a median of {median:g} of 144 pixels"
    )
    assert outcome.out.startswith(first)
    assert first in words(run / "report.html")
    assert "Clean accuracy: 100.0% (67.6% to 100.0%) on 8 images" in outcome.out
    assert "ℓ2" not in outcome.out
    assert "upper bound on robustness" in outcome.out
    assert {"run.json", "results.csv", "summary.json", "report.html", "images"} <= {p.name for p in run.iterdir()}
    for row, image, label in zip(read_rows(run), *batch, strict=True):
        original, adversarial = read_png(run / row["original"]), read_png(run / row["adversarial"])
        assert torch.equal(original, image)
        assert int(net(adversarial[None]).argmax()) == int(row["prediction"]) != int(row["label"]) == label
        assert (adversarial != original).any(0).sum() == int(row["pixels"])
    assert pinprick_command("verify", run).status == 0


def test_in_the_input_space_a_large_photo_is_saved_as_the_models_input_and_not_resized_again(tmp_path, batch, attack):
    Image.fromarray(as_bytes(batch[0])[0].transpose(1, 2, 0)).resize((500, 375)).save(tmp_path / "photo.jpg")
    outcome = attack("--size", 12, "--space", "input", data=tmp_path / "photo.jpg")
    assert "is the model's input" in outcome.out
    assert re.search(r"photo.jpg: class \d → class \d, \d+ of 144 pixels", outcome.out)
    (first,) = read_rows(tmp_path / "run")
    attack("--size", 12, "--space", "input", data=tmp_path / "run" / first["adversarial"], out=tmp_path / "again")
    (second,) = read_rows(tmp_path / "again")
    assert (second["original_sha256"], second["label"]) == (first["adversarial_sha256"], first["prediction"])


def test_limits_and_a_named_target_are_kept(tmp_path, attack):
    (tmp_path / "names.txt").write_text("top\nleft\nbottom\nright\n")
    Image.fromarray(np.tri(12, dtype=bool)).save(tmp_path / "mask.png")
    limits = "--max-change", "100/255", "--budget", 30, "--mask", tmp_path / "mask.png"
    outcome, run = attack(*limits, "--classes", tmp_path / "names.txt", "--target", "Bottom"), tmp_path / "run"
    assert "target by auto in 20 steps with at most 30 pixels changed inside the mask by up to 100/255" in outcome.out
    won = [row for row in read_rows(run) if row["status"] == "success"]
    assert {(row["target"], row["prediction"]) for row in won} == {("2", "2")}
    for row in won:
        change = (read_png(run / row["adversarial"]) - read_png(run / row["original"])).abs()
        assert change.max() <= 100.01 / 255
        assert not change.triu(1).any()
    assert pinprick_command("verify", run).status == 0


def test_several_methods_end_with_the_best_per_image(tmp_path, attack):
    outcome = attack("--method", "auto", "--method", "ATOS", "--set", "atos.steps=60", "--set", "step-size=1/100")
    rows, settings = read_rows(tmp_path / "run"), json.loads((tmp_path / "run/run.json").read_text())["settings"]
    assert [row["method"] for row in rows] == ["auto", "atos"] * 8
    assert [method["settings"]["steps"] for method in settings["methods"].values()] == [20, 60]
    assert settings["methods"]["atos"]["settings"]["step_size"] == 0.01
    best = [min(int(row["pixels"]) or 999 for row in rows[at : at + 2]) for at in range(0, 16, 2)]
    assert re.search(rf"best per image +pixels +8/8 .* {np.mean(best):.2f} ", outcome.out)
    l2, linf = (np.mean([float(row[norm]) for row in rows[::2]]) for norm in ("l2", "linf"))
    assert re.search(rf"ℓ2 +ℓ∞ .*\nauto .* {l2:.3g} +{linf:.3g} ", outcome.out)


def test_random_targets_depend_on_the_image_and_not_on_the_batch(tmp_path, attack):
    images, labels = shapes(32)
    np.savez(tmp_path / "same.npz", images=images[[0] * 12], labels=labels[[0] * 12])
    for size in (2, 12):
        attack(
            "--target",
            "random",
            "--batch-size",
            size,
            "--budget",
            0,
            data=tmp_path / "same.npz",
            out=tmp_path / str(size),
        )
    small, large = ([row["target"] for row in read_rows(tmp_path / size)] for size in ("2", "12"))
    assert small == large != small[:2] * 6
    assert set(small) == {"1", "2", "3"}


def test_odd_names_stay_text_and_an_unreadable_file_is_skipped(tmp_path, batch, attack):
    folder = write_folders(tmp_path, batch[0][:3], ["photos"] * 3) / "photos"
    for at, name in enumerate(["=1+1.png", "[red]\x1b[2J\n.png", "'é,\".png"]):
        (folder / f"{at}.png").rename(folder / name)
    (folder / "broken.jpg").write_bytes(b"\xff\xd8\xff")
    outcome, run = attack(data=folder), tmp_path / "run"
    assert outcome.status == 0
    assert {row["image"] for row in read_rows(run)} == {"'=1+1.png", r"[red]\x1b[2J\n.png", "''é,\".png"}
    assert r"[red]\x1b[2J\n.png: class" in outcome.out
    assert "Skipped broken.jpg" in outcome.err
    assert [entry["image"] for entry in json.loads((run / "run.json").read_text())["skipped"]] == ["broken.jpg"]
    assert pinprick_command("verify", run).status == 0


@pytest.mark.parametrize(
    ("body", "noticed"),
    [
        ("return net.train()", "training mode"),
        ("return lambda x: net(x).softmax(1)", "probabilities"),
        ("return lambda x: net(x + 0.01 * torch.randn_like(x))", "random"),
    ],
)
def test_diagnostics_are_shown_and_recorded(tmp_path, net, attack, body, noticed):
    assert noticed in attack("--limit", 2, model=write_model(tmp_path, net, body, "odd")).out
    assert noticed in " ".join(summary_of(tmp_path / "run")["diagnostics"])
    assert pinprick_command("verify", tmp_path / "run").status == 0


def test_an_image_that_crashes_the_model_is_inconclusive_even_alone_in_its_batch(tmp_path, net, batch, attack):
    np.savez(tmp_path / "dark.npz", images=torch.cat([batch[0][:2], 0 * batch[0][:1]]))
    fragile = write_model(tmp_path, net, "return lambda x: net(x) if x.flatten(1).any(1).all() else 1 / 0", "fragile")
    assert attack("--batch-size", 2, data=tmp_path / "dark.npz", model=fragile).status == 0
    assert [row["status"] for row in read_rows(tmp_path / "run")] == ["success", "success", "inconclusive"]
    assert pinprick_command("verify", tmp_path / "run").status == 0


def test_out_of_memory_halves_the_batch(tmp_path, net, attack):
    body = "return lambda x: net(x) if len(x) <= 2 else torch.empty(2**60, dtype=torch.uint8)"
    assert attack(model=write_model(tmp_path, net, body, "hungry")).status == 0
    assert [row["status"] for row in read_rows(tmp_path / "run")] == ["success"] * 8
    assert json.loads((tmp_path / "run/saliency.json").read_text())["methods"]["auto"]["images"] == 8
    assert pinprick_command("verify", tmp_path / "run").status == 0


def test_accuracy_near_chance_stops_before_anything_is_written(tmp_path, attack):
    images, labels = shapes(24)
    np.savez(tmp_path / "shifted.npz", images=images, labels=(labels + 1) % 4)
    outcome = attack(data=tmp_path / "shifted.npz")
    assert (outcome.status, (tmp_path / "run").exists()) == (2, False)
    assert "label order" in outcome.err
    assert attack("--allow-chance", data=tmp_path / "shifted.npz").status == 0


def test_an_exhaustive_search_states_its_cost_and_adds_its_bound(tmp_path, attack):
    outcome = attack("--exhaustive", "--limit", 2)
    assert "at most 2,304 forward passes" in outcome.err
    assert "Other colours were not tried" in outcome.out
    rows = read_rows(tmp_path / "run")
    assert [(row["method"], row["lower_bound"]) for row in rows] == [("auto", "1"), ("exhaustive", "1")] * 2
    assert {row["proved_minimal"] for row in rows} == {"False"}
    assert pinprick_command("verify", tmp_path / "run").status == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--method nope", "use one of auto"),
        ("--method ead --structure region", "These methods do"),
        ("--set nope=1", "auto has steps"),
        ("--set atos.steps=5", "--method atos"),
        ("--set steps=1.5", "whole number"),
        ("--set steps", "KEY=VALUE"),
        ("--max-change 8", "such as 8/255"),
        ("--max-change 8/0", "give a number"),
        ("--budget -1", "at least 0"),
        ("--budget many", "--budget"),
        ("--budget 1,000", "write 1000"),
        ("--budget 1,2.5", "whole number"),
        ("--budget 1,3 --queries 100", "give one budget"),
        ("--batch-size 0", "at least 1"),
        ("--limit 0", "at least 1"),
        ("--target 4", "0 to 3"),
        ("--fail-under 0.5", "needs --budget"),
        ("--fail-under 50 --budget 1", "from 0 to 1"),
        ("--mask absent.png", "not a file"),
        ("--labels absent.csv", "not a file"),
        ("--form int8", "use one of plain"),
        ("--seed 1 --seed 2", "--seed is given 2 times"),
        ("--budget 1 --budget=3", "--budget is given 2 times"),
        ("--target 1 --target 2", "--target is given 2 times"),
        ("--model other.py:load", "--model is given 2 times"),
        ("--set steps=5 --set steps=6", "given twice"),
        ("--frobnicate", "No such option"),
        ("absent.png", "does not exist"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(tmp_path, attack, options, message):
    outcome = attack(*options.split())
    assert (outcome.status, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert message in outcome.err
    assert not (tmp_path / "run").exists()


def test_methods_lists_every_method_and_its_settings():
    assert [line.split()[0] for line in pinprick_command("methods").out.splitlines()[1:-2]] == list(METHODS)
    assert re.search(r"iterations +200 +Ni", pinprick_command("methods", "atos").out)


def test_a_terminal_without_greek_letters_gets_the_list_too():
    done = subprocess.run(
        [sys.executable, "-m", "pinprick", "methods"],
        capture_output=True,
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
    )
    assert (done.returncode, b"one-pixel" in done.stdout) == (0, True)


def test_the_demo_runs_twice(tmp_path, monkeypatch, net):
    body = "net.class_names, net.input_size = ['top', 'left', 'bottom', 'right'], (3, 12, 12); return net"
    monkeypatch.setattr("pinprick.cli.demo.MODEL", write_model(tmp_path, net, body))
    first, second = (pinprick_command("demo", "--out", tmp_path / "demo") for _ in range(2))
    assert (first.status, second.status, first.out) == (0, 0, second.out)
    assert re.match(r"[a-z]+ → [a-z]+, [\d,]+ of 240,000 pixels", first.out)
    assert Image.open(tmp_path / "demo" / "demo.png").width > 300


def test_help_loads_no_heavy_library():
    heavy = {"torch", "timm", "matplotlib", "scipy", "pyarrow"}
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "pinprick", "--help"], capture_output=True, text=True
    )
    assert done.returncode == 0
    assert all(command in done.stdout for command in ("demo", "attack", "verify", "report", "harden", "methods"))
    assert not heavy & {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
