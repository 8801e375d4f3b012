"""The report in real Chromium. With PINPRICK_SCREENSHOTS set to a folder, pictures of the pages are saved there."""

import io
import os
from pathlib import Path

import numpy as np
import pytest
from pages import chromium, made_up_run
from PIL import Image

from pinprick.report import write_report

MARKUP = "</script><img src=x onerror=window.ran=1>\"'{{7*7}}"
CONTRAST = """element => {
  const light = colour => colour.match(/[\\d.]+/g).slice(0, 3).map(v => ((v / 255 + .055) / 1.055) ** 2.4)
    .reduce((sum, v, at) => sum + v * [.2126, .7152, .0722][at], .05);
  const ink = light(getComputedStyle(element).color), paper = light(getComputedStyle(document.body).backgroundColor);
  return [Math.max(ink / paper, paper / ink), paper];
}"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def visit(browser):
    """Opens a report, which must raise no error and fetch nothing."""
    problems, pages = [], []

    def visit(report, width=1200, **options):
        page = browser.new_page(viewport={"width": width, "height": 800}, offline=True, **options)
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: request.url == report.as_uri() or problems.append(request.url))
        page.goto(report.as_uri())
        pages.append(page)
        return page

    yield visit
    for page in pages:
        page.close()
    assert not problems


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """Twenty images under two methods. Of each, image 3 resists and image 4 is misclassified; from 15 on, foxes."""
    rows = [
        {"index": index, "method": method, "pixels": 1 + (7 * index) % 20 + extra, "label": 2 if index >= 15 else 0,
         "status": {3: missed, 4: "misclassified"}.get(index, "success")}
        for index in range(20)
        for method, extra, missed in (("auto", 0, "inconclusive"), ("jsma", 20, "failure"))
    ]  # fmt: skip
    return write_report([made_up_run(tmp_path_factory.mktemp("runs") / "run", rows, (3, 16, 16), max_change=0.6)])


def shown(page, what):
    return page.locator(".card:visible").evaluate_all(f"cards => cards.map(card => card.dataset.{what})")


def test_filters_combine_and_sorting_puts_unchanged_images_last(visit, report):
    page = visit(report)
    assert len(shown(page, "size")) == 6
    assert page.locator(".card img").first.bounding_box()["width"] > 150
    for _ in range(2):
        page.get_by_role("button", name="Show more").click()
    assert len(shown(page, "size")) == 40
    page.select_option("[data-filter=method]", label="jsma")
    sizes = sorted(21 + (7 * index) % 20 for index in range(20) if index not in (3, 4))
    for order, expected in (("Smallest first", sizes), ("Largest first", sizes[::-1])):
        page.select_option("#sort", label=order)
        page.get_by_role("button", name="Show more").click()
        assert list(map(int, shown(page, "size"))) == [*expected, 0, 0]
    page.select_option("[data-filter=class]", label="fox")
    assert sorted(shown(page, "status")) == ["misclassified", *["success"] * 5]
    page.select_option("[data-filter=status]", "failure")
    assert page.inner_text("#count") == "Nothing on this page matches"
    page.select_option("[data-filter=class]", "")
    assert page.locator(".card:visible h3").all_inner_texts() == ["3.png"]


def test_zoom_and_flick_by_keyboard_alone(visit, report):
    page = visit(report)
    pictures = page.locator(".card:visible").first.locator("img").evaluate_all("all => all.map(image => image.src)")
    page.focus("#sort")
    for key, view in (("Tab", None), ("Enter", 0), ("Space", 1), ("Space", 0), ("ArrowLeft", 2), ("ArrowRight", 0)):
        page.keyboard.press(key)
        assert view is None or page.get_attribute("#stage img", "src") == pictures[view]
    assert page.locator("#stage img").bounding_box()["width"] > 400
    assert page.locator("#stage img").evaluate("image => getComputedStyle(image).imageRendering") == "pixelated"
    page.keyboard.press("ArrowDown")
    assert page.inner_text("#zoom-title") == "0.png · jsma"
    page.keyboard.press("Escape")
    assert not page.is_visible("#zoom")
    assert page.evaluate("document.activeElement.firstChild.src") == pictures[0]


@pytest.mark.parametrize(("width", "scheme"), [(1200, "light"), (340, "dark")])
def test_fits_the_screen_and_can_be_read(visit, report, width, scheme):
    page = visit(report, width, color_scheme=scheme)
    if folder := os.environ.get("PINPRICK_SCREENSHOTS"):
        page.screenshot(path=Path(folder) / f"report-{width}-{scheme}.png", full_page=True)
    assert page.evaluate("document.documentElement.scrollWidth") == width
    for text in ("h1", ".lede", "summary", ".chart .x", ".warning"):
        contrast, paper = page.locator(text).first.evaluate(CONTRAST)
        assert contrast > 4.5
        assert (paper < 0.1) == (scheme == "dark")
    curves = page.locator("#accuracy .curve").evaluate_all("all => all.map(c => getComputedStyle(c).strokeDasharray)")
    assert len(set(curves)) == 3  # Told apart without their colours.


def test_names_stay_text(visit, tmp_path):
    rows = [{"image": MARKUP * 6, "method": MARKUP, "note": MARKUP}] * 5
    run = made_up_run(tmp_path / "<b>run", rows, names=(MARKUP, "<u>", "c"))
    page = visit(write_report([run, made_up_run(tmp_path / "other", [{}])], tmp_path, [MARKUP]), 340)
    assert page.locator(".card h3").first.inner_text() == MARKUP * 6
    assert page.inner_text("h1") == "<b>run and other"
    assert page.evaluate("document.documentElement.scrollWidth") == 340
    page.locator(".card button").first.click()
    assert page.inner_text("#caption") == f"Original: {MARKUP} 90%"
    assert page.evaluate("[window.ran, document.querySelector('u, img[src=x]')]") == [None, None]


def test_one_pixel_in_a_photo_is_easy_to_find_on_a_phone(visit, tmp_path):
    page = visit(write_report([made_up_run(tmp_path / "run", [{}], (3, 224, 224))]), 340)
    seen = np.asarray(Image.open(io.BytesIO(page.locator(".card .picture").nth(2).screenshot())).convert("RGB"), int)
    marked = np.argwhere(seen[..., 0] - seen[..., 2] > 100)
    assert len(marked) > 15
    assert marked.mean(0) / len(seen) == pytest.approx([0.25, 0.5], abs=0.03)


def test_reads_without_scripts(visit, report):
    page = visit(report, java_script_enabled=False)
    assert page.locator(".card:visible").count() == 40
    assert not page.is_visible("#sort")
