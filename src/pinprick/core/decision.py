"""What a model decided about one image, where that is more than its top class. Nothing here needs torch."""

from collections.abc import Iterable
from dataclasses import dataclass

Box = tuple[float, float, float, float]  # Left, top, right and bottom, in the image's pixels.


@dataclass(frozen=True)
class Found:
    """One tag, one of the top classes, or one detection.

    Attributes:
        label: Its class.
        score: The model's probability for it.
        box: A detection's left, top, right and bottom, in the image's pixels.
    """

    label: int
    score: float
    box: Box | None = None


@dataclass(frozen=True)
class Decision:
    """A model's answer to one image, in the terms of the goal.

    Attributes:
        label: The class in question: the tag that flipped or came nearest to it, or else the image's label.
        score: The model's probability for that class; None under a goal of the user's own.
        margin: The goal's margin, which is negative where the model is fooled, and 0 if it gave no finite answer.
        found: The tags over the threshold, the top k classes or the detections, with the likeliest first.
    """

    label: int
    score: float | None
    margin: float
    found: tuple[Found, ...] = ()


def likeliest_first(found: Iterable[Found]) -> tuple[Found, ...]:
    return tuple(sorted(found, key=lambda each: -each.score))
