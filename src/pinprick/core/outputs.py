"""From whatever a model returns to (N, K) logits."""

from collections.abc import Callable, Mapping
from enum import StrEnum
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pinprick.errors import InputError

_SQUASHES = {"softmax", "_softmax", "special_softmax", "sigmoid", "special_expit"}


class Output(StrEnum):
    LOGITS = "logits"  # Log-probabilities too: they differ from logits by a constant per image.
    SQUASHED = "probabilities, read before their softmax or sigmoid"
    PROBABILITIES = "probabilities"


def operator_name(func: Callable[..., Any]) -> str:
    """Such as "softmax", for a function, a method or the overload that an exported program calls."""
    return str(getattr(func, "__name__", "")).split(".")[0]


class LastSquash(TorchFunctionMode):
    """Notes what goes into a model's last softmax or sigmoid: confident probabilities underflow, logits do not."""

    before: Tensor | None = None
    after: Tensor | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if args and operator_name(func) in _SQUASHES:
            self.before, self.after = args[0], result
        return result

    def produced(self, scores: Tensor) -> bool:
        if self.after is None or self.after.numel() != scores.numel():
            return False
        return torch.allclose(self.after.reshape(scores.shape).to(scores), scores, equal_nan=True)


def scores_in(output: object, count: int) -> Tensor:
    """The (N, K) scores in a tensor, an array, a dict, a tuple or an object with `.logits`."""
    if isinstance(output, Mapping):
        if "logits" not in output and len(output) != 1:
            raise InputError(f"The model returns a dict with keys {list(output)}: name the class scores 'logits'.")
        return scores_in(output["logits"] if "logits" in output else next(iter(output.values())), count)
    if hasattr(output, "logits"):
        return scores_in(output.logits, count)
    if isinstance(output, tuple | list) and output:
        return scores_in(output[0], count)
    scores = torch.tensor(output) if isinstance(output, np.ndarray) else output
    if not isinstance(scores, Tensor) or not scores.is_floating_point():
        found = scores.dtype if isinstance(scores, Tensor) else type(scores).__name__
        raise InputError(f"The model returns {found}: it must return floating-point class scores, not classes.")
    # A model that ends in squeeze() drops the batch axis of a single image.
    scores = scores.reshape(1, -1) if count == 1 and scores.ndim < 2 else scores
    if scores.shape[:1] != (count,) or any(side != 1 for side in scores.shape[2:]):
        raise InputError(
            f"The model returns shape {tuple(scores.shape)} for {count} images: it must return (images, classes)."
        )
    return scores.reshape(count, -1)


def look_like_probabilities(scores: Tensor) -> bool:
    scores = scores[scores.isfinite().all(1)].float()
    in_range = bool(((scores >= 0) & (scores <= 1)).all())
    return in_range and (scores.shape[1] == 1 or bool(((scores.sum(1) - 1).abs() < 0.01).all()))


def as_logits(scores: Tensor, probabilities: bool) -> Tensor:
    """float32 logits. One output unit stands for two classes, and is the score of class 1."""
    scores = scores.float()
    if scores.shape[1] == 1:
        scores = torch.cat([1 - scores if probabilities else torch.zeros_like(scores), scores], 1)
    return scores.clamp(min=torch.finfo(torch.float32).tiny).log() if probabilities else scores
