"""What an attack returns."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from torch import Tensor

from pinprick.core.decision import Decision
from pinprick.core.goal import Goal
from pinprick.core.sizes import Sizes

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Status = Literal["success", "failure", "misclassified", "inconclusive"]


@dataclass(repr=False)
class Result(Sizes):
    """One row per image, on the images' own device. Sizes are 0 wherever `success` is False.

    Under `Tags`, the labels, predictions and confidences have a column for each tag. Under `Vanish`, a prediction is
    the class of the most confident detection, or -1 if there is none.
    """

    adversarial: Tensor  # The clean image wherever `success` is False.
    original: Tensor
    success: Tensor
    status: list[Status]
    notes: list[str]  # Why an image is inconclusive, or that it was searched with scores alone; else empty.
    labels: Tensor
    targets: Tensor | None
    predictions: Tensor  # The model's class for `adversarial`; -1 if it gave no finite scores.
    confidences: Tensor  # The softmax probability of that class.
    clean_predictions: Tensor
    clean_confidences: Tensor
    forwards: Tensor  # Passes that the method spent on each image.
    backwards: Tensor
    method: str
    structure: str
    form: str  # The form that was searched. Pass it as `form=` to get the same result again.
    loop: str  # "cuda graph", or "eager" with the reason if a graph was refused.
    diagnostics: list[str]  # What was noticed about the model, and what was done about it.
    seconds: float
    # These three are None where the goal is about the top class.
    goal: Goal | None = field(default=None, kw_only=True)  # The one that was given, or that the model's output implied.
    decisions: list[Decision] | None = field(default=None, kw_only=True)  # The model's answers to `adversarial`.
    clean_decisions: list[Decision] | None = field(default=None, kw_only=True)

    def __len__(self) -> int:
        return len(self.status)

    @property
    def success_rate(self) -> float | None:
        """Over the images that left something to attack; None if there are none."""
        attacked = len(self) - self.status.count("misclassified")
        return self.status.count("success") / attacked if attacked else None

    def __repr__(self) -> str:
        counts = [f"{self.status.count(status)} {status}" for status in dict.fromkeys(self.status)] or ["no images"]
        size = f"; mean {self.pixels[self.success].float().mean():.1f} pixels" if self.success.any() else ""
        return f"<Result of {self.method} ({self.structure}): {', '.join(counts)}{size}>"

    def plot(self, most: int = 8, class_names: list[str] | None = None) -> "Figure":
        """Original, result and change for the first `most` images."""
        from pinprick.report.figures import plot_result

        return plot_result(self, most, class_names)

    def _repr_html_(self) -> str:
        from pinprick.report.figures import result_html

        return result_html(self)
