"""What a search has found and spent so far, image by image."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pinprick.core.rows import Rows, per_image


@dataclass
class Ledger(Rows):
    best: Tensor  # The cheapest change that fooled the search form.
    cost: Tensor  # Its cost; infinite while there is none.
    margin: Tensor  # Its margin in the search form.
    pending: Tensor  # Whether the user's own model has yet to confirm it.
    confirmed: Tensor  # The change to fall back on if it does not.
    confirmed_cost: Tensor
    slack: Tensor  # The extra margin asked of the search form, since it last misled.
    forwards: Tensor
    backwards: Tensor
    blind: Tensor  # Backward passes whose gradient held nothing but zeros and values that are not finite.
    broken: Tensor  # Whether a logit or a gradient was ever not finite.

    @classmethod
    def blank(cls, images: Tensor) -> "Ledger":
        def each(value: float | bool) -> Tensor:
            return torch.full((len(images),), value, device=images.device)

        return cls(
            best=torch.zeros_like(images), cost=each(math.inf), margin=each(0.0), pending=each(False),
            confirmed=torch.zeros_like(images), confirmed_cost=each(math.inf), slack=each(0.0),
            forwards=each(0), backwards=each(0), blind=each(0), broken=each(False),
        )  # fmt: skip

    @property
    def spent(self) -> Tensor:
        """In steps: a forward and a backward pass, or three forward-only passes."""
        return self.backwards + (self.forwards - self.backwards).clamp(min=0) / 3

    def offer(self, delta: Tensor, cost: Tensor, margin: Tensor, valid: Tensor) -> None:
        safer = (cost == self.cost) & self.pending & (margin < self.margin)
        better = valid & ((cost < self.cost) | safer)
        self.best = torch.where(per_image(better), delta, self.best)
        self.cost = torch.where(better, cost, self.cost)
        self.margin = torch.where(better, margin, self.margin)
        self.pending = self.pending | better

    def settle(self, refuted: Tensor) -> None:
        """Keep what is pending, or go back to the last confirmed change where it was refuted."""
        self.best = torch.where(per_image(refuted), self.confirmed, self.best)
        self.cost = torch.where(refuted, self.confirmed_cost, self.cost)
        self.confirmed, self.confirmed_cost = self.best.clone(), self.cost.clone()
        self.pending = torch.zeros_like(self.pending)
