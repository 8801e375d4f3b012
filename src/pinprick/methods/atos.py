"""ATOS: Heshmati et al., "A Versatile Framework for Designing Group-Sparse Adversarial Attacks", Algorithm 1."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from pinprick.core.loop import repeat
from pinprick.core.method import Method, Support, setting
from pinprick.core.problem import Problem
from pinprick.core.rows import Rows, per_image
from pinprick.core.structure import Structure
from pinprick.ops.losses import logit_scale, towards_wanted
from pinprick.ops.smooth_norms import osl0_gradient


@dataclass
class _State(Rows):
    delta: Tensor
    sigma: Tensor
    weight: Tensor  # λ
    sharpness: Tensor


@dataclass(frozen=True, kw_only=True)
class Atos(Method):
    name: ClassVar[str] = "atos"
    summary: ClassVar[str] = "Gradient descent on a smoothed count of elements, pixels or windows."
    supports: ClassVar[Support] = Support((Structure.PIXEL, Structure.ELEMENT, Structure.REGION))
    usual_steps: ClassVar[int] = 2000

    step_size: float = setting(1.2, "μ", above=0)

    def run(self, problem: Problem) -> None:
        zeros = torch.zeros_like(problem.images)
        state = _State(zeros, problem.each(1.7), problem.each(0.003), 128 / logit_scale(problem))
        for _ in range(10):
            state = repeat(self._step, problem, state, (self.steps or 2000) // 10)
            problem.attempt(state.delta)
            problem.confirm()
            state.sigma = state.sigma * 0.5

    def _step(self, problem: Problem, state: _State) -> None:
        _, gradient = problem.gradient(
            state.delta, lambda logits: state.weight * towards_wanted(problem.goal, logits * state.sharpness[:, None])
        )
        gradient = gradient + per_image(state.sigma**2) * osl0_gradient(state.delta, state.sigma, problem.structure)
        state.delta = problem.clip(state.delta - self.step_size * gradient)


class AtosLinf(Atos):
    name = "atos-linf"
