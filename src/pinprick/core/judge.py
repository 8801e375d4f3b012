"""The judge: what the user really runs, read from the value that it returns. It has the last word."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pinprick.core.classifier import Classifier
from pinprick.core.goal import Goal, PosedGoal
from pinprick.core.goals.tags import Tags
from pinprick.core.goals.top_k import TopK
from pinprick.core.goals.vanish import Vanish
from pinprick.core.outputs import Output
from pinprick.errors import InputError


@dataclass(frozen=True, eq=False)
class Judge:
    classifier: Classifier
    outputs: int  # The number of logits for each image.
    draws: int = 1  # How often a success must repeat: more than once if the model is random.
    classes_known: bool = True  # Class indices and lists of detections do not show how many classes there are.

    @property
    def classes(self) -> int:
        return self.classifier.classes

    @property
    def own_goal(self) -> Goal | None:
        """The goal that the model's kind of output implies, unless that is the top class."""
        output, threshold = self.classifier.output, self.classifier.threshold
        return Tags(threshold) if output.is_tags else Vanish(threshold) if output is Output.DETECTIONS else None

    @property
    def device(self) -> torch.device:
        return self.classifier.device

    def goal(self, given: Goal | None) -> Goal | None:
        """The given goal, or else the model's own.

        Raises:
            InputError: The model cannot meet the given goal.
        """
        name, detector = type(given).__name__, isinstance(self.own_goal, Vanish)
        if isinstance(given, Vanish) and not detector:
            raise InputError(
                f"{name} needs a detector, and the model returns scores for {self.classes} classes: return a list with "
                "each image's 'boxes', 'labels' and 'scores', as torchvision's detectors do, or use pinprick.Tags."
            )
        if detector and isinstance(given, Tags | TopK):
            raise InputError(f"The model is a detector, for which {name} means nothing: use Vanish (--threshold).")
        if isinstance(given, TopK) and self.classifier.output is Output.LABELS and given.k > 1:
            raise InputError(f"The model returns only its class, so it has no top {given.k}: let it return its scores.")
        if isinstance(given, TopK) and given.k >= self.classes:
            raise InputError(f"k is {given.k}, and the model has only {self.classes} classes: give a smaller k.")
        return given or self.own_goal

    def worst_margin(self, goal: PosedGoal, shown: Tensor, batch_size: int) -> tuple[Tensor, Tensor]:
        """The least favourable margin over the draws and the versions of each image, and the first version's logits.

        `shown` is (N, C, H, W), or (N, versions, C, H, W). The margin is infinite if any logit is not finite.
        """
        versions = shown.unbind(1) if shown.ndim == 5 else [shown]
        answers = [self.classifier.logits(images, batch_size) for images in versions for _ in range(self.draws)]
        margins = torch.stack([goal.finite_margin(goal.adjusted(logits)) for logits in answers])
        return margins.amax(0), torch.stack(answers[: self.draws]).mean(0)
