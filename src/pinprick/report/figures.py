"""A result as a Matplotlib figure, or as HTML for a notebook."""

import io
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.patches import Circle

from pinprick.errors import InputError
from pinprick.report.cases import Case, Panel, cases_of
from pinprick.report.drawing import MARK
from pinprick.report.templating import render

if TYPE_CHECKING:
    from pinprick.result import Result

_INCHES = 1.75  # Of one panel.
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


def result_html(result: "Result", class_names: Sequence[str] | None = None) -> str:
    return render("notebook.html", result=result, cases=cases_of(result, _IN_NOTEBOOK, class_names), mark=MARK)


def plot_cases(cases: Sequence[Case]) -> Figure:
    """A column for each case, and a row for each view of it."""
    columns = [case.panels() for case in cases]
    views = max(columns, key=len, default=[])
    aspect = min(max(views[0].image.shape[0] / views[0].image.shape[1], 0.3), 2) if views else 1
    size = _INCHES * max(len(cases), 1) + 0.3, (_INCHES * aspect + 0.25) * max(len(views), 1)
    figure = _Figure(figsize=size, dpi=150, layout="constrained")
    if not cases:
        figure.text(0.5, 0.5, "no images", ha="center")
        return figure
    grid = figure.subplots(len(views), len(cases), squeeze=False)
    for axes in grid.flat:
        axes.set(xticks=[], yticks=[], frame_on=False)
    for axes, view in zip(grid[:, 0], views, strict=True):
        axes.set_ylabel(view.title, color="0.35")
    for column, case, panels in zip(grid.T, cases, columns, strict=True):
        for axes, panel in zip(column, panels, strict=False):
            _draw(axes, panel)
        column[0].set_xlabel(case.outcome, color="0.35", style="italic")
    return figure


def _draw(axes: Axes, panel: Panel) -> None:
    height, width = panel.image.shape[:2]
    axes.imshow(panel.image, interpolation="nearest", extent=(0, width, height, 0))
    axes.set_title(textwrap.fill(panel.caption, 22, max_lines=2, placeholder="…"), fontsize=10, pad=4, **_PLAIN_TEXT)
    for ring in panel.rings:
        axes.add_patch(Circle((ring.x, ring.y), ring.radius, fill=False, color=MARK, linewidth=1))
    edges = [[(x0, y0), (x1, y1)] for x0, y0, x1, y1 in panel.outline]
    for colour, linewidth in (("black", 2.2), (MARK, 1.1)):
        axes.add_collection(LineCollection(edges, colors=colour, linewidths=linewidth, capstyle="projecting"))
    axes.set(xlim=(0, width), ylim=(height, 0))
