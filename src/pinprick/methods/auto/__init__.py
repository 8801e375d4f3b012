"""`auto`, Pinprick's own method. docs/auto.md explains each part and measures what it is worth."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from pinprick.core.diagnostics import mostly_blind
from pinprick.core.method import Method, Support
from pinprick.core.problem import Problem
from pinprick.core.rows import per_image
from pinprick.core.structure import Structure
from pinprick.methods.auto import descent, polish, regions, rivals, swaps
from pinprick.methods.auto.tune import T


@dataclass(frozen=True, kw_only=True)
class Auto(Method):
    name: ClassVar[str] = "auto"
    summary: ClassVar[str] = "The smallest change, with nothing to tune."
    supports: ClassVar[Support] = Support(
        (Structure.PIXEL, Structure.ELEMENT, Structure.REGION), scores_only=True, prefers_gradients=True
    )
    usual_steps: ClassVar[int] = 300

    def run(self, problem: Problem) -> None:
        steps = self.steps or self.usual_steps
        allowance = steps - problem.overhead
        if allowance < 2:
            return
        ending = 0 if problem.limits.budget is not None else min(0.03 * steps, 10)
        blind = problem.each(True)
        if problem.engine.differentiable:
            self._with_gradients(problem, steps, allowance - ending)
            blind = mostly_blind(problem.ledger)
        if blind.any():
            with problem.only(blind.nonzero()[:, 0]) as part:
                total = allowance - ending if self.steps else 2000
                swaps.swap(part, part.ledger.best, part.movable.float(), torch.full_like(part.images, 0.5), total)
        polish.polish(problem, allowance if self.steps else problem.ledger.spent + 1000, True)

    def _with_gradients(self, problem: Problem, steps: int, allowance: float) -> None:
        near = rivals.look(problem, min(max(steps // T.sweep, 1), 9))
        if problem.structure is not Structure.REGION:
            problem.attempt(rivals.linear_optimum(problem, near))
            problem.confirm()
        until = problem.each(allowance * (1 - (T.swaps if steps >= T.rounds_from else 0)))
        available = float(until[0] - problem.ledger.spent.max())

        def first_count() -> Tensor:
            count = torch.where(problem.found, problem.structure.count(problem.ledger.best) - 1, T.k0 * near.distances[:, 0].ceil())
            return count.clamp(1, min(problem.limits.budget or math.inf, problem.movable[0].numel()))

        champion = descent.start(problem, near.slope, first_count(), None)
        if steps >= T.rounds_from:
            rounds = max(2, min(T.most_rounds, round((T.explore * available / T.short) ** T.power)))
            length = problem.each(int(T.explore * available / rounds))
            champion = descent.descend(problem, champion, length, until)
            for turn in range(1, rounds):
                favourite = None if problem.goal.targeted else near.classes[:, (turn - 1) % near.classes.shape[1]]
                rival = descent.start(problem, near.slope, first_count(), favourite)
                rival.score = rival.score * (T.rnoise * torch.randn_like(rival.score)).exp()
                rival = descent.descend(problem, rival, length, until)
                wins = (rival.smallest < champion.smallest) | (rival.nearest < champion.nearest)
                rows = wins.nonzero()[:, 0]
                champion.put(rows, rival.take(rows))
            champion.progress = problem.each(T.final_heat)
            champion.favour = champion.favour * 0
        champion = descent.descend(problem, champion, (until - problem.ledger.spent).floor(), until)
        rows = (~mostly_blind(problem.ledger)).nonzero()[:, 0]
        if steps >= T.rounds_from and T.swaps and len(rows):
            with problem.only(rows) as part:
                c = champion.take(rows)
                promise = (c.score + T.learn * c.surprise).clamp(min=0)
                appeal = (promise / promise.amax((1, 2, 3), keepdim=True).clamp(min=1e-30)) ** T.sharp + 1e-12
                swaps.swap(part, part.rounded(c.value * c.anchor), appeal, 0.5 + (0.5 - T.flip) * c.value.sign(), allowance)
