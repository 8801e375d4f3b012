"""The local search on bare labels. The change always fools the model, and a move is kept if it still does.

An answer says only whether the margin's slack covered the move. That still corrects the estimates, by the moments of a
truncated normal distribution, as TrueSkill learns from who won (Herbrich, Minka and Graepel, 2006). Worth is scaled so
that the whole change is worth 1.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pinprick.core.problem import Problem
from pinprick.methods.auto.local.pool import MOST_NEWCOMERS, Pool, Units
from pinprick.methods.auto.local.scout import Scout

_DROPPED_SHARE = 0.25  # The number of units in a drop adapts so that about this share of the drops succeeds.
_FEWEST_DROPS, _MOST_DROPS = 0.1, 0.95  # The share of the queries that try a drop lies between these.
_STALLED = 0.05  # Once fewer drops than this succeed, units are dimmed, and so leave a little at a time.
_FIRST_DIMMING = 0.4


@dataclass
class LabelPool(Pool):
    slack: Tensor  # The mean and the variance of how far beyond the boundary the change lies.
    doubt: Tensor
    cut: Tensor  # The mean number of units in a drop.
    drop_rate: Tensor  # The running share of the drops that succeeded.
    dimming: Tensor  # The strength that the next query takes from one unit, or 0.

    @classmethod
    def start(cls, problem: Problem) -> "LabelPool":
        """Begin from the best success."""
        size = problem.structure.size(problem.ledger.best)
        return cls(
            Units.of(problem, problem.ledger.best, 1 / size), Scout.of(problem), typical=1 / size, spread=1 / size,
            stride=(size / 10).clamp(1, MOST_NEWCOMERS), slack=1 / size, doubt=1 / size**2, cut=size / 10,
            drop_rate=problem.each(_DROPPED_SHARE), dimming=problem.each(0.0),
        )  # fmt: skip

    @staticmethod
    def step(problem: Problem, pool: "LabelPool") -> None:
        size, units, luck = pool.size.clamp(min=1), pool.units, torch.rand(3, len(problem), device=pool.cut.device)
        # A single unit's effect does not shrink as the change grows, so in a large change it swamps the mean worth.
        pool.typical, pool.spread = 0.3 / size, (1 / (2 * size)).clamp(min=1 / 50)
        units.worth = units.worth + ((1 - (units.worth * units.strength).sum(1)) / size)[:, None]

        dimming = pool.dimming > 0
        dropping = ~dimming & (luck[0] < (3 * pool.drop_rate).clamp(_FEWEST_DROPS, _MOST_DROPS))
        swapping, swaps = ~dimming & ~dropping, pool.swap_size().minimum(size - 1).clamp(min=1)
        cut = (2 * pool.cut * luck[1]).ceil().clamp(min=1).minimum(size - 0.5)
        drops = torch.where(
            dimming, pool.dimming.minimum(units.strength.masked_fill(units.strength == 0, 1).amin(1)), cut
        )
        # Dimming goes on with the unit that is dim already. Other moves spare it, or its slow progress would be lost.
        rank = torch.where(units.strength < 1, torch.where(dimming, -1e9, 1e9)[:, None], pool.drawn_worth())
        move = pool.propose(problem, rank, torch.where(swapping, swaps, drops), swaps * swapping)

        delta = problem.rounded(move.units.change(problem))
        fooled = problem.record(delta, problem.logits(delta))

        slack, variance, sign = pool.slack + move.expected, pool.doubt + move.variance, 2 * fooled.float() - 1
        expectation = (sign * slack / variance.sqrt()).clamp(-5, 5)
        hazard = (-(expectation**2) / 2 - torch.special.log_ndtr(expectation)).exp() / math.sqrt(2 * math.pi)
        error, precision = sign * hazard / variance.sqrt(), hazard * (hazard + expectation) / variance
        pool.learn(move, error, precision, fooled, notable=0)
        slack, variance = torch.where(fooled, slack, pool.slack), torch.where(fooled, variance, pool.doubt)
        pool.slack, pool.doubt = (slack + error * variance).clamp(min=0), variance * (1 - precision * variance)

        cut = pool.cut * (0.5 * (fooled.float() - _DROPPED_SHARE) * dropping).exp()
        pool.cut = cut.clamp(min=0.5).minimum(size / 4 + 0.5)
        pool.drop_rate = pool.drop_rate.lerp(fooled.float(), 0.07 * dropping)
        # Without dimming, the next swaps would waste whatever slack a good swap has gained.
        first = _FIRST_DIMMING * (0.5 + luck[2]) * (swapping & (pool.drop_rate < _STALLED))
        pool.dimming = torch.where(dimming, 1.5 * pool.dimming, first) * fooled
