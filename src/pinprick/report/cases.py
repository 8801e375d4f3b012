"""One image and what an attack made of it, whether it comes from a stored run or from a result in memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pinprick.report import drawing
from pinprick.report.drawing import Pixels, Ring
from pinprick.report.words import class_name, counted, percent

if TYPE_CHECKING:
    from pinprick.result import Result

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

    @property
    def uri(self) -> str:
        return drawing.data_uri(self.image)


@dataclass(frozen=True)
class Case:
    original: Pixels
    result: Pixels
    status: str
    before: Answer
    after: Answer
    size: int
    unit: str
    saliency: Pixels | None = None  # Only an explanation has one.

    def panels(self) -> list[Panel]:
        """Original, result and change; for an explanation, five views. The original alone if nothing was found."""
        original, result = drawing.reduced(self.original, self.result)
        first = Panel(drawing.visible(original), "Original", str(self.before))
        if self.status != "success":
            return [first]
        shown, size = drawing.visible(result), counted(self.size, self.unit)
        if self.saliency is None:
            change = Panel(drawing.marked(original, result), "Change", size, drawing.rings(original, result))
            return [first, Panel(shown, "Result", str(self.after)), change]
        stretched, gain = drawing.amplified(original, result)
        return [
            first,
            Panel(shown, "Counterfactual", str(self.after)),
            Panel(shown, "Region", size, outline=drawing.outline(original, result)),
            Panel(stretched, "Change", f"×{gain:.1f} about grey"),
            Panel(self.saliency, "Saliency", "of the original" if self.saliency.any() else "none"),
        ]

    @property
    def outcome(self) -> str:
        """Why there is no result to show."""
        return _UNCHANGED.get(self.status, "")


def unit_of(structure: str) -> str:
    return "element" if structure == "element" else "pixel"


def cases_of(result: "Result", most: int, class_names: Sequence[str] | None) -> list[Case]:
    """The first `most` rows of a result."""
    from pinprick.core.limits import to_bytes

    unit, saliency = unit_of(result.structure), getattr(result, "saliency", None)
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
        )
        for row in range(len(originals))
    ]
