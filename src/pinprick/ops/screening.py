"""Classifying only those candidates of a batch that could matter."""

import math

import torch
from torch import Tensor

from pinprick.core.problem import Problem


def attempt_where(wanted: Tensor, problem: Problem, delta: Tensor, cost: Tensor) -> Tensor:
    """Classify and record the `wanted` images' rounded changes. Returns which of those fooled the model.

    A CPU saves the other passes. Elsewhere a step keeps its shapes, so they are taken and ignored.
    """
    if not delta.is_cpu:
        return wanted & problem.record(delta, problem.logits(delta), torch.where(wanted, cost, math.inf))
    fooled = torch.zeros_like(wanted)
    if len(rows := wanted.nonzero()[:, 0]):
        with problem.only(rows) as part:
            fooled[rows] = part.record(delta[rows], part.logits(delta[rows]), cost[rows])
    return fooled
