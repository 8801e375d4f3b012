"""The true class leaves the top k."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from pinprick.core.decision import Decision
from pinprick.core.goal import TEMPERATURE, Goal, other_logits, own_logit, stated
from pinprick.core.inputs import as_count
from pinprick.core.outputs import Reading
from pinprick.errors import InputError


@dataclass(frozen=True)
class TopK(Goal):
    """The true class is no longer among the model's `k` likeliest.

    Args:
        k: How many classes count. It must be less than the number of the model's classes.

    Raises:
        InputError: `k` is not a whole number of at least 1.
    """

    reading: ClassVar[Reading] = Reading()
    k: int = 5

    def __post_init__(self) -> None:
        if self.k is None:
            raise InputError("k is None: give a whole number, at least 1.")
        vars(self).update(k=as_count(self.k, "k", 1))

    def margin(self, logits: Tensor, classes: Tensor) -> Tensor:
        return own_logit(logits, classes) - other_logits(logits, classes).topk(self.k).values[:, -1]

    def directions(self, logits: Tensor, classes: Tensor, most: int) -> tuple[Tensor, Tensor]:
        """One for each class that could be the k-th to pass the true one."""
        count = min(self.k - 1 + most, logits.shape[1] - 1)
        rivals = other_logits(logits, classes).topk(count).indices[:, self.k - 1 :]
        every = torch.arange(logits.shape[1], device=logits.device)
        weights = (every == rivals[..., None]).float() - (every == classes[:, None, None]).float()
        return weights, -(weights * logits[:, None]).sum(2)

    def heading(self, logits: Tensor, classes: Tensor, favour: Tensor, scale: Tensor) -> Tensor:
        # The classes near the k-th matter: those just ahead of it must stay there, and those just behind may take over.
        others = other_logits(logits, classes)
        last = others.gather(1, (others + favour).topk(self.k).indices).amin(1, keepdim=True)
        weights = (-(others - last).abs() / (TEMPERATURE / 2 * scale[:, None])).softmax(1)
        return weights.scatter(1, classes[:, None], -1.0)

    def decisions(self, logits: Tensor, classes: Tensor, final: Tensor) -> list[Decision]:
        top = torch.zeros_like(logits, dtype=torch.bool).scatter(1, logits.topk(self.k).indices, True)
        return stated(logits.softmax(1), classes, self.margin(logits, classes), top)
