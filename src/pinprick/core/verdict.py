"""Whether a candidate is a success. It sees the image that would be saved and the user's own model, nothing else."""

import math

import torch
from torch import Tensor

from pinprick.core.engine import Engine
from pinprick.core.goal import Goal
from pinprick.core.limits import Limits

_LEAST_TOLERANCE = 3e-4  # Of the spread of the logits. It covers float32 sums taken in another order.
_ROUNDING_STEPS = 4  # Of the model's own number format, at the size of its largest logit.


def tolerance(clean_logits: Tensor, resolution: float, drift: float = 0.0) -> Tensor:
    """How far beyond the decision boundary a success must lie, for each image."""
    logits = clean_logits.nan_to_num(0, 0, 0)
    spread = logits.amax(1) - logits.amin(1)
    # Two classes have no spread near the boundary, though their rounding errors are as large as ever.
    spread = spread.clamp(min=spread.median())
    return max(_LEAST_TOLERANCE, drift) * spread + _ROUNDING_STEPS * resolution * logits.abs().amax(1)


def worst_margin(engine: Engine, goal: Goal, candidates: Tensor) -> tuple[Tensor, Tensor]:
    """The least favourable margin over the engine's draws, infinite if any logit is not finite, and the mean logits."""
    draws = torch.stack([engine.own.logits(candidates, engine.batch_size) for _ in range(engine.draws)])
    margins = torch.stack([goal.margin(goal.handicapped(logits)) for logits in draws])
    return torch.where(draws.isfinite().all(2), margins, math.inf).amax(0), draws.mean(0)


def judge(engine: Engine, goal: Goal, limits: Limits, images: Tensor, candidates: Tensor) -> tuple[Tensor, Tensor]:
    """Which candidates are successes, and the model's logits for all of them."""
    margin, logits = worst_margin(engine, goal, candidates)
    changed = (candidates != images).flatten(1).any(1)
    return (margin < -goal.tolerance) & changed & limits.kept_by(images, candidates), logits
