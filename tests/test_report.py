import base64
import io
import json
import re
import subprocess
import sys

import numpy as np
import pytest
from commands import pinprick_command
from hypothesis import given
from hypothesis import strategies as st
from pages import made_up_run, reseal, spot, words
from PIL import Image

import pinprick
from pinprick.report import drawing, write_report
from pinprick.report.charts import accuracy_chart
from pinprick.report.figures import save_picture
from pinprick.report.patterns import patterns_of
from pinprick.report.series import series_of
from pinprick.runs.stored import read_run


def series_in(folder):
    return series_of([read_run(folder)], with_best=True)


def test_a_real_run_shows_its_saved_pixels_exactly(net, batch, tmp_path):
    run = pinprick.evaluate(net.train(), batch, tmp_path / "run", ["auto", "jsma"], steps=30)
    page = (run.folder / "report.html").read_text(encoding="utf-8")
    for title, paths in {
        "Original": [record.original for record in run.records],
        "Result": [record.adversarial for record in run.records if record.status == "success"],
    }.items():
        embedded = re.findall(rf'base64,([^"]*)"[^>]*alt="{title}:', page)
        assert len(embedded) == len(paths) > 8
        for code, path in zip(embedded, paths, strict=True):
            assert np.array_equal(Image.open(io.BytesIO(base64.b64decode(code))), Image.open(run.folder / path))
    order = ["was fooled on", "training mode", "all 16 results", "Clean accuracy", "What each method left",
             "Which classes turn", "Where the changes fall", "percentile of the saliency map"]  # fmt: skip
    places = [words(run.folder / "report.html").index(phrase) for phrase in order]
    assert places == sorted(places)
    assert save_picture(run.folder, tmp_path / "picture.png").read_bytes().startswith(b"\x89PNG")


def test_inconclusive_images_are_never_robust(tmp_path):
    rows = [{"pixels": 1}, {"pixels": 5}, {"status": "failure"}, {"status": "misclassified"}]
    run = made_up_run(tmp_path / "run", [*rows, {"status": "inconclusive", "note": "no gradients"}], max_change=0.6)
    chart = accuracy_chart(series_in(run))
    (curve,) = chart.curves
    assert curve.name == "auto (1 inconclusive)"
    assert dict(zip(chart.columns, curve.values, strict=True)) == {"0": 0.6, "1": 0.4, "2": 0.4, "5": 0.2, "10": 0.2}
    for (x, _), share in zip(chart.x_ticks, curve.values, strict=True):
        assert [y for at, y in curve.line if at <= x + 0.1][-1] == pytest.approx(100 * (1 - share))
    assert "1 image inconclusive, never counted as robust" in words(write_report([run]))


def test_the_headline_shows_the_fall(tmp_path):
    several, one = (made_up_run(tmp_path / str(count), [{"pixels": 21}] * count) for count in (2, 1))
    assert "Accuracy at 50 pixels 0%" in words(write_report([several]))
    assert "After dog confidence 60.0% Pixels changed 21 of 64" in words(write_report([one]))


@pytest.mark.parametrize(
    ("rows", "settings", "said"),
    [
        (
            [{"pixels": 2}, {"pixels": 5}, {"status": "failure"}, {"status": "misclassified"}],
            {"budget": 6},
            "was fooled on 2 of the 3 images that it got right within a budget of 6 pixels, with a median of 3.5 of 64 "
            "pixels changed.* On images like these, 21% to 94% would fall.* pinprick verify 'my run'",
        ),
        ([{}], {}, "was fooled on this image, with 1 of 64 pixels changed.* One image says little"),
        ([{"status": "failure"}] * 2, {"max_change": 0.2}, "on 0 of the 2 images.* by up to 51/255. On images"),
        ([{"status": "inconclusive"}] * 2, {}, "The search showed nothing about .* nothing about robustness"),
        ([{}, {"status": "inconclusive"}], {}, "or more, since the search was inconclusive on 1 image"),
        ([{"status": "misclassified"}] * 2, {}, "got every image wrong. That says nothing about robustness"),
    ],
)
def test_the_page_opens_with_its_finding(tmp_path, rows, settings, said):
    assert re.search(
        said, words(write_report([made_up_run(tmp_path / "my run", rows, **settings)])).split("This page")[0]
    )


def test_a_budget_gives_dots_and_no_curve(tmp_path):
    (curve,) = accuracy_chart(series_in(made_up_run(tmp_path / "run", [{}, {"status": "failure"}], budget=5))).curves
    assert (curve.line, curve.dots) == ([], [(0, 0), (100, 50)])


@pytest.mark.parametrize("classes", [3, 1000])
def test_patterns_count_classes_and_places(tmp_path, classes):
    rows = [{}, {"pixels": 2}, {"label": 2, "prediction": 0}, {"status": "misclassified"}]
    (pattern,) = patterns_of(series_in(made_up_run(tmp_path / "run", rows, names=[f"c{i}" for i in range(classes)])))
    assert pattern.pairs == [("c0", "c1", 2), ("c2", "c0", 1)]
    assert pattern.matrix == ([[0, 2, 0], [0, 0, 0], [1, 0, 0]] if classes == 3 else [])
    brightest = pattern.place.image.sum(2, dtype=int).ravel().argsort()[::-1]
    assert brightest[:2].tolist() == [spot((3, 8, 8)), spot((3, 8, 8)) + 1]


def test_only_an_element_search_proves_a_minimum(tmp_path):
    proved = {"pixels": 2, "lower_bound": 2, "ruled_out": "every 8-bit value of one element", "proved_minimal": True}
    corners = {"pixels": 2, "lower_bound": 1, "ruled_out": "every corner colour of one pixel"}
    pages = {}
    for structure, row in (("element", proved), ("pixel", corners)):
        rows = [
            row | {"index": 0},
            row | {"index": 0, "method": "exhaustive", "status": "failure", "proved_minimal": False},
        ]
        pages[structure] = words(
            write_report([made_up_run(tmp_path / structure, rows, structure=structure, exhaustive=True)])
        )
    assert "Lower bound 2 elements, upper bound 2 elements." in pages["element"]
    assert pages["element"].count("✓ proved minimal") == 1
    assert "Lower bound 1 pixel, upper bound 2 pixels." in pages["pixel"]
    assert "other colours were not tried" in pages["pixel"]
    assert "proved minimal" not in pages["pixel"].lower()


def test_ten_thousand_photos_fit_in_a_mail_and_the_rare_ones_are_shown(tmp_path):
    rows = [{}] * 9998 + [{"pixels": 9, "image": "largest"}, {"status": "inconclusive", "image": "doubtful"}]
    report = write_report([made_up_run(tmp_path / "run", rows, (3, 224, 224), pictures=3)])
    text, cards = words(report), report.read_text(encoding="utf-8").count("<article")
    assert 10e6 < report.stat().st_size < 20e6
    assert f"This page shows {cards} of 10,000 results" in text
    assert "largest success" in text
    assert "doubtful inconclusive" in text


@pytest.mark.parametrize("shape", [(1, 1, 30), (2, 5, 4), (4, 9, 7), (6, 3, 3), (3, 40, 1100)])
def test_any_shape(tmp_path, shape):
    text = words(write_report([made_up_run(tmp_path / "run", [{}], shape)]))
    assert "Change 1 pixel" in text
    assert ("shown reduced" in text) == (shape[2] > 640)


@given(st.integers(0, 599), st.integers(0, 1330))
def test_reducing_never_loses_a_pixel(row, column):
    original = np.zeros((600, 1331, 1), np.uint8)
    result = original.copy()
    result[row, column] = 1
    small = drawing.reduced(original, result)
    assert np.argwhere(drawing.strength(*small)).tolist() == [[row // 3, column // 3]]


def test_outline_is_the_regions_edge():
    original = np.zeros((6, 6, 3), np.uint8)
    result = original.copy()
    result[0, 4:] = 9
    edges = {(4, 0, 5, 0), (5, 0, 6, 0), (4, 1, 5, 1), (5, 1, 6, 1), (4, 0, 4, 1), (6, 0, 6, 1)}
    assert set(drawing.outline(original, result)) == edges


def test_runs_side_by_side_keep_their_own_reports(tmp_path, monkeypatch):
    first, second = (
        made_up_run(tmp_path / parent / "run", [{"pixels": size}]) for parent, size in (("a", 1), ("b", 7))
    )
    own = write_report([first]).read_bytes()
    monkeypatch.chdir(tmp_path)
    assert pinprick_command("report", first, second).status == 0
    text = words(tmp_path / "report.html")
    assert "a/run · auto 100% 1 of 1 1 median 1" in text
    assert "b/run · auto 100% 1 of 1 7 median 7" in text
    assert "different images" not in text
    assert (first / "report.html").read_bytes() == own
    manifest = json.loads((second / "run.json").read_text())
    manifest["data"]["sha256"] = "other"
    (second / "run.json").write_text(json.dumps(manifest))
    reseal(second)
    assert "different images" in words(write_report([first, second]))


def test_a_run_with_no_rows_yet(tmp_path):
    run = made_up_run(tmp_path / "run", [{}])
    (run / "results.csv").unlink()
    (run / "run.json").write_text(json.dumps(json.loads((run / "run.json").read_text()) | {"complete": False}))
    assert "The run is unfinished" in words(write_report([run]))


def test_refusals(tmp_path):
    run = made_up_run(tmp_path / "run", [{}])
    results = (run / "results.csv").read_text()

    def refusal(*arguments):
        outcome = pinprick_command("report", *arguments)
        assert (outcome.status, outcome.err.count("\n")) == (2, 1)
        return outcome.err

    assert "is not a run" in refusal(tmp_path)
    assert "name an .html file" in refusal(run, "--out", run / "results.csv")
    for name in ("saliency.json", "detection.json"):
        (run / name).write_text('{"format_version": 1, "methods": 3}')
        assert f"{name} is damaged" in refusal(run)
        (run / name).unlink()
    (run / "0-1.png").rename(tmp_path / "private.png")
    (run / "results.csv").write_text(results.replace("0-1.png", "../private.png"))
    reseal(run)
    assert "outside" in refusal(run)
    assert not (run / "report.html").exists()


def test_needs_neither_torch_nor_matplotlib(tmp_path):
    code = "import sys, pinprick.report as r; r.write_report(sys.argv[1:]); "
    code += "print({'torch', 'matplotlib'} & {*sys.modules})"
    run = made_up_run(tmp_path / "run", [{}])
    assert subprocess.check_output([sys.executable, "-c", code, run], text=True) == "set()\n"


def test_a_result_plots_itself_and_shows_in_a_notebook(net, batch):
    images, labels = batch[0][:3], batch[1][:3].clone()
    labels[2] = (labels[2] + 1) % 4
    result = pinprick.attack(net, images, labels, steps=30)
    figure = result.plot(class_names=[r"$\nope{$"] * 4)
    assert figure._repr_png_().startswith(b"\x89PNG")
    drawn = [axes.images[0].get_array() for axes in figure.axes if axes.images]
    assert len(drawn) == 7
    assert np.array_equal(drawn[3], (result.adversarial[0] * 255).round().permute(1, 2, 0))
    assert result._repr_html_().count("<img") == 7
    nothing = pinprick.attack(net, images[:0])
    assert not nothing.plot().axes
    assert "no images" in nothing._repr_html_()
