"""The few sentences with which the terminal and the report both begin."""

from typing import Any

from pinprick.runs.stored import Run
from pinprick.runs.summary import counted

_MOST_BUDGETS = 6  # Beyond so many, 2, 20, 200 and so on are left out.


def headline(run: Run, summary: dict[str, Any]) -> list[str]:
    images, best = counted(summary["images"], "image"), summary["best"]
    if summary["labelled"]:
        labels = run.manifest["data"]["labels"]
        lines = [f"Clean accuracy: {_share(summary['clean_accuracy'])} on {images}, with labels from {labels}."]
        measure = "Accuracy"
    else:
        lines = [f"No labels: the model's own predictions for the {images} stand in for them."]
        measure = "Decisions kept"
    if run.targeted:
        measure = "Correct and not turned into the target" if summary["labelled"] else "Not turned into the target"
    points = best["accuracy"][1:] or best["accuracy"]
    if len(points) > _MOST_BUDGETS:
        points = [point for point in points[:-1] if not str(point["budget"]).startswith("2")] + points[-1:]
    for point in points:
        lines.append(
            f"{measure} with at most {counted(point['budget'], best['unit'])} changed{_limits(run)}: {_share(point)}."
        )
    narrow = " Attacks with no target need fewer changes." if run.targeted else ""
    return [
        *lines,
        "Ranges are 95% intervals. An attack gives an upper bound on robustness: a stronger one may do more." + narrow,
    ]


def _share(point: dict[str, float]) -> str:
    return f"{point['accuracy']:.1%} ({point['low']:.1%} to {point['high']:.1%})"


def _limits(run: Run) -> str:
    max_change = run.settings["max_change"]
    limits = {
        " in a region": set(run.structures.values()) == {"region"},
        " inside the mask": run.settings["mask"] is not None,
        f" by up to {255 * (max_change or 1):.3g}/255": max_change is not None,
    }
    return "".join(limit for limit, holds in limits.items() if holds)
