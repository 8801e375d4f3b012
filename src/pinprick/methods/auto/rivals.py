"""The first look: which wrong class is nearest, and the best change if the model were linear."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pinprick.core.loop import repeat
from pinprick.core.problem import Problem
from pinprick.core.rows import Rows, per_image
from pinprick.ops.selection import largest


@dataclass
class Rivals(Rows):
    classes: Tensor  # (N, R), nearest first once ranked.
    distances: Tensor  # (N, R), in units of the structure, were the model linear.
    slope: Tensor  # Towards the nearest.


def look(problem: Problem, most: int) -> Rivals:
    """One backward pass for each of the `most` likeliest wrong classes. A targeted attack has only its target."""
    goal, logits = problem.goal, problem.clean_logits
    classes = goal.others(logits).topk(1 if goal.targeted else min(most, logits.shape[1] - 1)).indices
    rivals = Rivals(classes, torch.zeros_like(classes, dtype=torch.float32), torch.zeros_like(problem.images))
    rivals = repeat(_measure, problem, rivals, 1)
    rivals.distances, order = rivals.distances.sort(stable=True)
    rivals.classes = rivals.classes.gather(1, order)
    return rivals


def extreme(problem: Problem, slope: Tensor) -> Tensor:
    """The allowed change that gains most along this slope, for every value."""
    return torch.where(slope > 0, problem.high, problem.low) * (slope != 0)


def try_linear_optimum(problem: Problem, rivals: Rivals, allowance: float) -> None:
    """Try the fewest units that would reach the nearest rival were the model linear. If it is, none do better."""
    repeat(_try, problem, rivals, 1, allowance=allowance, price=1 / 3)


def _try(problem: Problem, rivals: Rivals) -> None:
    value, budget = extreme(problem, rivals.slope), problem.limits.budget
    count = (rivals.distances[:, 0].floor() + 1).clamp(max=budget or math.inf)
    problem.attempt(value * largest(problem.structure.total(value * rivals.slope), count, budget))


def _measure(problem: Problem, rivals: Rivals) -> None:
    logits, pull = problem.linearise(torch.zeros_like(problem.images))
    goal, clean = problem.goal, problem.clean_logits
    nearest, distances = problem.each(math.inf), []
    for at, rival in enumerate(rivals.classes.unbind(1)):
        weights = torch.zeros_like(logits).scatter(1, rival[:, None], 1.0).scatter(1, goal.classes[:, None], -1.0)
        weights = -weights if goal.targeted else weights
        slope = pull(weights, last=at == rivals.classes.shape[1] - 1)
        gains = problem.structure.total(slope * extreme(problem, slope)).flatten(1)
        distances.append(_units_needed(gains, problem.safety - (weights * clean).sum(1)))
        rivals.slope = torch.where(per_image(distances[-1] < nearest), slope, rivals.slope)
        nearest = torch.minimum(nearest, distances[-1])
    rivals.distances = torch.stack(distances, 1)


def _units_needed(gains: Tensor, gap: Tensor) -> Tensor:
    """How many of the largest gains close the gap, the last one in part."""
    gains = gains.sort(descending=True).values
    before = gains.cumsum(1) - gains
    return ((gap[:, None] - before) / gains.clamp(min=1e-30)).clamp(0, 1).sum(1)
