"""The search behind an explanation: ATOS's group-wise attack with the ℓ∞ term, as faint as the model allows."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from pinprick.analysis.findings import COUNTERFACTUAL
from pinprick.core.loop import repeat
from pinprick.core.method import Method, Support, setting
from pinprick.core.problem import Problem
from pinprick.core.rows import Rows, per_image
from pinprick.core.structure import Structure
from pinprick.methods.atos import AtosLinf

_FAINT = (0.05, 0.1, 0.2, 0.3)  # Shares of the strongest part of a change, below which the rest is tried without.
_REFIT_STEPS = 20


@dataclass
class _Refit(Rows):
    delta: Tensor
    reach: Tensor  # The largest change inside the trimmed region, and 0 outside it.
    fooled: Tensor


@dataclass(frozen=True, kw_only=True)
class Counterfactual(Method):
    """The paper picks δm and λ by hand for each model. A δm that is too small for a robust one fails, or changes the
    whole image, which points at nothing. So δm starts small, and doubles until a region of modest size is enough.
    """

    name: ClassVar[str] = COUNTERFACTUAL
    summary: ClassVar[str] = "atos-linf on regions, started afresh with a larger δm until the region is small."
    supports: ClassVar[Support] = Support((Structure.REGION,))
    usual_steps: ClassVar[int] = 900

    expected_change: float = setting(0.05, "The first δm; no value changes by more than twice δm.", above=0, most=1)
    loss_weight: float = setting(0.02, "The first λ.", above=0)
    weight_growth: float = setting(2.5, "The factor on λ each time that δm doubles.", least=1)
    rounds: int = setting(4, "How many values δm takes, at most.", least=1)
    enough: float = setting(0.4, "The search ends once a region covers no more than this share of the image.", most=1)

    def run(self, problem: Problem) -> None:
        share = None if self.steps is None else self.steps // self.rounds
        refit_steps = _REFIT_STEPS if share is None else min(_REFIT_STEPS, share // (5 * len(_FAINT)))
        for done in range(self.rounds if share != 0 else 0):
            rows = (problem.ledger.cost > self.enough * problem.images[0, 0].numel()).nonzero()[:, 0]
            if len(rows) == 0:
                break
            atos = AtosLinf(
                expected_change=min(self.expected_change * 2**done, 1),
                loss_weight=self.loss_weight * self.weight_growth**done,
                weight_growth=2.0, retries=6 if done == self.rounds - 1 else 0,
                step_size=0.3, stages=12, iterations=30, sigma_decay=0.75,
                steps=share and share - refit_steps * len(_FAINT),
            )  # fmt: skip
            with problem.only(rows) as part:
                before = part.ledger.cost
                atos.run(part)
                _trim(part, part.ledger.cost < before, refit_steps)


def _trim(problem: Problem, active: Tensor, steps: int) -> None:
    """ATOS leaves a faint fringe round what matters. Cut it off, for as long as the rest can make up for it."""
    for faint in _FAINT:
        best = problem.ledger.best
        amplitude = avg_pool2d(best.square().sum(1, keepdim=True), 3, 1, 1, count_include_pad=False).sqrt()
        kept = (amplitude > faint * per_image(amplitude.amax((1, 2, 3)))) & (best != 0).any(1, keepdim=True)
        state = _Refit(best * kept, kept * per_image(best.abs().amax((1, 2, 3))), problem.each(False))
        active = repeat(_refit, problem, state, steps * active, _is_fooled).fooled


def _refit(problem: Problem, state: _Refit) -> None:
    rounded = problem.rounded(state.delta)
    logits, gradient = problem.gradient(rounded, problem.goal.margin)
    state.fooled = state.fooled | problem.record(rounded, logits)
    gradient = gradient * (state.reach > 0)
    direction = gradient / per_image(gradient.abs().amax((1, 2, 3))).clamp(min=1e-30)
    state.delta = problem.clip(torch.clamp(state.delta - 0.3 * state.reach * direction, -state.reach, state.reach))


def _is_fooled(problem: Problem, state: _Refit) -> Tensor:
    return state.fooled
