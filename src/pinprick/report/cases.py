"""One image and what an attack made of it, whether it comes from a stored run or from a result in memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING

from pinprick.core.decision import Decision
from pinprick.report import drawing
from pinprick.report.drawing import Pixels, Ring
from pinprick.runs import decision_words as words
from pinprick.runs.decision_words import Namer
from pinprick.runs.findings import read_map
from pinprick.runs.manifest import GoalRecord
from pinprick.runs.records import Record
from pinprick.runs.regions import Relevance
from pinprick.runs.stored import Run
from pinprick.runs.summary import size_of, unit_of
from pinprick.text.words import class_name, counted, percent

if TYPE_CHECKING:
    from torch import Tensor

    from pinprick.core.result import Result

_MOST_FRAMES = 30
_UNCHANGED = {"failure": "no change found", "misclassified": "already wrong", "inconclusive": "inconclusive"}


@dataclass(frozen=True)
class Answer:
    """A class, and the model's softmax probability for it. Under another goal, the name is the whole answer."""

    name: str
    confidence: float | None
    frames: Sequence["Frame"] = ()

    def __str__(self) -> str:
        return self.name if not self.confidence else f"{self.name} {percent(self.confidence, 0)}"


@dataclass(frozen=True)
class Frame:
    """A detection's box, in shares of the picture's sides."""

    left: float
    top: float
    width: float
    height: float
    text: str
    attacked: bool  # Whether it is of the class that is to vanish.

    @property
    def colour(self) -> str:
        return drawing.MARK if self.attacked else drawing.OTHER_MARK


@dataclass(frozen=True)
class Panel:
    image: Pixels
    title: str
    caption: str
    rings: Sequence[Ring] = ()
    outline: Sequence[tuple[int, int, int, int]] = ()
    frames: Sequence[Frame] = ()

    @cached_property
    def uri(self) -> str:
        return drawing.data_uri(self.image)


@dataclass
class Case:
    original: Pixels
    result: Pixels
    status: str
    before: Answer
    after: Answer
    size: int
    unit: str
    saliency: Pixels | None = None  # Only an explanation has one.
    relevance: Relevance | None = None  # The same holds for this.
    reduced: bool = False
    remark: str = ""  # Under a goal: what the attack did, or why there was nothing to attack.

    def __post_init__(self) -> None:
        """A page holds many cases, so a large photo is not kept at its own size."""
        self.own_size = self.original.shape[:2]
        if max(self.original.shape[:2]) > drawing.LONGEST_SIDE:
            self.original, self.result = drawing.reduced(self.original, self.result)
            self.reduced = True

    @cached_property
    def panels(self) -> list[Panel]:
        """Original, result and change; for an explanation, five views. The original alone if nothing was found."""
        original, result = self.original, self.result
        first = Panel(drawing.visible(original), "Original", str(self.before), frames=self.before.frames)
        if self.status != "success":
            return [first]
        shown, size = drawing.visible(result), counted(self.size, self.unit)
        if self.saliency is None:
            change = Panel(drawing.marked(original, result), "Change", size, drawing.rings(original, result))
            return [first, Panel(shown, "Result", str(self.after), frames=self.after.frames), change]
        peak = drawing.strength(original, result).max()
        return [
            first,
            Panel(shown, "Counterfactual", str(self.after)),
            Panel(
                shown,
                "Region",
                f"{size}, {(self.relevance or Relevance()).verdict.removeprefix('region ')}",
                outline=drawing.outline(original, result),
            ),
            Panel(drawing.amplified(original, result), "Amplified change", f"up to {peak}/255"),
            Panel(self.saliency, "Saliency", f"for {self.after.name}" if self.saliency.any() else "none"),
        ]

    @property
    def outcome(self) -> str:
        """Why there is no result to show."""
        return (
            "nothing to attack" if self.remark and self.status == "misclassified" else _UNCHANGED.get(self.status, "")
        )


def _decided(case: Case, goal: GoalRecord, decisions: Sequence[Decision], labelled: bool, name: Namer) -> Case:
    """The case in the words of its goal, from the decisions on its original and its result."""
    before, after = decisions
    case.before, case.after = (
        Answer(words.answer(goal, each, name), None, _frames(goal, each, name, case.own_size)) for each in decisions
    )
    if case.status == "success":
        case.remark = words.change(goal, before, after, name)
    elif case.status == "misclassified":
        case.remark = words.already_met(goal, before, labelled, name)
    return case


def _frames(goal: GoalRecord, decision: Decision, name: Namer, size: tuple[int, ...]) -> list[Frame]:
    """The attacked class's boxes come last, so that they are drawn over the others."""
    frames = []
    for found in sorted(decision.found, key=lambda each: each.label != decision.label)[:_MOST_FRAMES][::-1]:
        if found.box is not None:
            left, top, right, bottom = (min(max(edge / size[1 - at % 2], 0), 1) for at, edge in enumerate(found.box))
            text = f"{name(found.label)} {words.score(goal, found.score)}"
            frames.append(Frame(left, top, right - left, bottom - top, text, found.label == decision.label))
    return frames


def stored_case(run: Run, record: Record, relevance: Relevance | None = None) -> Case:
    original, result = pair_of(run, record)
    unit, saliency = unit_of(run, record.method), None
    if run.is_explanation and record.status == "success":
        saliency = drawing.saliency(read_map(run, record))
    before = Answer(run.class_name(record.clean_prediction), record.clean_confidence)
    after = Answer(run.class_name(record.prediction), record.confidence)
    case = Case(original, result, record.status, before, after, size_of(record, unit), unit, saliency, relevance)
    if (goal := run.settings.goal) and record.clean_decision and record.decision:
        return _decided(case, goal, (record.clean_decision, record.decision), run.figures.labelled, run.class_name)
    return case


def pair_of(run: Run, record: Record) -> tuple[Pixels, Pixels]:
    """A row's original and result, as (H, W, C)."""
    return run.image(record.original).transpose(1, 2, 0), run.image(record.adversarial).transpose(1, 2, 0)


def cases_of(result: "Result", most: int, class_names: Sequence[str] | None) -> list[Case]:
    """The first `most` rows of a result."""
    from pinprick.core.threat import to_bytes
    from pinprick.runs.goals import described_goal

    unit, saliency = "element" if result.structure == "element" else "pixel", getattr(result, "saliency", None)
    originals, results = (
        to_bytes(images[:most]).permute(0, 2, 3, 1).cpu().numpy() for images in (result.original, result.adversarial)
    )
    goal, name = described_goal(result.goal), partial(class_name, names=class_names)

    def answer(classes: "Tensor", confidences: "Tensor", row: int) -> Answer:
        return Answer("", None) if goal else Answer(name(int(classes[row])), float(confidences[row]))

    cases = [
        Case(
            originals[row],
            results[row],
            result.status[row],
            answer(result.clean_predictions, result.clean_confidences, row),
            answer(result.predictions, result.confidences, row),
            int((result.elements if unit == "element" else result.pixels)[row]),
            unit,
            None if saliency is None else drawing.saliency(saliency[row].cpu().numpy()),
            getattr(result, "relevance", {row: None})[row],
        )
        for row in range(len(originals))
    ]
    if goal is None:
        return cases
    rows = zip(cases, result.clean_decisions or (), result.decisions or (), strict=False)
    # A result does not say whether its labels were given, so only what was detected can be named.
    return [_decided(case, goal, (before, after), bool(before.found), name) for case, before, after in rows]
