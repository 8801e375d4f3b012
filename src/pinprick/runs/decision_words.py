"""How the terminal and the report speak of a goal other than the top class. Nothing here needs torch."""

from collections.abc import Callable
from dataclasses import dataclass

from pinprick.core.decision import Decision
from pinprick.runs.manifest import GoalRecord
from pinprick.text.words import first_few, number, percent

Namer = Callable[[int], str]  # From a class to its name.


@dataclass(frozen=True)
class GoalWords:
    fooled: str  # It completes "The model was made to".
    attacked: str  # It completes "the 8 images", where others were left out.
    unattacked: str  # It completes "Nothing was attacked, because the model".
    clean: str  # What the share of unchanged images that can be attacked is called.
    standing: str  # What the share that withstands an attack is called.
    scope: str


def goal_words(goal: GoalRecord, targeted: bool, labelled: bool) -> GoalWords:
    level = f"{100 * goal.threshold:g}%"
    if goal.kind == "tags":
        tags = "Target tag" if targeted else "Tags"
        return GoalWords(
            f"gain or lose {'the target' if targeted else 'a'} tag",
            f"whose {'target tag' if targeted else 'tags'} it got right",
            f"got {'the target' if targeted else 'a'} tag of every image wrong",
            f"{tags} as labelled", f"{tags} {'as labelled and ' * labelled}kept", f"tags over {level}",
        )  # fmt: skip
    if goal.kind == "top-k":
        top = f"top {goal.k}"
        return GoalWords(
            f"drop {'the true class' if labelled else 'its first choice'} from its {top}",
            "on which it had it there", f"had no image's label in its {top}", f"Clean top-{goal.k} accuracy",
            f"Top-{goal.k} accuracy" if labelled else f"First choice still in the {top}", top,
        )  # fmt: skip
    if goal.kind == "vanish":
        return GoalWords(
            f"lose every detection of {'the labelled' if labelled else 'its most confident'} class",
            f"in which it detected {'that class' if labelled else 'anything'}",
            f"detected {'no labelled class' if labelled else 'nothing'} at {level} or more",
            "Labelled class detected", "Still detected", f"detections from {level}",
        )  # fmt: skip
    return GoalWords(
        f"meet the goal {goal.name}", "that did not meet it already", f"met {goal.name} on every image already",
        "Goal not met when unchanged", "Goal not met", f"goal {goal.name}",
    )  # fmt: skip


def answer(goal: GoalRecord, decision: Decision, name: Namer) -> str:
    """What the model said, as in "dog 97%, ball 61%"."""
    if goal.kind == "own":
        return f"margin {number(decision.margin)}"
    found = first_few([f"{name(each.label)} {score(goal, each.score)}" for each in decision.found])
    return found or ("no tags" if goal.kind == "tags" else "nothing detected")


def change(goal: GoalRecord, before: Decision, after: Decision, name: Namer) -> str:
    """What a successful attack did, as in "lost cat (91% → 49%)"."""
    if goal.kind == "own":
        return f"margin {number(before.margin)} → {number(after.margin)}"
    moved = f"{name(after.label)} ({score(goal, before.score)} → {score(goal, after.score)})"
    if goal.kind == "top-k":
        return f"{moved} left the top {goal.k}"
    had, has = ({each.label for each in decision.found} for decision in (before, after))
    main = "gained" if after.label in has else "lost"
    others = {"lost": sorted(had - has - {after.label}), "gained": sorted(has - had - {after.label})}
    also = [
        f"{'also ' * (verb == main)}{verb} {first_few([name(label) for label in labels])}"
        for verb, labels in others.items()
        if labels
    ]
    return "; ".join([f"{main} {moved}", *also])


def already_met(goal: GoalRecord, decision: Decision, labelled: bool, name: Namer) -> str:
    """Why an image left nothing to attack."""
    subject = f"{name(decision.label)} ({score(goal, decision.score)})"
    if goal.kind == "tags":
        given = any(each.label == decision.label for each in decision.found)
        return f"the tag {subject} is {'wrongly given' if given else 'missed'} already"
    if goal.kind == "vanish":
        return f"{subject if labelled else 'nothing'} is {'not ' * labelled}detected"
    return f"{subject} is outside the top {goal.k} already" if goal.kind == "top-k" else "the goal is met already"


def score(goal: GoalRecord, probability: float | None) -> str:
    """With as many digits as it takes to show on which side of the threshold it lies."""
    shown = (percent(probability, digits) for digits in range(4) if _apart(goal, probability, digits))
    return next(shown, percent(probability, 3))


def _apart(goal: GoalRecord, probability: float | None, digits: int) -> bool:
    if goal.kind == "top-k":
        return digits > 0 or (probability or 0) >= 0.1
    return probability is None or round(100 * probability, digits) != round(100 * goal.threshold, digits)
