"""`table`, `compare` and `transfer`, against scipy, enumeration and linear models."""

import csv
import io
import itertools
import json
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from commands import pinprick_command, read_png, write_folders, write_model
from helpers import linear_case
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from pages import made_up_run, reseal
from PIL import Image
from scipy import stats

import pinprick
from pinprick.analysis.inference import mcnemar, median_interval, paired_interval

NAME = r"=a|b*c* _d_ <img src=x> [e](f) 100% & \input{g} $h$ #~^ `i` --j http://k.l"


@pytest.fixture
def stored(tmp_path):
    """Makes a run from each image's size or status. `attack` and `model` are edits to its run.json."""
    numbers = itertools.count()

    def make(outcomes, attack=None, model=None, data=None, first=0, **settings):
        rows = [
            {"original_sha256": str(first + at)} | ({"status": each} if isinstance(each, str) else {"pixels": each})
            for at, each in enumerate(outcomes)
        ]
        folder = made_up_run(tmp_path / f"run{next(numbers)}", rows, pictures=1, **{"max_change": 0.5} | settings)
        manifest = json.loads((folder / "run.json").read_text())
        manifest["settings"]["methods"]["auto"] |= attack or {}
        manifest["model"] |= model or {}
        manifest["data"] |= data or {}
        (folder / "run.json").write_text(json.dumps(manifest))
        reseal(folder)
        return folder

    return make


def rows_of(*runs, **options):
    return list(csv.DictReader(io.StringIO(pinprick.table(runs, format="csv", **options))))


@given(st.lists(st.integers(1, 30), min_size=1, max_size=60))
def test_the_interval_of_a_median_is_scipys(values):
    expected = stats.quantile_test(values).confidence_interval()
    assert median_interval(values) == (None if np.isnan(expected.low) else tuple(expected))


@given(st.integers(0, 300), st.integers(1, 300))
def test_the_test_is_the_exact_binomial(lost, gained):
    assert mcnemar(lost, gained) == pytest.approx(stats.binomtest(lost, lost + gained).pvalue)


@pytest.mark.parametrize(("down", "up"), [(0.02, 0.02), (0.2, 0.05), (0.1, 0.5), (0.1, 0.0)])
def test_the_paired_interval_covers_the_true_difference(down, up):
    outcomes = [(lost, gained, 40 - lost - gained) for lost in range(41) for gained in range(41 - lost)]
    held = [
        low <= up - down <= high for lost, gained, _ in outcomes for low, high in [paired_interval(lost, gained, 40)]
    ]
    assert 0.94 < stats.multinomial.pmf(outcomes, 40, [down, up, 1 - down - up])[held].sum() < 0.9999


def test_a_row_holds_the_mean_over_seeds_with_intervals_and_spread(stored):
    rest = ["failure", "inconclusive", "misclassified"]
    seeds = [1, 1, 2, 3, 4, 5, 9, *rest], [1, 2, 4, 4, 6, 7, 9, *rest]
    (row,) = rows_of(*(stored(sizes, {"seed": seed}) for seed, sizes in enumerate(seeds)), budgets=[3])
    wilson = np.mean([stats.binomtest(count, 10).proportion_ci(method="wilson") for count in (4, 6)], 0)
    expected = {
        "images": 10, "seeds": 2, "clean_accuracy": 0.9, "inconclusive": 1, "fooled": 7 / 9,
        "accuracy_at_3": 0.5, "accuracy_at_3_low": wilson[0], "accuracy_at_3_high": wilson[1],
        "accuracy_at_3_sd": np.std([0.4, 0.6], ddof=1),
        "median_size": 3.5, "median_size_low": 1, "median_size_high": 9, "median_size_sd": np.std([3, 4], ddof=1),
    }  # fmt: skip
    assert {name: float(row[name]) for name in expected} == pytest.approx(expected, abs=1e-6)


def test_separate_budgets_share_a_row_and_what_was_not_searched_stays_empty(stored):
    (row,) = rows_of(stored([1, "failure"], budget=1), stored([2, 3], budget=3), budgets=[1, 2, 3, 4])
    assert [row[f"accuracy_at_{budget}"] for budget in (1, 2, 3, 4)] == ["0.5", "", "0.0", ""]
    assert rows_of(stored(["inconclusive"] * 2))[0]["accuracy_at_1"] == ""


@pytest.mark.parametrize(
    "other",
    [
        {"model": {"sha256": "retrained"}},
        {"attack": {"settings": {"steps": 5}}},
        {"attack": {"target": 1}},
        {"attack": {"structure": "element"}},
        {"max_change": 0.1},
        {"jpeg": 80},
        {"first": 1},
        {"budget": 2},
        {},
    ],
)
def test_unlike_runs_get_rows_that_can_be_told_apart(stored, other):
    rows = rows_of(stored([1, 2]), stored([1, 2], **other))
    assert (len(rows), rows[0] != rows[1]) == (2, True)


def test_names_stay_text_in_every_format(stored):
    run = stored([1], model={"name": NAME + "\n"})
    assert rows_of(run)[0]["model"] == f"'{NAME}\\n"
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(pinprick_command("table", run).out)
    cell = next(tokens[at + 1] for at, token in enumerate(tokens) if token.type == "td_open")
    assert [(child.type, child.content) for child in cell.children] == [("text", NAME + "\\n")]
    begin, top, header, _, line, *_ = pinprick_command("table", run, "--format", "LaTeX").out.splitlines()
    bare = re.sub(r"\\text[a-z]+\{\}|\\[&%$#_{}]", "", line.removesuffix(r"\\"))
    assert (top, re.findall(r"[\\%$#_~^<>|`]|--j", bare)) == (r"\toprule", [])
    assert bare.count("&") + 1 == header.count("&") + 1 == len(re.search(r"\{([lr]+)\}", begin)[1])


@pytest.mark.parametrize(("lost", "gained", "status"), [(5, 0, 0), (6, 0, 1), (0, 9, 0), (12, 6, 0), (0, 0, 0)])
def test_only_a_significant_loss_fails(stored, lost, gained, status):
    pairs = [(4, 3)] * lost + [(3, "failure")] * gained + [(9, 9), (1, "misclassified"), (2, "inconclusive")]
    before, after = (stored(side) for side in zip(*pairs, strict=True))
    found = pinprick.compare(before, after, 3)
    assert (found.lost, found.gained, found.before) == (lost, gained, (lost + 1) / len(pairs))
    assert found.low < found.difference == pytest.approx(found.after - found.before)
    outcome = pinprick_command("compare", before, after, "--budget", 3, "--fail-if-worse")
    assert (outcome.status, "significantly worse" in outcome.out) == (status, bool(status))
    assert pinprick_command("compare", before, after, "--budget", 3).status == 0


def test_without_a_budget_the_loss_is_found_wherever_it_lies(stored):
    found = pinprick.compare(stored([1] * 20 + [40] * 8), stored([1] * 20 + [30] * 8))
    assert (found.budget, found.worse) == (30, True)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"first": 1, "data": {"sha256": "other"}}, "different images"),
        ({"data": {"labels": None}}, "different labels"),
        ({"max_change": 0.1}, "max_change (128/255 before, 25.5/255 after)"),
        ({"budget": 3}, "budget (none before, 3 after)"),
        ({"attack": {"target": "best"}}, "target (none before, best after)"),
        ({"attack": {"structure": "region"}}, "structure (pixel before, region after)"),
        ({"attack": {"settings": {"steps": 5}}}, "no attack in common"),
        ({"outcomes": ["inconclusive"] * 2}, "measured nothing"),
        ({"outcomes": [1]}, "different images"),
    ],
)
def test_runs_that_cannot_be_paired_are_refused(stored, other, message):
    outcome = pinprick_command("compare", stored([1, 2]), stored(**{"outcomes": [1, 2]} | other), "--fail-if-worse")
    assert (outcome.status, message in outcome.err) == (2, True), outcome.err


def test_images_are_paired_by_content_and_only_shared_attacks_count(tmp_path):
    model, images, labels = linear_case(8)
    before = pinprick.evaluate(model, (images, labels), tmp_path / "before", "jsma", structure="element")
    after = pinprick.evaluate(model, (images.flip(0), labels.flip(0)), tmp_path / "after", ["jsma", "auto"], "element")
    found = pinprick.compare(before, after)
    assert (found.lost, found.gained, "auto in" in found.sentences[-1]) == (0, 0, True)
    assert after.summary["best"]["mean"]["elements"] < before.summary["best"]["mean"]["elements"]


def test_table_and_compare_load_no_heavy_library(stored):
    code = "import sys, pinprick; pinprick.table(sys.argv[1:]); pinprick.compare(*sys.argv[1:]); "
    code += "print({'torch', 'matplotlib', 'scipy.stats', 'pandas'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code, stored([1]), stored([2])], text=True) == "set()\n"


@pytest.mark.parametrize("target", [None, "worst"])
def test_transfer_counts_what_the_other_model_says_to_the_saved_files(tmp_path, target):
    model, images, labels = linear_case(40)
    noise = linear_case(seed=1)[0]

    def other(images):
        return model(images) + 0.3 * noise(images)

    run = pinprick.evaluate(model, (images, labels), tmp_path, target=target, steps=30)
    said = [
        [int(other(read_png(tmp_path / path)[None]).argmax()) for path in (row.original, row.adversarial)]
        for row in run.records
    ]
    fooled = [
        after != row.label if target is None else after == row.target
        for row, (before, after) in zip(run.records, said, strict=True)
        if row.status == "success" and before == row.label
    ]
    found = pinprick.transfer(run, other, batch_size=7)
    assert 0 < found.fooled == sum(fooled) < found.tried == len(fooled) < 40
    assert pinprick.transfer(run, model).share == 1
    for wrong, message in (
        (lambda x: model(x).roll(1, 1), "near chance"),
        (lambda x: model(x)[:, :2], "has 2 classes"),
    ):
        with pytest.raises(pinprick.InputError, match=message):
            pinprick.transfer(run, wrong)


def test_the_command_takes_photos_through_the_other_models_pipeline_and_loads_no_other(tmp_path, net, batch):
    photos = write_folders(
        tmp_path / "photos", batch[0][:2].repeat_interleave(2, 2).repeat_interleave(2, 3), batch[1][:2]
    )
    own, other = write_model(tmp_path, net), write_model(tmp_path, net, name="other")
    assert (
        pinprick_command(
            "attack", photos, "--model", own, "--size", 12, "--steps", 20, "--out", tmp_path / "run"
        ).status
        == 0
    )
    (tmp_path / "model.py").unlink()
    words = "transfer", tmp_path / "run", "--model", other, "--size", 12
    assert pinprick_command(*words).out.startswith("2 of 2 saved attacks fool other.py:load too: 100%")
    Image.new("RGB", (24, 24)).save(tmp_path / "run/images/auto/000001.png")
    assert "000001.png was altered" in pinprick_command(*words).err


def test_another_goal_is_another_threat(tmp_path):
    model, images, labels = linear_case(6, classes=5)
    goals = {"plain": None, "two": pinprick.TopK(2), "three": pinprick.TopK(3)}
    runs = [
        pinprick.evaluate(model, (images, labels), tmp_path / name, steps=20, goal=goal) for name, goal in goals.items()
    ]
    assert [row["threat"] for row in rows_of(*runs)] == ["–", "goal top 2", "goal top 3"]
    for before, message in zip(runs, ("none before, top 3 after", "top 2 before, top 3 after"), strict=False):
        with pytest.raises(pinprick.InputError, match=message):
            pinprick.compare(before, runs[2])
    assert pinprick.transfer(runs[1], model).share == 1
    assert pinprick.transfer(runs[1], lambda x: model(x) + 3 * torch.eye(5)[labels[0]]).share < 1
