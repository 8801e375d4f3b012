"""The local search on scores. A move is kept if the margin falls, and the change stays just below the best size."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pinprick.core.problem import Problem
from pinprick.methods.auto.local.pool import MOST_NEWCOMERS, Pool, Units
from pinprick.methods.auto.local.scout import Scout

_USUAL_SIZE = 30  # Until it has been measured, an empty change expects to need about this many units.
_ADAPTATION = 0.05  # The rate of the running estimates of a newcomer's mean worth and its spread.
_NOTABLE = 1.0  # Only a newcomer that is far better than usual displaces a unit, so only such a one is rewarded.


@dataclass
class ScorePool(Pool):
    gap: Tensor  # The clean image's shortfall.
    shortfall: Tensor  # That of the present change.
    level: Tensor  # What the search lowers: the shortfall, or a direction's. It is infinite until it is measured.
    direction: Tensor  # (N, K): one of the goal's directions, or zeros.
    due: Tensor  # The share of the gap that should be closed by now. A change that lags behind it grows.
    pace: Tensor  # What one query adds to `due`.

    @classmethod
    def start(cls, problem: Problem, delta: Tensor, rise: float = 1, direction: Tensor | None = None) -> "ScorePool":
        """Begin from `delta`. A change that is too small grows so as to reach the goal in about `rise` queries."""
        size, gap = problem.structure.size(delta), problem.shortfall(problem.clean_logits)
        # The offset keeps the scale of worth from vanishing for an image that already lies at the decision boundary.
        worth = (gap.clamp(min=0) + 0.1 * problem.scale) / torch.where(size > 0, size, _USUAL_SIZE)
        return cls(
            Units.of(problem, delta, worth), Scout.of(problem), typical=0.3 * worth, spread=worth,
            stride=(size / 10).clamp(1, MOST_NEWCOMERS), gap=gap, shortfall=problem.each(math.inf),
            level=problem.each(math.inf), due=problem.each(0.0), pace=problem.each(1 / max(rise, 1)),
            direction=torch.zeros_like(problem.clean_logits) if direction is None else direction,
        )  # fmt: skip

    def remeasure(self) -> None:
        """Spend the next query on the present change, as is needed after a move to another form of the model."""
        self.level = torch.full_like(self.level, math.inf)

    @staticmethod
    def step(problem: Problem, pool: "ScorePool") -> None:
        size, measured, luck = pool.size, pool.level < math.inf, torch.rand(2, len(problem), device=pool.gap.device)
        room = (problem.ledger.cost - 1).clamp(1, min(pool.capacity, problem.wanted_size or pool.capacity))
        lag = pool.due - (1 - pool.shortfall / pool.gap).nan_to_num(0, 0, 0)
        # Swaps make the change better and not just larger, so they get up to half of the queries while it lags.
        growing, shrinking = (size < room) & ((size == 0) | ((lag > 0) & (luck[0] < lag.clamp(min=0.5)))), size > room
        swaps, growth = pool.swap_size(), (lag * size / 4).ceil().clamp(1, MOST_NEWCOMERS).minimum(room - size)
        adds = torch.where(growing, growth, swaps) * (measured & ~shrinking)
        drops = torch.where(shrinking, ((size - room) / 4).ceil(), swaps) * (measured & ~growing)
        move = pool.propose(problem, pool.drawn_worth(), drops, adds)

        delta = move.units.change(problem)
        logits = problem.logits(delta)
        fooled, shortfall = problem.record(delta, logits), problem.ledger.latest + problem.safety
        level = torch.where(
            pool.direction.any(1) & (shortfall < math.inf), -(pool.direction * logits).sum(1), shortfall
        )
        gain = (pool.level - level).nan_to_num(0, 0, 0)

        # Units that must go may cost as much as the next in line would. The random part ends a run of refusals.
        following = move.units.worth.masked_fill(move.units.strength == 0, math.inf).amin(1).nan_to_num(0, 0)
        price = (drops * following.clamp(min=0) + pool.spread * luck[1]) * shrinking
        accepted = ((gain + price >= 0) & (level < math.inf)) | fooled
        error = (gain - move.expected) * measured
        newcomer = pool.learn(move, error / move.variance, measured / move.variance, accepted, _NOTABLE)

        # A normal variable's mean distance from its mean is four fifths of its standard deviation.
        rate, misfit = _ADAPTATION * (move.adds > 0), 1.25 * (error.abs() / move.variance.sqrt()).clamp(max=4)
        pool.typical = pool.typical.lerp(newcomer, rate)
        pool.spread = pool.spread.lerp(pool.spread * misfit, rate).maximum(1e-4 * problem.scale)
        pool.level = torch.where(accepted, level, pool.level)
        pool.shortfall = torch.where(accepted, shortfall, pool.shortfall)
        pool.due = (pool.due + pool.pace).clamp(max=1.2)
