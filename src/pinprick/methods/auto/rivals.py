"""The first part of `auto`: it linearises the model to find the nearest wrong class, and the best change towards it."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pinprick.core.loop import repeat
from pinprick.core.problem import Problem
from pinprick.core.rows import Rows, per_image
from pinprick.ops.selection import largest

MOST = 9  # No more directions of the goal than this are tried.


@dataclass
class Rivals(Rows):
    directions: Tensor  # (N, R, K) weights on the logits. `look` sorts them, with the nearest first.
    gaps: Tensor  # (N, R): how far each direction's weighted sum must rise.
    distances: Tensor  # (N, R): how many units each direction would need if the model were linear.
    slope: Tensor  # The gradient of the nearest direction.


def look(problem: Problem, most: int) -> Rivals:
    """Measure up to `most` directions of the goal, such as the likeliest wrong classes, with a backward pass each."""
    directions, gaps = problem.goal.kind.directions(problem.clean_logits, problem.goal.classes, most)
    rivals = Rivals(directions, gaps, torch.zeros_like(gaps), torch.zeros_like(problem.images))
    rivals = repeat(_measure, problem, rivals, 1)
    rivals.distances, order = rivals.distances.sort(stable=True)
    rivals.directions = rivals.directions.take_along_dim(order[..., None], 1)
    return rivals


def slope_along(problem: Problem, direction: Tensor) -> Tensor:
    """The gradient of one (N, K) direction of the goal at the clean images."""
    nothing = torch.zeros_like(direction[:, :1])
    return repeat(
        _measure, problem, Rivals(direction[:, None], nothing, nothing, torch.zeros_like(problem.images)), 1
    ).slope


def extreme(problem: Problem, slope: Tensor) -> Tensor:
    """For every value, the allowed change that gains most along the gradient `slope`."""
    return torch.where(slope > 0, problem.high, problem.low) * (slope != 0)


def try_linear_optimum(problem: Problem, rivals: Rivals, allowance: float) -> None:
    """Try the fewest units that would reach the nearest wrong class. For a linear model, that is the optimum."""
    repeat(_try_optimum, problem, rivals, 1, allowance=allowance, price=1 / 3)


def _try_optimum(problem: Problem, rivals: Rivals) -> None:
    value, budget = extreme(problem, rivals.slope), problem.threat.budget
    count = (rivals.distances[:, 0].floor() + 1).clamp(max=budget or math.inf)
    problem.attempt(value * largest(problem.structure.total(value * rivals.slope), count, budget))


def _measure(problem: Problem, rivals: Rivals) -> None:
    _, pull = problem.linearise(torch.zeros_like(problem.images))
    nearest, distances = problem.each(math.inf), []
    for at, weights in enumerate(rivals.directions.unbind(1)):
        slope = pull(weights, last=at == rivals.gaps.shape[1] - 1)
        gains = problem.structure.total(slope * extreme(problem, slope)).flatten(1)
        distances.append(_units_needed(gains, problem.safety + rivals.gaps[:, at]))
        rivals.slope = torch.where(per_image(distances[-1] < nearest), slope, rivals.slope)
        nearest = torch.minimum(nearest, distances[-1])
    rivals.distances = torch.stack(distances, 1)


def _units_needed(gains: Tensor, gap: Tensor) -> Tensor:
    """How many of the largest gains it takes to close the gap. The last one counts as a fraction."""
    gains = gains.sort(descending=True).values
    before = gains.cumsum(1) - gains
    return ((gap[:, None] - before) / gains.clamp(min=1e-30)).clamp(0, 1).sum(1)
