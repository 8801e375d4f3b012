"""Pinprick's own method."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from pinprick.core.loop import repeat
from pinprick.core.method import Method, Support
from pinprick.core.problem import Problem
from pinprick.core.rows import Rows
from pinprick.core.structure import Structure
from pinprick.ops.selection import largest


@dataclass
class _State(Rows):
    value: Tensor
    score: Tensor
    count: Tensor


@dataclass(frozen=True, kw_only=True)
class Auto(Method):
    name: ClassVar[str] = "auto"
    summary: ClassVar[str] = "The smallest change, with nothing to tune."
    supports: ClassVar[Support] = Support((Structure.PIXEL, Structure.ELEMENT, Structure.REGION))
    usual_steps: ClassVar[int] = 200

    def run(self, problem: Problem) -> None:
        zeros = torch.zeros_like(problem.images)
        state = _State(zeros, problem.structure.total(zeros), problem.each(1.0))
        repeat(self._step, problem, state, self.steps or self.usual_steps)

    def _step(self, problem: Problem, state: _State) -> None:
        delta = problem.rounded(state.value * largest(state.score, state.count.floor()))
        logits, gradient = problem.gradient(delta, problem.goal.margin)
        fooled = problem.record(delta, logits)
        state.value = problem.clip(state.value - 0.25 * gradient.sign())
        state.score = 0.9 * state.score - problem.structure.total(gradient * state.value)
        count = state.count * torch.where(fooled, 0.8, torch.where(problem.found, 1.05, 1.4))
        state.count = torch.minimum(count, problem.ledger.cost - 1).clamp(1, problem.limits.budget or 1e9)
