"""One run at a glance: its finding, its warnings, its main figures, and what was attacked and how."""

from bisect import bisect_left
from dataclasses import dataclass
from statistics import median
from typing import Any

from pinprick.runs import decision_words
from pinprick.runs.conclusion import conclusion
from pinprick.runs.headline import NOT_MEASURED, clean_measure, headline, measure
from pinprick.runs.stored import Run
from pinprick.runs.summary import Share, best_records, size_of, unit_of
from pinprick.text.words import counted, number, percent

_MOST_LISTED = 5  # Of more budgets than this, three get a figure of their own.


@dataclass
class Figure:
    title: str
    value: str
    detail: str
    share: float | None = None


@dataclass
class Overview:
    title: str
    run: Run
    scope: list[str]
    finding: list[str]
    figures: list[Figure]
    sentences: list[str]
    warnings: list[str]
    facts: dict[str, Any]


def overviews(runs: list[Run], titles: list[str]) -> list[Overview]:
    """Runs side by side state their accuracy at the same budgets, where they have any in common."""
    ladders = [[point.budget for point in run.figures.best.accuracy if point.budget] for run in runs]
    shared = sorted(set.intersection(*map(set, ladders)))
    typical = max(run.figures.best.median[f"{unit_of(run)}s"] or 0 for run in runs)
    found = []
    for run, title, ladder in zip(runs, titles, ladders, strict=True):
        summary, budgets = run.figures, shared or ladder
        if run.is_explanation:
            figures, sentences = _explained(run), list[str]()
            warnings = [] if run.manifest.complete else summary.warnings[:1]
            warnings += (
                [f"{counted(len(run.manifest.skipped), 'unreadable image')} skipped."] if run.manifest.skipped else []
            )
        else:
            chosen = (
                set(budgets) if run.settings.budgets and len(budgets) <= _MOST_LISTED else _telling(budgets, typical)
            )
            alone = summary.images == summary.best.success == 1
            figures = _fooled(run) if alone else _audited(run, chosen)
            sentences, warnings = headline(run, summary), summary.warnings
        found.append(
            Overview(
                title,
                run,
                _scope(run),
                conclusion(run, title),
                figures,
                sentences,
                warnings + run.manifest.diagnostics,
                _facts(run),
            )
        )
    return found


def _telling(budgets: list[int], typical: float) -> set[int]:
    """Three budgets, the last of them past the typical size, so that the headline shows the fall."""
    budgets = budgets[: max(bisect_left(budgets, typical) + 1, 3)]
    return {budgets[0], budgets[len(budgets) // 2], budgets[-1]} if budgets else set()


def _fooled(run: Run) -> list[Figure]:
    """One image has no accuracy to speak of."""
    (record,), unit = best_records(run), unit_of(run)
    size = Figure(f"{unit.capitalize()}s changed", number(size_of(record, unit)), f"of {run.units_in(record, unit):,}")
    if (goal := run.settings.goal) and record.clean_decision and record.decision:
        sides = {"Before": record.clean_decision, "After": record.decision}
        if goal.kind == "own":
            return [*(Figure(side, number(each.margin), "margin") for side, each in sides.items()), size]
        name = run.class_name(record.label)
        return [*(Figure(side, decision_words.score(goal, each.score), name) for side, each in sides.items()), size]
    return [
        Figure("Before", run.class_name(record.label), f"confidence {percent(record.clean_confidence)}"),
        Figure("After", run.class_name(record.prediction), f"confidence {percent(record.confidence)}"),
        size,
    ]


def _audited(run: Run, budgets: set[int]) -> list[Figure]:
    summary, best = run.figures, run.figures.best
    name = (
        "Not turned"
        if run.targeted and not run.goal_words
        else measure(run, summary)
        if len(run.attacks) == 1 or summary.full_effort
        else "Left by these methods"
    )
    points: dict[str, Share] = {clean_measure(run): summary.clean_accuracy} if summary.labelled else {}
    for point in best.accuracy:
        if point.budget in budgets:
            points[f"{name} at {counted(point.budget, best.unit)}"] = point
    figures = [
        Figure(title, percent(point.accuracy), f"{point.low:.1%} to {point.high:.1%}", point.accuracy)
        if (best.measured and (best.attacked or summary.labelled)) or point is summary.clean_accuracy
        else Figure(title, NOT_MEASURED, "every search was inconclusive" if best.attacked else "nothing to attack")
        for title, point in points.items()
    ]
    if summary.labelled:
        figures[0].detail += f", on {counted(summary.images, 'image')}"
    size, attacked = f"{best.unit}s", summary.images - best.misclassified
    fooled = f"{best.success:,} of {attacked:,} fooled"
    return [*figures, Figure(f"Median {size} changed", number(best.median[size]), fooled)] if summary.images else []


def _explained(run: Run) -> list[Figure]:
    asked = [record for record in run.records if record.target != record.label]
    won = [record for record in asked if record.status == "success"]
    figures = [Figure("Counterfactuals found", f"{len(won):,}", f"of {len(asked):,} asked for")]
    if won:
        region, peak = median(record.pixels for record in won), median(record.linf for record in won)
        figures += [
            Figure("Least confidence reached", percent(min(record.confidence for record in won)), "on the 8-bit image"),
            Figure("Median region", percent(region / (run.shape[1] * run.shape[2])), f"{number(region)} pixels"),
            Figure("Median largest change", f"{255 * peak:.0f}/255", "of any one value"),
        ]
    return figures


def _scope(run: Run) -> list[str]:
    """The threat that the figures are about."""
    settings, attacks = run.settings, run.attacks.values()
    targets = dict.fromkeys(_target(run, attack.target) for attack in attacks)
    confidences = {attack.confidence for attack in attacks if attack.confidence is not None}
    return [
        f"{counted(run.figures.images, 'image')} from {run.manifest.data.name}",
        *([run.goal_words.scope] if run.goal_words else []),
        *([", ".join(targets)] if run.targeted or not run.goal_words else []),
        *(f"confidence {percent(confidence)}" for confidence in sorted(confidences)),
        *(
            ["regions only"]
            if {attack.structure for attack in run.attacks.values()} == {"region"} and not run.is_explanation
            else []
        ),
        *([f"budget {' / '.join(map(number, settings.budgets))}"] if settings.budgets else []),
        *([f"changes up to {255 * settings.max_change:.3g}/255"] if settings.max_change is not None else []),
        *([f"JPEG {settings.jpeg}"] if settings.jpeg is not None else []),
        *([f"{settings.queries:,} queries"] if settings.queries is not None else []),
        *(["inside a mask"] if settings.mask is not None else []),
    ]


def _target(run: Run, target: object) -> str:
    if isinstance(target, int):
        return f"target {run.class_name(target)}"
    return "untargeted" if target is None else f"{target} target" if isinstance(target, str) else "a target per image"


def _facts(run: Run) -> dict[str, Any]:
    manifest = run.manifest
    facts = {
        "Model": run.manifest.model.name,
        "Preprocessing": manifest.model.preprocessing,
        "Model's input": "×".join(map(str, run.shape)),
        "Prompt": manifest.model.prompt,
        "Guide": run.settings.guide,
        "Labels": manifest.data.labels or "the model's own predictions",
        "Device": manifest.device,
        "Searched as": ", ".join(filter(None, [manifest.form, manifest.loop])),
        "Seed": ", ".join(dict.fromkeys(str(attack.seed) for attack in run.attacks.values())),
    }
    return {name: fact for name, fact in facts.items() if fact not in (None, "")}
