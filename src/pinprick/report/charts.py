"""The geometry of the line charts, in percent of the plot from its top left corner. The template draws it."""

import math
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from pinprick.report.series import Series
from pinprick.runs.files import SALIENCY
from pinprick.runs.findings import read_findings
from pinprick.runs.headline import NOT_MEASURED
from pinprick.runs.summary import budgets_of, counting, interval, size_of, standing, unit_of

Point = tuple[float, float]
_MOST_BANDS = 4  # More intervals than this hide the curves.
_MOST_TICKS = 9


@dataclass
class Curve:
    name: str
    style: str
    values: list[float | None]  # The values at the chart's columns fill the table behind it.
    line: list[Point] = field(default_factory=list)
    dots: list[Point] = field(default_factory=list)
    band: list[Point] = field(default_factory=list)
    bars: list[tuple[float, float, float]] = field(default_factory=list)  # x, top and bottom.


@dataclass
class Chart:
    axis: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    columns: list[str]
    curves: list[Curve]


def accuracy_chart(everything: list[Series]) -> Chart:
    """A step curve for a search for the smallest change, and dots where only some budgets were tried in earnest."""
    unit = "element" if all(unit_of(series.run) == "element" for series in everything) else "pixel"
    budgets = sorted({point.budget for series in everything for point in series.figures.accuracy} | {1})

    def across(budget: float) -> float:
        return 100 * math.log1p(budget) / math.log1p(budgets[-1])

    curves = []
    for series in everything:
        # They lower a curve as successes do, so a weak attack would otherwise look like a strong one.
        doubts = series.figures.inconclusive
        name = f"{series.name} ({doubts:,} inconclusive)" if doubts else series.name
        if not series.figures.measured:
            curve = Curve(f"{series.name} ({NOT_MEASURED})", series.style, [None] * len(budgets))
        elif budgets_of(series.run, series.method):
            points = {point.budget: point for point in series.figures.accuracy}
            curve = Curve(name, series.style, [points[k].accuracy if k in points else None for k in budgets])
            curve.dots = [(across(k), _down(point.accuracy)) for k, point in points.items()]
            curve.bars = [(across(k), _down(point.high), _down(point.low)) for k, point in points.items()]
        else:
            sizes = {size_of(record, unit) for record in series.successes}
            total = max(len(counting(series.run, series.records)), 1)
            robust = standing(series.records, unit, sorted({*sizes, *budgets}))
            corners = {round(across(k), 1): count for k, count in robust.items()}
            curve = Curve(name, series.style, [robust[k] / total for k in budgets])
            curve.line = _stairs({x: count / total for x, count in corners.items()})
            if len(everything) <= _MOST_BANDS:
                low, high = ({x: interval(count, total)[end] for x, count in corners.items()} for end in (0, 1))
                curve.band = _stairs(low) + _stairs(high)[::-1]
        curves.append(curve)
    ticks = [(across(k), f"{k:,}") for k in budgets if len(budgets) <= _MOST_TICKS or str(k)[0] in "01"]
    heights = [(_down(share / 100), f"{share}%") for share in range(0, 101, 25)]
    return Chart(f"{unit}s changed, at most", ticks, heights, [f"{k:,}" for k in budgets], curves)


def interpretability_chart(everything: list[Series]) -> Chart | None:
    curves, even = [], []
    for series in everything:

        def view(found: dict[str, Any], series: Series = series) -> tuple[int, dict[float, Point]] | None:
            if (own := found["methods"].get(series.method)) is None:
                return None
            rows = zip(found["percentiles"], own["scores"], own["even_change"], strict=True)
            return int(own["images"]), {float(at): (float(score), float(flat)) for at, score, flat in rows}

        if (stored := read_findings(series.run, SALIENCY, view)) is not None:
            images, scores = stored
            curves.append((f"{series.name} ({images:,})", series.style, {at: pair[0] for at, pair in scores.items()}))
            even.append({at: pair[1] for at, pair in scores.items()})
    if not curves:
        return None
    percentiles = sorted(set.intersection(*map(set, even)))
    flat = {at: fmean(each[at] for each in even) for at in percentiles}
    curves.append(("the same change everywhere", "--colour:var(--soft);--dash:1 5", flat))
    return Chart(
        "percentile of the saliency map",
        [(at / 0.9, f"{at:g}") for at in percentiles],
        [(_down(score / 4), f"{score / 4:g}") for score in range(5)],
        [f"{at:g}" for at in percentiles],
        [
            Curve(
                name, style, [scores[at] for at in percentiles], [(at / 0.9, _down(scores[at])) for at in percentiles]
            )
            for name, style, scores in curves
        ],
    )


def _down(share: float) -> float:
    return 100 * (1 - share)


def _stairs(shares: dict[float, float]) -> list[Point]:
    """Each share holds from its own x until the next."""
    places = [*shares, 100.0]
    return [(x, _down(share)) for at, share in enumerate(shares.values()) for x in places[at : at + 2]]
