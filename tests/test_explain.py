import json
import math

import numpy as np
import pytest
import torch
from commands import as_bytes, pinprick_command, read_png, read_rows, write_model
from helpers import assert_true_result, linear_case
from hypothesis import given
from hypothesis import strategies as st
from pages import words

import pinprick
from pinprick.analysis.saliency import interpretability_score, saliency_map
from pinprick.audit.relevance import other_regions
from pinprick.methods import counterfactual
from pinprick.runs.findings import read_map
from pinprick.runs.regions import read_relevance
from pinprick.runs.stored import read_run


def test_saliency_of_a_linear_model_is_made_of_its_weights():
    model, images, labels = linear_case(count=7)
    targets, weights = (labels + 1) % 3, model[1].weight.detach().view(3, 3, 6, 6)
    expected = weights[targets].relu() * (-weights[labels]).relu()
    with torch.inference_mode():
        assert torch.allclose(saliency_map(model, images.clone(), labels.clone(), targets, batch_size=3), expected)
    signed = saliency_map(lambda x: model(x).softmax(1), images, labels, targets, signed=True)
    assert torch.allclose(signed, weights[targets] * weights[labels].abs())
    assert model[1].weight.grad is None
    assert saliency_map(lambda x: model(x).detach(), images, labels, targets).isnan().all()


def test_score_takes_the_nearest_rank_over_the_non_zero_entries():
    saliency = torch.tensor([[0.0, 0, 0, 1, 2, 3, 4]]).expand(2, -1)
    change = torch.tensor([[5.0, 0, 0, 0, 3, 0, -4], [0] * 7])
    # The ranks are 0 1 2 3 4, so these percentiles are 0, 1, 2 and 4.
    scores = interpretability_score(change, saliency, (0, 40, 50, 90))
    assert scores[0].tolist() == pytest.approx([5 / math.sqrt(50), 5 / math.sqrt(50), 4 / math.sqrt(50), 0])
    assert scores[1].isnan().all()


@given(st.integers(0, 1000))
def test_score_falls_with_the_percentile_and_ignores_scale(seed):
    change, saliency = torch.randn(2, 3, 2, 4, 4, generator=torch.Generator().manual_seed(seed))
    scores = interpretability_score(change, saliency.relu())
    assert ((scores >= 0) & (scores <= 1)).all()
    assert (scores.diff() <= 1e-6).all()
    assert torch.allclose(scores, interpretability_score(8 * change, saliency.relu() / 4))


def test_a_run_stores_each_methods_curve(net, batch, tmp_path):
    run = pinprick.evaluate(net, batch, tmp_path / "run", "jsma")
    result = pinprick.attack(net, *batch, "jsma")
    maps = saliency_map(net, result.original, result.labels, result.predictions)
    expected = interpretability_score(result.adversarial - result.original, maps)[result.success].mean(0)
    stored = json.loads((run.folder / "saliency.json").read_text())["methods"]["jsma"]
    assert stored["scores"] == pytest.approx(expected.tolist(), abs=1e-4)
    assert stored["scores"][-1] > stored["even_change"][-1]


def test_reaches_the_confidence_for_each_image_and_target(net, batch):
    images, labels = batch[0][:2], batch[1][:2]
    targets = [(int(labels[0]) + 2) % 4, int(labels[0])]
    found = pinprick.explain(net, images, targets, confidence=0.95)
    assert (found.indices.tolist(), found.targets.tolist()) == ([0, 0, 1, 1], targets * 2)
    assert torch.equal(found.success, found.targets != labels[found.indices])
    assert "own class" in found.notes[1]
    assert_true_result(net, images[found.indices], labels[found.indices], found)
    assert (net(found.adversarial).softmax(1)[range(4), found.targets][found.success] >= 0.95).all()
    assert torch.equal(found.region.sum((1, 2)), found.pixels)
    assert torch.allclose(found.saliency, saliency_map(net, found.original, found.labels, found.targets))
    assert len(found.plot().axes) == 20
    assert "Amplified change" in found._repr_html_()


def test_points_at_the_only_place_that_matters_and_trims_the_fringe(monkeypatch):
    """The model reads a 4×4 patch. It also reads everything else, too weakly to matter."""
    weights = torch.full((1, 16, 16), 0.05)
    weights[:, 9:13, 2:6] = 1

    def model(images):
        score = ((images - 0.5) * weights).sum((1, 2, 3)) - 1
        return torch.stack([torch.zeros_like(score), score], 1)

    image = torch.full((1, 16, 16), 128, dtype=torch.uint8)
    trimmed = pinprick.explain(model, image, 1)
    assert trimmed.region[0, 9:13, 2:6].all()
    assert trimmed.region[0, 8:14, 1:7].sum() > trimmed.pixels / 2
    monkeypatch.setattr(counterfactual, "_FAINT", (0.0,))
    assert pinprick.explain(model, image, 1).pixels > trimmed.pixels


def test_keeps_its_limits(net, batch):
    images, labels = batch[0][:2], batch[1][:2]
    mask = torch.arange(12) < 9
    found = pinprick.explain(net, images, (labels + 1) % 4, max_change=0.3, mask=mask, steps=300)
    assert found.success.any()
    assert not found.region[..., 9:].any()
    assert found.linf.max() <= 0.3
    assert found.backwards.max() <= 300
    assert pinprick.explain(net, images, steps=2).status == ["inconclusive"] * 2
    assert len(pinprick.explain(net, images[:0])) == 0


@pytest.mark.parametrize("method", [None, "strattack"])
def test_a_change_all_over_the_image_explains_nothing(tmp_path, method):
    def model(images):
        return torch.stack([torch.zeros(len(images)), 100 * (images.mean((1, 2, 3)) - 0.8)], 1)

    image = torch.full((1, 1, 12, 12), 128, dtype=torch.uint8)  # Two thirds of it would have to turn white.
    assert pinprick.attack(model, image, structure="region", target=1, confidence=0.9).success.all()
    found = pinprick.explain(model, image, 1, method=method, steps=400)
    assert (found.status, "over half of the image" in found.notes[0]) == (["inconclusive"], True)


def test_the_command_does_not_call_the_whole_image_a_region(net, batch, tmp_path):
    np.savez(tmp_path / "data.npz", images=as_bytes(batch[0][:4]))
    call = "explain", tmp_path / "data.npz", "--model", write_model(tmp_path, net), "--out", tmp_path / "run"
    assert "Found 0 of 4" in pinprick_command(*call, "--steps", 10).out
    assert any("over half" in row["note"] for row in read_rows(tmp_path / "run"))


@pytest.mark.parametrize(
    "arguments", [{"target": []}, {"target": [1, "cat"]}, {"target": 9}, {"confidence": 1}, {"confidence": None}]
)
def test_refusals(net, batch, arguments):
    with pytest.raises(pinprick.InputError, match=next(iter(arguments))):
        pinprick.explain(net, batch[0], **arguments)


def test_command_writes_a_run_that_verifies(net, batch, tmp_path):
    images, labels = batch[0][:1], batch[1][:1]
    names, first, second = ["top", "left", "bottom", "right"], (int(labels) + 1) % 4, (int(labels) + 2) % 4
    # The label is wrong: it is the model's own decision that is explained.
    np.savez(tmp_path / "data.npz", images=as_bytes(images), labels=[first], classes=names)
    out = tmp_path / "run"
    command = ["explain", tmp_path / "data.npz", "--model", write_model(tmp_path, net), "--out", out]
    outcome = pinprick_command(*command, "--target", names[first].upper(), "--target", second, "--confidence", "80%")
    assert outcome.status == 0
    assert "Found 2 of 2" in outcome.out
    for row, target in zip(read_rows(out), (first, second), strict=True):
        assert row["method"] == f"to {names[target]}"
        assert net(read_png(out / row["adversarial"])[None]).softmax(1)[0, target] >= 0.8
    run = read_run(out)
    expected, stored = saliency_map(net, images, labels, labels * 0 + second)[0], read_map(run, run.records[1])
    assert np.allclose(stored / stored.max(), expected / expected.max(), atol=0.01)
    page = (out / "report.html").read_text(encoding="utf-8")
    assert all(
        page.count(f'alt="{view}:') == 2
        for view in ("Original", "Counterfactual", "Region", "Amplified change", "Saliency")
    )
    assert pinprick_command("verify", out).status == 0
    assert pinprick_command(*command, "--target", "sideways").status == 2


def test_under_torchrun_only_the_first_process_speaks(net, batch, tmp_path, monkeypatch):
    np.savez(tmp_path / "one.npz", images=batch[0][:1])
    monkeypatch.setenv("WORLD_SIZE", "2")
    call = ["explain", tmp_path / "one.npz", "--model", write_model(tmp_path, net), "--steps", 8, "--out"]
    for rank in (1, 0):
        monkeypatch.setenv("RANK", str(rank))
        outcome = pinprick_command(*call, tmp_path / "run")
        assert (outcome.status, "counterfactuals" in outcome.out) == (0, rank == 0)


def reading(weights):
    """A model that says class 1 once the image, weighted so, is bright enough."""

    def model(images):
        score = ((images - 128 / 255) * weights).sum((1, 2, 3)) - 1
        return torch.stack([torch.zeros_like(score), score], 1)

    return model


GREY = torch.full((1, 1, 24, 24), 128, dtype=torch.uint8)
PATCH = torch.zeros(24, 24).index_fill(0, torch.arange(13, 18), 1) * (torch.arange(24) // 5 == 1)


def paint_patch(model, inputs, labels, targeted):
    model(inputs)
    return inputs + 0.2 * PATCH


def test_the_same_region_matters_to_a_model_that_reads_it_alone_and_not_to_one_that_reads_everything():
    alone, everything = (pinprick.explain(reading(weights), GREY, 1, method=paint_patch) for weights in (PATCH, 1))
    assert torch.equal(alone.region, everything.region)
    assert [(each.tried, each.enough) for each in alone.relevance + everything.relevance] == [(8, 0), (8, 8)]
    assert (alone.matters.tolist(), everything.matters.tolist()) == ([True], [False])
    assert pinprick.explain(reading(PATCH), GREY, 1).matters.all()


@pytest.mark.parametrize(
    ("model", "mask"),
    [(lambda x: reading(PATCH)(x).detach(), None), (reading(PATCH), PATCH > 0)],
    ids=["blind", "cramped"],
)
def test_a_region_never_matters_for_want_of_a_measurement(model, mask):
    found = pinprick.explain(model, GREY, 1, method=paint_patch, mask=mask)
    assert (found.status, found.relevance[0].verdict, bool(found.matters)) == (["success"], "not measured", False)


@given(st.integers(0, 1000), st.floats(0.02, 0.6))
def test_other_regions_are_as_large_and_share_no_pixel(seed, share):
    random = np.random.default_rng(seed)
    allowed = random.random((9, 14)) < 0.9
    region = allowed & (random.random((9, 14)) < share)
    others = other_regions(region, allowed)
    assert bool(others) == (0 < 2 * region.sum() <= allowed.sum())
    assert all(other.sum() == region.sum() and not (other & (region | ~allowed)).any() for other in others)


def test_the_command_takes_methods_grows_and_says_whether_each_region_matters(net, batch, tmp_path):
    np.savez(tmp_path / "data.npz", images=as_bytes(batch[0][:2]))
    out, words_of = tmp_path / "run", ["explain", tmp_path / "data.npz", "--model", write_model(tmp_path, net)]
    assert pinprick_command(*words_of, "--out", out, "--limit", 1, "--method", "auto", "--steps", 40).status == 0
    outcome = pinprick_command(*words_of, "--out", out, "--method", "gse,auto", "--steps", 40)
    run = read_run(out)
    assert (list(run.attacks), len(run.records)) == (["to the best target by auto", "to the best target by gse"], 4)
    measured, page = read_relevance(run), words(out / "report.html")
    assert measured.keys() == {(row.index, row.method) for row in run.records if row.status == "success"} != set()
    for text in (page, outcome.out):
        assert f"The region matters in {sum(each.matters for each in measured.values())} of" in text
        assert (text.count("This region is enough"), "would have to" in text) == (len(measured), False)
    assert pinprick_command("verify", out).status == 0
    assert "the run is an explanation" in pinprick_command("attack", *words_of[1:], "--out", out).err
    (out / "regions.json").write_text((out / "regions.json").read_text().replace('"tried": 8', '"tried": 80'))
    assert "regions.json was altered" in pinprick_command("verify", out).out
