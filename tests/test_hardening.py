"""`harden` and its command, from the data to the report."""

import copy
import json
import os
import re
import signal
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from commands import pinprick_command, write_model
from filelock import FileLock
from helpers import shapes
from pages import made_up_run, words
from safetensors.torch import load_file
from torch import nn

import pinprick
from pinprick import InputError
from pinprick.errors import ModelError
from pinprick.hardening import pipeline
from pinprick.hardening.audit import Figures, cautions, collapse, figures_of
from pinprick.runs.stored import read_run
from pinprick.sources.models import load_model

QUICK = {"epochs": 1, "audit_images": 4, "audit_steps": 10}
QUICK_AUDIT = ["--audit-images", 4, "--audit-steps", 10]
HEALTHY = Figures(0.8, 0.12, 100, "pixel", 0.5, (0.4, 0.6), 12, 0.0, 0)


@pytest.fixture
def no_page(monkeypatch):
    """Drawing the report takes longer than all the rest."""
    monkeypatch.setattr(pipeline, "write_report", lambda *runs, **more: None)


@pytest.fixture
def call(tmp_path, net):
    """The command, but for --out."""
    images, labels = shapes(400, seed=2)
    np.savez(tmp_path / "data.npz", images=(255 * images).round().byte().permute(0, 2, 3, 1), labels=labels)
    return ["harden", tmp_path / "data.npz", "--model", write_model(tmp_path, net), "--budget", 3]


def python(*arguments, **more):
    return subprocess.Popen([sys.executable, *map(str, arguments)], text=True, **more)


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def test_the_command_writes_a_harder_model_that_attack_loads(tmp_path, call, net):
    out, source = tmp_path / "it's hard", (tmp_path / "model.safetensors").read_bytes()
    done = pinprick_command(*call, "--out", out, "--batch-size", 16, "--audit-images", 12, "--audit-steps", 30)
    assert done.status == 0, done.err
    assert "Median pixels needed" in done.out
    assert "overstates robustness" in done.out
    assert "overstates robustness" in (out / "report.html").read_text()
    page = words(out / "report.html")
    assert "12 images from the 40 held out from data.npz" in page
    assert re.search(r"Clean accuracy \S+ \S+ to \S+, on 12 images", page)
    for line in done.out.splitlines()[1:5]:
        assert " ".join(line.replace("(", "").replace(")", "").split()) in page
    assert done.out.splitlines()[1].split()[:3] == ["Clean", "accuracy", "40"]
    assert (tmp_path / "model.safetensors").read_bytes() == source
    assert not (out / "checkpoint.safetensors").exists()
    assert list(json.loads((out / "after" / "run.json").read_text())["settings"]["methods"]) == ["auto", "sparse-rs"]
    assert pinprick_command("verify", out / "after", "--model", f"{out}/hardened.py:load").status == 0

    hardened, (images, labels) = load_model(f"{out}/hardened.py:load").network, shapes(32, seed=3)
    assert same(hardened.state_dict(), load_file(out / "hardened.safetensors"))
    before, after = (pinprick.attack(model, images, labels, steps=30) for model in (net, hardened))
    assert after.pixels.median() >= 1.5 * before.pixels.median()
    assert after.status.count("misclassified") <= 4


@pytest.mark.usefixtures("no_page")
def test_a_module_is_left_as_it_was_and_its_copy_is_exported(tmp_path, net):
    images, labels = shapes(64)
    model = nn.Sequential(net, nn.Softmax(1)).train().requires_grad_(False)
    weights, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.inference_mode():
        hardened = pinprick.harden(model, (images, labels), tmp_path, 2, loss="strades", structure="region", **QUICK)
    assert same(model.state_dict(), weights)
    assert all(module.training for module in model.modules())
    assert torch.equal(torch.get_rng_state(), state)
    assert not any(
        torch.equal(new, old) for new, old in zip(hardened.model.parameters(), net.parameters(), strict=True)
    )
    for count in (1, 5):
        assert torch.allclose(load_model(hardened.spec).network(images[:count]), hardened.model(images[:count]))
    saved_examples, _ = torch.export.load(hardened.spec).example_inputs or ((), {})
    assert not any(example.any() for example in saved_examples)


@pytest.mark.usefixtures("no_page")
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_normalisation_stays_inside_and_weights_keep_their_names(tmp_path, net, precision):
    images, labels = shapes(24)
    spec = write_model(tmp_path, net, "net.class_names = list('tlbr'); return net")
    how = {"mean": 0.01, "std": 0.9, "size": 12, "precision": precision, "structure": "element"}
    hardened = pinprick.harden(spec, (images, labels), tmp_path / "out", 2, **how, **QUICK)
    net.load_state_dict(weights := load_file(tmp_path / "out" / "hardened.safetensors"))
    loaded = load_model(hardened.spec)
    assert weights["0.weight"].dtype == torch.float32
    assert torch.allclose(loaded.network(images), net((images - 0.01) / 0.9), atol=1e-5)
    assert (loaded.class_names, loaded.preprocessing.size, hardened.after.unit) == (list("tlbr"), (12, 12), "element")


@pytest.mark.usefixtures("no_page")
def test_after_kill_9_the_same_command_gives_the_same_weights(tmp_path, call):
    call = [*call, "--epochs", 12, *QUICK_AUDIT, "--out"]
    start = "import pinprick.cli as c, pinprick.hardening.training as t; t.CHECKPOINT_SECONDS = 0; c.main()"
    with python("-c", start, *call, tmp_path / "killed") as process:
        while process.poll() is None and not (tmp_path / "killed" / "checkpoint.safetensors").exists():
            time.sleep(0.002)
        os.kill(process.pid, signal.SIGKILL)
    assert "Resuming from the checkpoint" in pinprick_command(*call, tmp_path / "killed").err
    assert "Resuming" not in pinprick_command(*call, tmp_path / "whole").err
    assert same(*(load_file(tmp_path / name / "hardened.safetensors") for name in ("killed", "whole")))


def test_two_processes_train_one_model(tmp_path, call, net):
    (tmp_path / "rank.py").write_text(
        "import os, torch, pinprick.cli, pinprick.hardening.pipeline as pipeline\n"
        "def train(learner, *rest, train=pipeline.train):\n"
        "    train(learner, *rest)\n"
        "    torch.save(dict(learner.network.named_parameters()), __file__ + os.environ['RANK'])\n"
        "pipeline.train, pipeline.write_report = train, lambda *runs, **more: None\n"
        "pinprick.cli.main()\n"
    )
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
    job = [*call, "--out", tmp_path / "out", "--epochs", 2, "--device", "cpu", *QUICK_AUDIT]
    with python(*torchrun, tmp_path / "rank.py", *job, stdout=subprocess.PIPE) as process:
        said = process.communicate()[0]
    assert process.returncode == 0
    assert said.count("Clean accuracy  ") == 1
    first, second = (torch.load(tmp_path / f"rank.py{rank}") for rank in (0, 1))
    stored = load_file(tmp_path / "out" / "hardened.safetensors")
    assert same(first, second)
    assert same(first, {name: stored[name] for name in first})
    assert not torch.equal(first["0.weight"], net[0].weight)


@pytest.mark.usefixtures("no_page")
def test_a_folder_is_never_mixed_or_overwritten(tmp_path, net):
    data = shapes(24)
    first = pinprick.harden(net, data, tmp_path / "out", 2, **QUICK)
    written = (tmp_path / "out" / "hardened.safetensors").stat().st_mtime_ns
    assert pinprick.harden(net, data, tmp_path / "out", 2, **QUICK).after == first.after
    for cause, job in {
        "budget": (net, data, 3),
        "data": (net, shapes(24, 1), 2),
        "model": (first.model, data, 2),
    }.items():
        with pytest.raises(InputError, match=f"differs in {cause}"):
            pinprick.harden(job[0], job[1], tmp_path / "out", job[2], **QUICK)
    with FileLock(tmp_path / "out" / ".lock"), pytest.raises(InputError, match="Another process"):
        pinprick.harden(net, data, tmp_path / "out", 2, **QUICK)
    assert (tmp_path / "out" / "hardened.safetensors").stat().st_mtime_ns == written
    (tmp_path / "hardened.py").write_text("mine")
    with pytest.raises(InputError, match=r"hardened\.py, which would be overwritten"):
        pinprick.harden(net, data, tmp_path, 2, **QUICK)


@pytest.mark.usefixtures("no_page")
def test_the_audit_of_unlabelled_images_says_whose_labels_it_took(tmp_path, net):
    pinprick.harden(net, shapes(24), tmp_path, 2, held_out=shapes(6, 1)[0], **QUICK)
    data = json.loads((tmp_path / "after/run.json").read_text())["data"]
    assert data["name"] == "the 6 held out from data given in Python"
    assert data["labels"] == "the source model's predictions"


def test_what_cannot_be_trained_is_refused_before_anything_is_written(tmp_path, net):
    images, labels = shapes(40)
    cases = {
        "no weights to train": (lambda batch: net(batch), (images, labels)),
        "left to train on": (net, (images[:6], labels[:6])),
        "label order": (net, (images, (labels + 1) % 4)),
    }
    for cause, (model, data) in cases.items():
        with pytest.raises(InputError, match=cause):
            pinprick.harden(model, data, tmp_path / "out", 2)
    assert not (tmp_path / "out").exists()


@pytest.mark.usefixtures("no_page")
def test_out_of_memory_names_a_remedy_that_works_in_the_same_folder(tmp_path, net):
    def limit(module, inputs):
        if module.training and len(inputs[0]) > 8:
            raise torch.OutOfMemoryError

    net.register_forward_pre_hook(limit)
    with pytest.raises(InputError, match="smaller batch_size"):
        pinprick.harden(net, shapes(24), tmp_path, 2, **QUICK)
    assert pinprick.harden(net, shapes(24), tmp_path, 2, batch_size=8, **QUICK).after.images == 4


@pytest.mark.usefixtures("no_page")
def test_a_collapse_is_named_and_fails_the_command(tmp_path, call, net):
    done = pinprick_command(*call, "--out", tmp_path / "dead", "--rate", 100, "--epochs", 3, *QUICK_AUDIT)
    assert (done.status, "Training has collapsed" in done.out) == (1, True)
    with pytest.raises(ModelError, match="not finite"):
        pinprick.harden(net, shapes(64), tmp_path / "nan", 2, rate=1e30, epochs=5)
    assert not (tmp_path / "nan" / "hardened.safetensors").exists()


def test_each_kind_of_collapse_is_told_from_health():
    assert collapse(HEALTHY, HEALTHY, 0.6, 100) is None
    assert "one answer" in collapse(HEALTHY, replace(HEALTHY, commonest_answer=0.9, clean_accuracy=0.7), 0.6, 100)
    assert "accuracy fell" in collapse(HEALTHY, replace(HEALTHY, clean_accuracy=0.4), 0.3, 100)
    assert "mislead" in collapse(HEALTHY, replace(HEALTHY, robust_accuracy=0.02, robust_interval=(0, 0.07)), 0.7, 100)
    assert cautions(replace(HEALTHY, median_needed=3), HEALTHY, 1000, 100) == []
    assert "no more robust" in cautions(HEALTHY, HEALTHY, 1000, 100)[0]


@pytest.mark.parametrize("change", [{"clean_accuracy": 0.3}, {"clean_accuracy": 0.4, "commonest_answer": 0.8}])
def test_a_collapse_rests_on_enough_images(change):
    before = replace(HEALTHY, clean_accuracy=0.5, commonest_answer=0.4)
    assert collapse(before, replace(before, **change), 0.2, 10) is None
    assert "cannot tell that from chance" in cautions(before, replace(before, **change), 1000, 10)[0]
    assert "collapsed" in collapse(before, replace(before, **change), 0.2, 200)


def test_an_audit_that_misses_shows_neither_robustness_nor_collapse(tmp_path):
    rows = [{"index": at, "method": name, "status": "failure"} for at in range(20) for name in ("auto", "sparse-rs")]
    answers = torch.arange(20) % 3
    missed = figures_of(read_run(made_up_run(tmp_path / "run", rows)), 3, answers, answers)
    assert (missed.robust_accuracy, missed.median_needed, missed.inconclusive) == (0, 0, 20)
    assert collapse(HEALTHY, missed, 0.9, 20) is None
    assert "inconclusive on 20 images before" in cautions(missed, replace(HEALTHY, clean_accuracy=1), 1000, 100)[0]


@pytest.mark.usefixtures("no_page")
def test_misleading_gradients_do_not_pass_for_robustness(tmp_path, net):
    class Misleading(nn.Module):
        def forward(self, images):
            return 2 * images.detach() - images

    # Only sparse-rs can fool this model, and it needs several hundred queries to come well below the budget.
    how = QUICK | {"audit_images": 8, "audit_steps": 200, "rate": 1e-6}
    hardened = pinprick.harden(nn.Sequential(Misleading(), net), shapes(80), tmp_path, 30, **how)
    assert hardened.after.robust_accuracy <= 0.25
    assert hardened.after.inconclusive == 0
    assert any("gradients are masked" in warning for warning in hardened.warnings)
