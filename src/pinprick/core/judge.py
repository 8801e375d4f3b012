"""The judge: what the user really runs, read from the value that it returns. It has the last word."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pinprick.core.classifier import Classifier
from pinprick.core.goal import Goal, PosedGoal
from pinprick.core.goals.tags import Tags
from pinprick.core.goals.vanish import Vanish
from pinprick.core.outputs import Output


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

    def worst_margin(self, goal: PosedGoal, shown: Tensor, batch_size: int) -> tuple[Tensor, Tensor]:
        """The least favourable margin over the draws and the versions of each image, and the first version's logits.

        `shown` is (N, C, H, W), or (N, versions, C, H, W). The margin is infinite if any logit is not finite.
        """
        versions = shown.unbind(1) if shown.ndim == 5 else [shown]
        answers = [self.classifier.logits(images, batch_size) for images in versions for _ in range(self.draws)]
        margins = torch.stack([goal.finite_margin(goal.adjusted(logits)) for logits in answers])
        return margins.amax(0), torch.stack(answers[: self.draws]).mean(0)
