"""Random swaps on the whole image, for the changes that a local search cannot list: regions, and very large ones.

A step swaps some units for others, and is kept if the margin falls.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pinprick.core.loop import repeat
from pinprick.core.problem import Problem
from pinprick.core.rows import Rows, per_image
from pinprick.core.structure import Structure
from pinprick.methods.auto import regions
from pinprick.ops.box_filter import local_mean
from pinprick.ops.selection import largest


@dataclass
class _Walk(Rows):
    delta: Tensor  # The nearest miss.
    shortfall: Tensor
    appeal: Tensor  # How likely each unit is to be tried; less so each time it has been.
    stride: Tensor  # The share of the units that one move swaps or drops.


def search(problem: Problem, allowance: float, until: int = 1) -> None:
    """Grow a random change until it succeeds, then wear it down to at most `until` units."""

    def small(part: Problem, _: _Walk) -> Tensor:
        return part.found & (part.structure.size(part.ledger.best) <= until)

    walk = _Walk(problem.ledger.best, problem.each(math.inf), problem.movable.float(), problem.each(0.2))
    repeat(_step, problem, walk, math.ceil(3 * allowance), small, allowance=allowance, price=1 / 3)


def _step(problem: Problem, walk: _Walk) -> None:
    structure, ledger = problem.structure, problem.ledger
    members = structure.changed(walk.delta)
    size = members.sum((1, 2, 3))
    moved = (walk.stride * size * torch.rand_like(walk.stride)).floor() + 1
    moved = torch.where(walk.shortfall.isinf(), 0, moved)  # The first step measures the start.

    # Without a success, grow up to the budget. With one, stay just below it.
    room = torch.minimum(problem.movable.sum((1, 2, 3)), problem.each(problem.threat.budget or 2**62))
    wanted = torch.where(problem.found, torch.minimum(size, structure.size(ledger.best) - 1), size + moved + size // 4)
    wanted = torch.where(walk.shortfall < 0, size - moved, wanted).clamp(min=1).minimum(room)
    kept_count = torch.where(wanted == size, size - moved, torch.minimum(wanted, size)).clamp(min=0)

    luck = torch.rand_like(walk.appeal) + 1e-6
    appeal = walk.appeal
    if structure is Structure.REGION:
        # Blobs lose their loosest pixels and grow at their edges.
        closeness = local_mean(members.float(), 1)
        luck, appeal = luck * (closeness + 0.01), appeal * (closeness + 1e-6)
    kept = largest(luck * members, kept_count) & members
    draw = appeal / torch.empty_like(appeal).exponential_()
    added = largest(torch.where(problem.movable & ~kept, draw, -1), wanted - kept_count)
    up = ((torch.rand_like(walk.delta) < 0.5) & (problem.high > 0)) | (problem.low == 0)
    delta = torch.where(added, torch.where(up, problem.high, problem.low), walk.delta * kept)

    walk.appeal = torch.where(added, (0.3 * walk.appeal).clamp(min=1e-30), walk.appeal)
    logits = problem.logits(delta)
    problem.record(delta, logits, regions.cost(delta) if structure is Structure.REGION else None)
    shortfall = problem.shortfall(logits).nan_to_num(math.inf)
    too_large = problem.found & (size >= structure.size(ledger.best)) & (walk.shortfall >= 0)
    better = (shortfall <= walk.shortfall.clamp(min=0)) | too_large | ((walk.shortfall < 0) & (moved == 1))
    walk.delta = torch.where(per_image(better), delta, walk.delta)
    walk.shortfall = torch.where(better, shortfall, walk.shortfall)
    walk.stride = (walk.stride * torch.where(better, 1.3, 0.9)).clamp(1e-3, 0.5)
