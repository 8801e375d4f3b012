"""A goal of the user's own, which gets the model's output in its own shape, while methods see (N, K) logits."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from pinprick.core.goal import Goal
from pinprick.errors import InputError
from pinprick.text.words import one_line

_NUDGE = 1e-3  # The gradient is taken this share of the output's size away from it.


@dataclass(frozen=True, eq=False)
class Flattened(Goal):
    own: Goal
    shape: tuple[int, ...]  # That of one image's output.

    @property
    def targeted(self) -> bool:  # type: ignore[override]
        return self.own.targeted

    def margin(self, logits: Tensor, classes: Tensor) -> Tensor:
        return self._apply(self.own.margin, logits, classes)

    def loss(self, logits: Tensor, classes: Tensor) -> Tensor:
        return self._apply(self.own.loss, logits, classes)

    def decision(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Only a row of scores has a top class. Any other output is class 0, with no probability."""
        classes, confidences = super().decision(logits, count)
        if self.shape != logits.shape[1:]:
            return classes.clamp(max=0), torch.zeros_like(confidences)
        probabilities = (logits >= 0).all(1) & ((logits.sum(1) - 1).abs() < 0.01)
        return classes, torch.where(probabilities, logits.amax(1), confidences)

    def check(self, logits: Tensor, classes: Tensor) -> None:
        """Try the user's code on the clean images, so that a fault in it shows before the search, and by name."""
        name, output = type(self.own).__name__, self._output(logits)
        for method in ("margin", "loss"):
            try:
                values = getattr(self.own, method)(output.clone(), classes)
            except Exception as error:
                raise InputError(
                    f"{name}.{method} fails on an output of shape {tuple(output.shape)} and labels of shape "
                    f"{tuple(classes.shape)} ({one_line(error)})."
                ) from error
            if not isinstance(values, Tensor) or values.shape != (len(logits),) or values.dtype == torch.bool:
                got = f"{values.dtype} of shape {tuple(values.shape)}" if isinstance(values, Tensor) else type(values)
                raise InputError(
                    f"{name}.{method} returns {got} for {len(logits)} images: it must return a tensor with "
                    "one number for each image, which is negative where the model is fooled."
                )

    def _apply(self, method: Callable[[Tensor, Tensor], Tensor], logits: Tensor, classes: Tensor) -> Tensor:
        values = method(self._output(logits), classes).float()
        if not (logits.requires_grad and torch.is_grad_enabled()):
            return values
        # The similarity to the clean image's own embedding is at its peak, where no search could begin.
        pattern = torch.arange(logits.shape[1], device=logits.device).remainder(997).square().sin()
        nudged = logits + _NUDGE * logits.detach().abs().mean(1, keepdim=True) * pattern
        # A margin that counts or compares is cut off from the logits. Its gradient is then zero, and not an error.
        near = method(self._output(nudged), classes) + 0 * logits[:, 0]
        return values.detach() + (near - near.detach())

    def _output(self, logits: Tensor) -> Tensor:
        """A copy, since the user's code may write into it. An output of one number has a second logit, of zero."""
        return logits[:, : math.prod(self.shape)].reshape(-1, *self.shape).clone()
