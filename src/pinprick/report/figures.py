"""A result as a Matplotlib figure, or as HTML for a notebook."""

import io
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.patches import Circle, Rectangle

from pinprick.errors import InputError
from pinprick.report.cases import Case, Panel, cases_of, stored_case
from pinprick.report.drawing import MARK
from pinprick.report.templating import render
from pinprick.runs.files import write_atomically
from pinprick.runs.stored import read_run
from pinprick.runs.summary import best_records

if TYPE_CHECKING:
    from pinprick.core.result import Result

_INCHES = 1.75  # This is the size of one panel.
_IN_NOTEBOOK = 6
_PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # A class name may hold dollar signs.


class _Figure(Figure):
    """It shows itself in a notebook without pyplot, which would keep every figure alive."""

    def _repr_png_(self) -> bytes:
        file = io.BytesIO()
        self.savefig(file, format="png")
        return file.getvalue()


def plot_result(result: "Result", most: int = 8, class_names: Sequence[str] | None = None) -> Figure:
    if most < 1:
        raise InputError(f"most is {most!r}: give the number of images to show, at least 1.")
    return plot_cases(cases_of(result, most, class_names))


def result_html(result: "Result") -> str:
    return render("notebook.html", result=result, cases=cases_of(result, _IN_NOTEBOOK, None))


def save_picture(run: Path, out: Path, most: int = 4) -> Path:
    """A PNG of a stored run's first images, each with its best result."""
    stored = read_run(run)
    figure = plot_cases([stored_case(stored, record) for record in best_records(stored)[:most]])
    write_atomically(out, figure._repr_png_())
    return out


def plot_cases(cases: Sequence[Case]) -> _Figure:
    """A column for each case and a row for each view of it; one case alone lies across the figure, and larger."""
    views = max((case.panels for case in cases), key=len, default=[])
    if not views:
        figure = _Figure(figsize=(_INCHES, 1))
        figure.text(0.5, 0.5, "no images", ha="center")
        return figure
    alone, (height, width, _) = len(cases) == 1, views[0].image.shape
    rows, columns, inches = (1, len(views), 1.7 * _INCHES) if alone else (len(views), len(cases), _INCHES)
    size = inches * columns + 0.3, (inches * min(max(height / width, 0.3), 2) + 0.25) * rows + 0.3
    figure = _Figure(figsize=size, dpi=150, layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False, subplot_kw={"xticks": [], "yticks": [], "frame_on": False})
    by_case = grid if alone else grid.T
    for axes, view in zip(by_case[0], views, strict=True):
        (axes.set_xlabel if alone else axes.set_ylabel)(view.title, color="0.35")
    for places, case in zip(by_case, cases, strict=True):
        for axes, panel in zip(places, case.panels, strict=False):
            _draw(axes, panel, 30 if alone else 20)
        if case.remark and not case.outcome:
            remark = textwrap.fill(case.remark, 26, max_lines=3, placeholder="…")
            places[1].set_xlabel(
                "\n".join(filter(None, [places[1].get_xlabel(), remark])), color="0.35", fontsize=8, **_PLAIN_TEXT
            )
        if case.outcome:
            places[0].set_xlabel(case.outcome, color="0.35", style="italic")
    return figure


def _draw(axes: Axes, panel: Panel, letters: int) -> None:
    height, width = panel.image.shape[:2]
    axes.imshow(panel.image, interpolation="nearest", extent=(0, width, height, 0))
    axes.set_title(textwrap.fill(panel.caption, letters, max_lines=2, placeholder="…"), fontsize=10, **_PLAIN_TEXT)
    for ring in panel.rings:
        axes.add_patch(Circle((ring.x, ring.y), ring.radius, fill=False, color=MARK, linewidth=1))
    for frame in panel.frames:
        corner, style = (frame.left * width, frame.top * height), "-" if frame.attacked else "--"
        sides = frame.width * width, frame.height * height
        axes.add_patch(Rectangle(corner, *sides, fill=False, color=frame.colour, linewidth=1.5, linestyle=style))
        plate = {"facecolor": frame.colour, "linewidth": 0, "pad": 1}
        axes.text(*corner, frame.text, fontsize=7, va="top", bbox=plate, clip_on=True, **_PLAIN_TEXT)
    edges = [[(x0, y0), (x1, y1)] for x0, y0, x1, y1 in panel.outline]
    for colour, linewidth in (("black", 2.4), (MARK, 1.5)):
        axes.add_collection(LineCollection(edges, colors=colour, linewidths=linewidth, capstyle="projecting"))
    axes.set(xlim=(0, width), ylim=(height, 0))
