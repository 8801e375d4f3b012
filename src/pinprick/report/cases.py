"""One image and what an attack made of it, whether it comes from a stored run or from a result in memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from pinprick.report import drawing
from pinprick.report.drawing import Pixels, Ring
from pinprick.runs.findings import read_map
from pinprick.runs.records import Record
from pinprick.runs.regions import Relevance
from pinprick.runs.stored import Run
from pinprick.runs.summary import size_of, unit_of
from pinprick.text.words import class_name, counted, percent

if TYPE_CHECKING:
    from pinprick.core.result import Result

_UNCHANGED = {"failure": "no change found", "misclassified": "already wrong", "inconclusive": "inconclusive"}


@dataclass(frozen=True)
class Answer:
    """A class, and the model's softmax probability for it."""

    name: str
    confidence: float | None

    def __str__(self) -> str:
        return self.name if not self.confidence else f"{self.name} {percent(self.confidence, 0)}"


@dataclass(frozen=True)
class Panel:
    image: Pixels
    title: str
    caption: str
    rings: Sequence[Ring] = ()
    outline: Sequence[tuple[int, int, int, int]] = ()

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

    def __post_init__(self) -> None:
        """A page holds many cases, so a large photo is not kept at its own size."""
        if max(self.original.shape[:2]) > drawing.LONGEST_SIDE:
            self.original, self.result = drawing.reduced(self.original, self.result)
            self.reduced = True

    @cached_property
    def panels(self) -> list[Panel]:
        """Original, result and change; for an explanation, five views. The original alone if nothing was found."""
        original, result = self.original, self.result
        first = Panel(drawing.visible(original), "Original", str(self.before))
        if self.status != "success":
            return [first]
        shown, size = drawing.visible(result), counted(self.size, self.unit)
        if self.saliency is None:
            change = Panel(drawing.marked(original, result), "Change", size, drawing.rings(original, result))
            return [first, Panel(shown, "Result", str(self.after)), change]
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
        return _UNCHANGED.get(self.status, "")


def stored_case(run: Run, record: Record, relevance: Relevance | None = None) -> Case:
    original, result = pair_of(run, record)
    unit, saliency = unit_of(run, record.method), None
    if run.is_explanation and record.status == "success":
        saliency = drawing.saliency(read_map(run, record))
    before = Answer(run.class_name(record.clean_prediction), record.clean_confidence)
    after = Answer(run.class_name(record.prediction), record.confidence)
    return Case(original, result, record.status, before, after, size_of(record, unit), unit, saliency, relevance)


def pair_of(run: Run, record: Record) -> tuple[Pixels, Pixels]:
    """A row's original and result, as (H, W, C)."""
    return run.image(record.original).transpose(1, 2, 0), run.image(record.adversarial).transpose(1, 2, 0)


def cases_of(result: "Result", most: int, class_names: Sequence[str] | None) -> list[Case]:
    """The first `most` rows of a result."""
    from pinprick.core.threat import to_bytes

    unit, saliency = "element" if result.structure == "element" else "pixel", getattr(result, "saliency", None)
    originals, results = (
        to_bytes(images[:most]).permute(0, 2, 3, 1).cpu().numpy() for images in (result.original, result.adversarial)
    )
    return [
        Case(
            originals[row],
            results[row],
            result.status[row],
            Answer(class_name(int(result.clean_predictions[row]), class_names), float(result.clean_confidences[row])),
            Answer(class_name(int(result.predictions[row]), class_names), float(result.confidences[row])),
            int((result.elements if unit == "element" else result.pixels)[row]),
            unit,
            None if saliency is None else drawing.saliency(saliency[row].cpu().numpy()),
            getattr(result, "relevance", {row: None})[row],
        )
        for row in range(len(originals))
    ]
