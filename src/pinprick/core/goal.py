"""What an attack must make the model say, and how far a set of logits is from that."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pinprick.core.rows import Rows


@dataclass
class Goal(Rows):
    classes: Tensor  # The class to reach if targeted, otherwise the class to leave.
    tolerance: Tensor  # A success has a margin below minus this, so that rounding cannot undo it.
    targeted: bool
    confidence: float | None = None  # The softmax probability that a target must reach.

    def own(self, logits: Tensor) -> Tensor:
        return logits.gather(1, self.classes[:, None])[:, 0]

    def others(self, logits: Tensor) -> Tensor:
        """The logits, with that of the goal's class at minus infinity."""
        return logits.scatter(1, self.classes[:, None], -math.inf)

    def margin(self, logits: Tensor) -> Tensor:
        """Negative once the goal is reached."""
        lead = self.own(logits) - self.others(logits).amax(1)
        return -lead if self.targeted else lead

    def wanted(self, logits: Tensor) -> Tensor:
        """The class to move towards: the target, or the best wrong class of these logits."""
        return self.classes if self.targeted else self.others(logits).argmax(1)

    def handicapped(self, logits: Tensor) -> Tensor:
        """Lower the target's logit so that it leads exactly when its probability exceeds `confidence`."""
        if self.confidence is None:
            return logits
        others = self.others(logits)
        handicap = others.logsumexp(1) - others.amax(1) + math.log(self.confidence / (1 - self.confidence))
        return logits.scatter_add(1, self.classes[:, None], -handicap[:, None])


def named_targets(kind: str, logits: Tensor, labels: Tensor) -> Tensor:
    """The "best" (runner-up), "worst" (least likely) or a "random" wrong class of each clean image."""
    appeal = {"best": logits, "worst": -logits, "random": torch.rand(logits.shape).to(logits.device)}[kind]
    return appeal.nan_to_num().scatter(1, labels[:, None], -math.inf).argmax(1)
