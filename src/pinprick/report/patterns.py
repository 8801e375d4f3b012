"""What a method's successes have in common: which classes turn into which, and where the changes fall."""

import random
from collections import Counter
from dataclasses import dataclass

import numpy as np

from pinprick.report import drawing
from pinprick.report.cases import Panel, pair_of
from pinprick.report.series import Series
from pinprick.runs.records import Record
from pinprick.runs.stored import Run

_LARGEST_MATRIX = 12
_MOST_PAIRS = 12
_VALUES_READ = 50_000_000  # All maps together read at most this many, which takes a few seconds.
_MOST_MAPPED = 2000
_MAP_SIDE = 112
_CLASSES = "Which classes turn into which"


@dataclass
class Pattern:
    series: Series
    title: str  # That of the pairs. A goal of the user's own has none.
    classes: list[str]  # The rows and columns of `matrix`; empty if there are too many for one.
    matrix: list[list[int]]
    pairs: list[tuple[str, str, int]]  # The commonest first.
    other_pairs: int
    place: Panel
    mapped: int
    peak: float  # The largest share of those images in which one pixel changed.


def patterns_of(everything: list[Series]) -> list[Pattern]:
    shown = [series for series in everything if series.method is not None and series.successes]
    return [_pattern(series, _VALUES_READ // len(shown)) for series in shown]


def _named_turns(run: Run, won: list[Record]) -> tuple[str, Counter[tuple[str, str]]]:
    """A title, and how often each class or tag had each fate."""
    kind, name = run.settings.goal and run.settings.goal.kind, run.class_name
    if kind == "tags":
        return "Which tags flip", Counter(
            (name(row.label), "gained" if row.confidence > row.clean_confidence else "lost") for row in won
        )
    if kind == "vanish":
        return "Which objects vanish, and what appears", Counter((name(row.label), _newcomer(run, row)) for row in won)
    if kind == "own":
        return "", Counter()
    return _CLASSES, Counter((name(row.label), name(row.prediction)) for row in won)


def _newcomer(run: Run, record: Record) -> str:
    """The likeliest class that is detected only after the attack."""
    before, after = (each.found if each else () for each in (record.clean_decision, record.decision))
    known = {each.label for each in before}
    return next((run.class_name(each.label) for each in after if each.label not in known), "nothing")


def _pattern(series: Series, values: int) -> Pattern:
    run, won = series.run, series.successes
    turns = Counter((record.label, record.prediction) for record in won)
    count = run.manifest.classes.count
    title, named = _named_turns(run, won)
    indices = range(count if count <= _LARGEST_MATRIX and title == _CLASSES else 0)
    pairs = [(old, new, times) for (old, new), times in named.most_common(_MOST_PAIRS)]

    hits, most = np.zeros(run.shape[1:], np.int32), 0
    for record in random.Random(0).sample(won, min(len(won), _MOST_MAPPED)):
        original, result = pair_of(run, record)
        # Photos have sizes of their own, so each place counts as a share of its photo's sides.
        rows, columns = np.nonzero((original != result).any(2))
        hits[rows * hits.shape[0] // original.shape[0], columns * hits.shape[1] // original.shape[1]] += 1
        most, values = most + 1, values - original.size
        if values <= 0:
            break
    spread = drawing.softened(drawing.pooled(hits))
    step = max(max(spread.shape) // _MAP_SIDE, 1)
    return Pattern(
        series,
        title,
        [run.class_name(index) for index in indices],
        [[turns[old, new] for new in indices] for old in indices],
        pairs,
        len(named) - len(pairs),
        Panel(drawing.heat(spread[::step, ::step]), "Where the changes fall", ""),
        most,
        float(hits.max() / most),
    )
