"""`auto`, Pinprick's own method. docs/auto.md explains each part and measures what it is worth."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from pinprick.core.diagnostics import mostly_blind
from pinprick.core.method import Method, Support
from pinprick.core.problem import Problem
from pinprick.core.structure import Structure
from pinprick.methods.auto import descent, exchange, rivals, swaps
from pinprick.methods.auto.descent import Descent
from pinprick.methods.auto.polish import polish
from pinprick.methods.auto.recipe import Recipe

_MOST_RIVALS = 9
_START_STEPS = 36  # A descent needs about so many to show its worth, and a third of them if the changes are faint.
_FEWEST_FOR_EXCHANGES = 25
_FEWEST_FOR_BF16 = 100  # A shorter search cannot make up for a success that the user's own model refutes.
# What `steps=None` may add: searching on scores alone is slow, and the polish runs to its end.
_BLIND_STEPS, _POLISH_STEPS = 2000, 1000


@dataclass(frozen=True, kw_only=True)
class Auto(Method):
    name: ClassVar[str] = "auto"
    summary: ClassVar[str] = "The smallest change, with nothing to tune."
    supports: ClassVar[Support] = Support(
        (Structure.PIXEL, Structure.ELEMENT, Structure.REGION), scores_only=True, prefers_gradients=True
    )
    usual_steps: ClassVar[int] = 300
    recipe: ClassVar[Recipe] = Recipe()

    def run(self, problem: Problem) -> None:
        steps = self.steps or self.usual_steps
        allowance = steps - problem.overhead
        if allowance < 2:
            return
        if steps < _FEWEST_FOR_BF16:
            problem = problem.without_bf16()
        searching = allowance - (self.recipe.polish_share * steps if problem.limits.budget is None else 0)
        if problem.engine.differentiable:
            recipe = self.recipe.suited_to(problem.images.shape[2:].numel(), problem.limits.max_change)
            _follow_gradients(problem, recipe, steps, searching)
        blind = mostly_blind(problem.ledger) | (not problem.engine.differentiable)
        if blind.any():
            with problem.only(blind.nonzero()[:, 0]) as part:
                swaps.search(part, searching if self.steps else _BLIND_STEPS)
        polish(problem, allowance if self.steps else problem.ledger.spent + _POLISH_STEPS)


def _follow_gradients(problem: Problem, recipe: Recipe, steps: int, allowance: float) -> None:
    near = rivals.look(problem, min(max(steps // recipe.steps_per_rival, 1), _MOST_RIVALS))
    if problem.structure is not Structure.REGION:
        rivals.try_linear_optimum(problem, near, allowance)

    exchanging = steps >= _FEWEST_FOR_EXCHANGES and exchange.applies(problem)
    descending = allowance * (1 - recipe.exchange_share * exchanging)
    champion = _best_start(problem, recipe, near, descending)
    champion.heat((allowance - problem.ledger.spent).floor())
    champion = descent.descend(problem, champion, descending)
    if exchanging:
        rows = exchange.worthwhile(problem, allowance).nonzero()[:, 0]
        if len(rows):
            with problem.only(rows) as part:
                exchange.search(part, champion.take(rows), allowance)
        descent.descend(problem, champion, allowance)  # The others cool to the end.


def _best_start(problem: Problem, recipe: Recipe, near: rivals.Rivals, allowance: float) -> Descent:
    """Short descents, each but the first drawn to one wrong class. Returns the one that got furthest."""

    def start(favourite: torch.Tensor | None) -> Descent:
        below_best = problem.structure.size(problem.ledger.best) - 1
        # Faint changes are best pared down from well above the linear estimate.
        guess = (4 - 2 * problem.limits.max_change) * near.distances[:, 0].ceil()
        count = torch.where(problem.found, below_best, guess)
        return descent.start(problem, recipe, near.slope, count, favourite)

    champion, steps = start(None), recipe.restart_share * allowance
    # With more steps the descents grow in both number and length.
    needed = _START_STEPS * (1 + 2 * problem.limits.max_change) / 3
    starts = min(round((steps / needed) ** 0.7), _MOST_RIVALS)
    if starts < 2:
        return champion
    length = problem.each(steps // starts)
    champion.heat(length)
    champion = descent.descend(problem, champion, allowance)
    for turn in range(1, starts):
        challenger = start(None if problem.goal.targeted else near.classes[:, turn % near.classes.shape[1]])
        # A change of more units than a descent has steps cannot be rebuilt in one, unless it is near linear.
        challenger.heat(length * (challenger.count * problem.limits.max_change <= length))
        challenger = descent.descend(problem, challenger, allowance)
        wins = (challenger.smallest < champion.smallest) | (challenger.nearest < champion.nearest)
        rows = wins.nonzero()[:, 0]
        champion.put(rows, challenger.take(rows))
    champion.favour = torch.zeros_like(champion.favour)
    return champion
