"""A run gains images, methods, seeds and budgets in place, does only what is missing, and never loses a row."""

import itertools
import shutil
import threading
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from commands import pinprick_command, read_rows, write_folders
from helpers import linear_case, linear_optimum, shapes

import pinprick
from pinprick.audit import runner
from pinprick.audit.verification import faults_of
from pinprick.driver.attacker import Attacker
from pinprick.runs import checksums, store
from pinprick.sources.models import in_memory

DATA = shapes(8)
FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture
def searched(monkeypatch):
    """The method, the budget and the images of each search."""
    log, run = [], Attacker.run

    def logged(self, images, labels, options, positions=None, *rest):
        log.append((options.method.name, options.budget, positions))
        return run(self, images, labels, options, positions, *rest)

    monkeypatch.setattr(Attacker, "run", logged)
    return log


@pytest.fixture
def grow(tmp_path, net):
    """Evaluates into one folder, and checks that every earlier row and image is as it was."""
    folder = tmp_path / "run"

    def evaluate(data=DATA, **options):
        rows = read_rows(folder) if (folder / "results.csv").exists() else []
        files = {row["adversarial"]: (folder / row["adversarial"]).read_bytes() for row in rows}
        run = pinprick.evaluate(net, data, folder, **{"steps": 12} | options)
        assert [row for row in read_rows(folder) if row in rows] == rows
        assert {path: (folder / path).read_bytes() for path in files} == files
        assert list(faults_of(run, in_memory(net))) == []
        return run

    return evaluate


def test_only_the_missing_work_is_done(grow, searched):
    first, every = [0, 1, 2], list(range(8))
    for options, work in [
        ({"limit": 3}, [("auto", None, first)]),
        ({}, [("auto", None, every[3:])]),
        ({"method": ["jsma", "auto"], "limit": 3}, [("jsma", None, first)]),
        ({"steps": 20}, [("auto", None, every)]),
        ({"seed": 1}, [("auto", None, every)]),
        ({"seed": 1, "limit": 2}, []),
        ({"steps": 20}, []),
    ]:
        searched.clear()
        run = grow(**options)
        assert searched == work
    assert {name: len(run.rows(name)) for name in run.attacks} == {
        "auto": 8,
        "jsma": 3,
        "auto-steps20": 8,
        "auto-seed1": 8,
    }
    assert "jsma (3)" in run.summary["warnings"][-1]
    frame = run.to_pandas()
    assert (
        frame[frame.status == "success"].groupby("index").pixels.min().mean() == run.summary["best"]["mean"]["pixels"]
    )
    assert (len(frame), frame.seed.sum(), frame.target.isna().all()) == (27, 8, True)


def test_photos_that_join_a_folder_anywhere_are_added(tmp_path, grow, searched):
    photos = write_folders(tmp_path / "all", *DATA)
    for names in ([3, 4], [0, 7], [1, 2, 5, 6]):
        for path in (photos / str(name % 4) / f"{name}.png" for name in names):
            (folder := tmp_path / "photos" / path.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, folder)
        run = grow(tmp_path / "photos")
    assert [positions for *_, positions in searched] == [[0, 1], [2, 3], [4, 5, 6, 7]]
    for record in run.records:
        at = int(Path(record.image).stem)
        assert record.label == DATA[1][at]
        assert torch.equal(torch.tensor(run.image(record.original)) / 255, DATA[0][at])
    (tmp_path / "photos/3/3.png").unlink()
    with pytest.raises(pinprick.InputError, match="1 of them is missing"):
        grow(tmp_path / "photos")


def test_a_photo_is_recognised_when_other_folders_join_its_own(tmp_path, grow, searched):
    photos = write_folders(tmp_path / "photos", *DATA)
    labels = {f"{at}.png": int(label) for at, label in enumerate(DATA[1])}
    (tmp_path / "labels.csv").write_text(
        "image,label\n" + "".join(f"{name},{label}\n" for name, label in labels.items())
    )
    for data in (photos / "2/6.png", photos / "2", photos, photos):
        run = grow(data, labels=tmp_path / "labels.csv")
    assert [positions for *_, positions in searched] == [[0], [1], [2, 3, 4, 5, 6, 7]]
    assert [record.label for record in run.records] == [labels[Path(record.image).name] for record in run.records]


def test_another_seed_keeps_the_random_targets_and_own_targets_grow_with_the_data(tmp_path, grow):
    grow(target="random")
    run = grow(target="random", seed=5)
    assert [row.target for row in run.rows("auto")] == [row.target for row in run.rows("auto-seed5")]
    shutil.rmtree(tmp_path / "run")
    targets = (DATA[1] + 1) % 4
    grow(target=targets[:1], limit=1)
    assert [row.target for row in grow(target=targets).records] == targets.tolist()
    with pytest.raises(pinprick.InputError, match="differs in target"):
        grow(target=targets.roll(1))


def test_a_later_exhaustive_search_bounds_the_earlier_rows_without_changing_them(tmp_path):
    model, images, labels = linear_case(4, (1, 3, 3))
    model[1].bias.data = -model[1].weight.data.sum(1) / 2
    labels = model(images).argmax(1)
    pinprick.evaluate(model, (images, labels), tmp_path, structure="element")
    rows = read_rows(tmp_path)
    run = pinprick.evaluate(model, (images, labels), tmp_path, structure="element", exhaustive=True)
    assert read_rows(tmp_path)[::2] == rows
    assert run.summary["best"]["proved_minimal"] == (linear_optimum(model, images, labels, "element") <= 2).sum() > 0


def test_a_cap_on_queries_leaves_no_room_for_more_attacks(grow):
    grow(queries=100, limit=2)
    assert len(grow(queries=100, limit=3).records) == 3
    for more in ({"seed": 1}, {"method": ["auto", "jsma"]}):
        with pytest.raises(pinprick.InputError, match="no other methods or seeds"):
            grow(queries=100, **more)


class Killed(BaseException):
    """Nothing catches it, as nothing catches `kill -9`."""


def test_a_kill_before_any_write_loses_no_row(tmp_path, monkeypatch):
    model, images, labels = linear_case(3)
    monkeypatch.setattr(runner, "add_saliency", lambda *_: None)
    monkeypatch.setattr(runner, "write_report", lambda *_: None)

    def evaluate(folder, **options):
        run = pinprick.evaluate(model, (images, labels), folder, "jsma", batch_size=2, form="plain", **options)
        return [(row.index, row.method, row.adversarial_sha256) for row in run.records]

    evaluate(tmp_path / "first", limit=2)
    before, write = read_rows(tmp_path / "first"), store.write_atomically
    expected = evaluate(shutil.copytree(tmp_path / "first", tmp_path / "undisturbed"), seed=1)
    for writes in itertools.count():
        folder, calls = shutil.copytree(tmp_path / "first", tmp_path / str(writes)), itertools.count()

        def dying(path, content, calls=calls, writes=writes):
            if path.suffix != ".png" and next(calls) >= writes:
                raise Killed
            write(path, content)

        with monkeypatch.context() as patch, suppress(Killed):
            for module in (store, checksums):
                patch.setattr(module, "write_atomically", dying)
            evaluate(folder, seed=1)
            break
        assert [row for row in read_rows(folder) if row in before] == before
        assert evaluate(folder, seed=1) == expected
    assert writes > 12


def test_a_command_that_is_given_up_does_not_hold_the_run_open(tmp_path, grow, monkeypatch):
    grow(limit=2)
    with monkeypatch.context() as patch:
        patch.setattr(pinprick.Jsma, "run", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            grow(method="jsma")
    run = grow(limit=2)
    assert (run.manifest.complete, list(run.attacks), run.manifest.data.images) == (True, ["auto"], 2)


def test_two_commands_on_one_run_take_turns(tmp_path, grow, monkeypatch):
    grow(limit=2)
    other, waiting = store.Store(tmp_path / "run"), threading.Event()
    with other.turn("another"):
        pass
    monkeypatch.setattr(store, "tell", lambda _: waiting.set())
    second = threading.Thread(target=grow)
    second.start()
    assert waiting.wait(60)
    assert pinprick.read_run(tmp_path / "run").manifest.data.images == 2
    other.leave()
    second.join()
    assert len(read_rows(tmp_path / "run")) == 8


def test_a_run_of_format_1_grows_and_keeps_the_detectors_figures_while_they_hold(tmp_path):
    runs = shutil.copytree(FIXTURES / "runs-0.4.0", tmp_path / "runs")
    model, folder = f"{FIXTURES / 'run-format-1' / 'model.py'}:load", runs / "finished"
    command = "attack", runs / "colours.npz", "--model", model, "--budget", 2, "--out", folder, "--method", "jsma"
    rows = read_rows(folder)
    for options, kept in ((["--limit", 2], True), ([], False)):
        assert pinprick_command(*command, *options).status == 0
        assert (pinprick_command("verify", folder).status, (folder / "detection.json").exists()) == (0, kept)
    assert read_rows(folder)[::2] == rows


def test_several_budgets_meet_a_linear_models_optimum(tmp_path):
    model, images, labels = linear_case(16, (1, 8, 8), classes=2, seed=1)
    fewest = linear_optimum(model, images, labels, "pixel")
    run = pinprick.evaluate(model, (images, labels), tmp_path, budget=[5, 1, 3], steps=40)
    assert {point["budget"]: point["accuracy"] for point in run.summary["best"]["accuracy"]} == {
        budget: (fewest > budget).float().mean().item() for budget in (0, 1, 3, 5)
    }
    assert (len(run.records), list(faults_of(run, in_memory(model)))) == (16, [])
    with pytest.raises(pinprick.InputError, match=r"budget \(1,3,5 in the run, 5 now\)"):
        pinprick.evaluate(model, (images, labels), tmp_path, budget=5, steps=40)


def test_whatever_a_separate_run_fools_falls_within_that_budget_among_several(tmp_path):
    model, images, labels = linear_case(24, (3, 8, 8), seed=2)

    def fooled(budget, within):
        run = pinprick.evaluate(model, (images, labels), tmp_path / f"{budget}", "sparse-rs", budget=budget, steps=15)
        return {record.index for record in run.records if record.status == "success" and record.pixels <= within}

    assert all(fooled([2, 4, 8], budget) >= fooled(budget, budget) > set() for budget in (2, 4, 8))


def test_a_search_that_showed_nothing_at_one_budget_is_no_robustness_there(tmp_path, net, batch):
    def blind_below_20(model, inputs, labels, budget):
        return inputs.roll(1, 0) if budget > 20 else inputs

    run = pinprick.evaluate(net, (batch[0][:2], batch[1][:2]), tmp_path, blind_below_20, budget=[3, 144])
    assert [record.status for record in run.records] == ["success"] * 2
    assert [point["accuracy"] for point in run.summary["best"]["accuracy"]] == [1, 0, 0]
    assert "inconclusive search at a smaller budget" in run.summary["warnings"][0]
