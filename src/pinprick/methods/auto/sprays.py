"""The coarse start of a search without gradients: whole clouds of noise, each with its own place, width and tint.

The clouds grow until one fools the model. From then on each is a variation on the last success, and a little smaller.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pinprick.core.loop import at_one_unit, repeat
from pinprick.core.problem import Problem
from pinprick.core.rows import Rows, per_image
from pinprick.ops.selection import largest

_GROWTH, _SHRINKAGE = 1.6, 0.8


@dataclass
class _Spray(Rows):
    count: Tensor  # The size of the next cloud, while none has succeeded.
    style: Tensor  # Standard normal variables for the row, the column, the width, the contrast and each channel's tint.


@dataclass
class _Blobs(Rows):
    best: Tensor
    height: Tensor  # How far it got.
    direction: Tensor
    size: Tensor


def search(problem: Problem, queries: int, allowance: float, *, until_found: bool = False) -> None:
    def finished(part: Problem, state: _Spray) -> Tensor:
        return part.found if until_found else at_one_unit(part, state)

    style = torch.randn(len(problem), 4 + problem.images.shape[1], device=problem.images.device)
    spray = _Spray(problem.movable.sum((1, 2, 3)).sqrt() / 4, style)
    repeat(_step, problem, spray, queries, finished, allowance=allowance, price=1 / 3)


def nearest_blob(problem: Problem, size: int, queries: int, allowance: float, direction: Tensor) -> Tensor:
    """The best of so many tight clouds of this size: the one that gets furthest along an (N, K) direction of the goal.

    Some changes work only as a whole stroke or spot, to which no single unit leads.
    """
    blobs = _Blobs(torch.zeros_like(problem.images), problem.each(-math.inf), direction, problem.each(size))
    return repeat(_try_blob, problem, blobs, queries, allowance=allowance, price=1 / 3).best


def _step(problem: Problem, spray: _Spray) -> None:
    count = torch.where(problem.found, _SHRINKAGE * problem.structure.size(problem.ledger.best), spray.count)
    novelty = torch.where(problem.found, torch.rand_like(count), 1)[:, None]
    style = spray.style * (1 - novelty**2).sqrt() + novelty * torch.randn_like(spray.style)
    delta = _cloud(problem, style, count.floor().clamp(min=1), problem.each(0.25))
    spray.style = torch.where(problem.record(delta, problem.logits(delta))[:, None], style, spray.style)
    spray.count = (spray.count * _GROWTH).clamp(max=problem.movable[0].numel())


def _try_blob(problem: Problem, blobs: _Blobs) -> None:
    style = torch.randn(len(problem), 4 + problem.images.shape[1], device=blobs.size.device)
    delta = _cloud(problem, style, blobs.size, 0.6 * (blobs.size / problem.images.shape[2:].numel()).sqrt())
    logits = problem.logits(delta)
    problem.record(delta, logits)
    height = (blobs.direction * logits).sum(1)
    blobs.best = torch.where(per_image(height > blobs.height), delta, blobs.best)
    blobs.height = blobs.height.fmax(height)


def _cloud(problem: Problem, style: Tensor, count: Tensor, usual_radius: Tensor) -> Tensor:
    """A change of `count` units in this style. The radius is a share of half the image's side."""
    row, column, width, contrast = (per_image(each) for each in style[:, :4].unbind(1))
    odds = 3 * style[:, 4:, None, None] + 3 * (1 + contrast) * (problem.high + problem.low) / problem.threat.max_change
    value = torch.where(torch.rand_like(odds) < odds.sigmoid(), problem.high, problem.low)
    value = torch.where(value == 0, problem.high + problem.low, value)

    # Objects are mostly near the middle. The largest logarithms of a weight over exponential noise are a draw without
    # replacement, here in proportion to a bell curve and to the square of each unit's change.
    rows, columns = (torch.linspace(-1, 1, side, device=count.device) for side in problem.images.shape[2:])
    radius = per_image(usual_radius) * (0.7 * width).exp()
    distance = ((rows[:, None] - 0.35 * row) ** 2 + (columns - 0.35 * column) ** 2) / radius**2
    strength = problem.structure.total(value.abs())
    return value * largest((strength**2 / torch.empty_like(strength).exponential_()).log() - distance / 2, count)
