"""The change of a local search as a short list of units, each with an estimate of its worth.

A unit's worth is how far it lowers the margin. Each answer corrects the estimates of the units that the query moved,
as in a Kalman filter whose variables are taken to be independent. A list keeps a query's cost apart from the image's
size.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from pinprick.core.problem import Problem
from pinprick.core.rows import Rows
from pinprick.methods.auto.local.scout import CANDIDATES, Candidates, Scout, values_at
from pinprick.ops.selection import picked

MOST_UNITS = 4096
MOST_NEWCOMERS = 16  # One query adds at most this many units. The last so many slots are kept free for them.

_FAINTEST = 0.02  # A unit that is dimmed below this share of its value is gone.
_INTERACTION = 0.1  # For each unit that moves, this share of a newcomer's variance is left unexplained.
_DRIFT = 0.2  # Every unit's variance grows by this share of a newcomer's while all the others are replaced once.
_ACCEPTED_SHARE = 0.25  # The number of units in a swap adapts so that about this share of the swaps is kept.


@dataclass
class Units(Rows):
    """Every tensor has one column for each slot. A slot whose strength is 0 is empty."""

    place: Tensor  # The unit's flat index.
    value: Tensor  # (N, S, W): the change to each of its values.
    strength: Tensor  # The share of that change which is applied.
    worth: Tensor
    variance: Tensor

    @classmethod
    def of(cls, problem: Problem, delta: Tensor, worth: Tensor) -> "Units":
        members = problem.structure.changed(delta).flatten(1)
        strength, place = members.float().topk(max(int(members.sum(1).max()), 1))
        worth = worth[:, None].expand_as(strength)
        return cls(place, values_at(problem, delta, place), strength, worth, worth**2)

    def at(self, slots: Tensor) -> Self:
        return self.map(lambda each: picked(each, slots))

    def change(self, problem: Problem) -> Tensor:
        values = (self.value * self.strength[..., None]).mT
        blank = problem.images.new_zeros(problem.images.shape).view(len(problem), values.shape[1], -1)
        return blank.scatter_add_(2, self.place[:, None].expand_as(values), values).view_as(problem.images)


class Move(NamedTuple):
    """One query's proposal. Its units are sorted from the first to leave, and the newcomers come last."""

    units: Units
    before: Tensor  # The strength of each of those slots without the move.
    removed: Tensor  # The strength that each loses.
    newcomers: Candidates
    added: Tensor  # Which of the newcomers are applied.
    adds: Tensor  # Their number.
    expected: Tensor  # The mean and the variance of the fall in the margin.
    variance: Tensor


@dataclass
class Pool(Rows, ABC):
    units: Units
    scout: Scout
    typical: Tensor  # The mean and the standard deviation of a newcomer's worth.
    spread: Tensor
    stride: Tensor  # The mean number of units in a swap.

    @staticmethod
    @abstractmethod
    def step(problem: Problem, pool: Any) -> None:
        """Ask the model once."""

    @property
    def size(self) -> Tensor:
        return (self.units.strength > 0).sum(1)

    @property
    def capacity(self) -> int:
        return self.units.strength.shape[1] - MOST_NEWCOMERS

    def with_room(self, capacity: int) -> Self:
        """The same pool with room for so many units, which must be at least as many as it has."""
        if capacity == self.capacity:
            return self
        strength, slots = pad(self.units.strength, (0, capacity + MOST_NEWCOMERS)).topk(capacity + MOST_NEWCOMERS)
        return replace(self, units=replace(self.units.at(slots * (strength > 0)), strength=strength))

    def swap_size(self) -> Tensor:
        drawn = (2 * (self.stride - 1) * torch.rand_like(self.stride)).round() + 1
        return drawn.clamp(max=MOST_NEWCOMERS).minimum(self.size.clamp(min=1))

    def drawn_worth(self) -> Tensor:
        """A draw from each unit's estimate, so that a unit whose worth is uncertain is sometimes tried without."""
        return self.units.worth.addcmul(self.units.variance.sqrt(), torch.randn_like(self.units.worth))

    def propose(self, problem: Problem, rank: Tensor, drops: Tensor, adds: Tensor) -> Move:
        """Take away a total strength of `drops` from the units of lowest rank, and add the best `adds` newcomers."""
        size, capacity = self.size, self.capacity
        old = self.units.at(rank.masked_fill(self.units.strength == 0, math.inf).argsort(dim=1, stable=True))
        kept = (old.strength.cumsum(1) - drops[:, None]).minimum(old.strength)
        kept = kept * (kept > _FAINTEST)

        # The square root favours the stronger units as parents.
        parents = (torch.rand(len(size), CANDIDATES, device=size.device).sqrt() * size[:, None]).long()
        candidates = self.scout.draw(problem, picked(old.place, parents), picked(old.value, parents), size > 0)
        place, value = candidates.place, candidates.value
        occupied = (place[:, :, None] == old.place.masked_fill(kept == 0, -1)[:, None]).any(2)
        repeated = (place[:, :, None] == place[:, None]).tril(-1).any(2) & (adds > 1)[:, None]
        returning = (place == old.place[:, :1]) & (value == old.value[:, :1]).all(2) & (size > 0)[:, None]
        newcomers, usable = self.scout.best(candidates, occupied | repeated | returning, MOST_NEWCOMERS)
        added = usable & (torch.arange(MOST_NEWCOMERS, device=size.device) < adds[:, None])

        def joined(members: Tensor, new: Tensor) -> Tensor:
            return torch.cat([members[:, :capacity], new], 1)

        place, value = joined(old.place, newcomers.place), joined(old.value, newcomers.value)
        units = Units(place, value, joined(kept, added.float()), old.worth, old.variance)
        removed, adds = old.strength - kept, added.sum(1)
        expected = adds * self.typical - (removed * old.worth).sum(1)
        unexplained = _INTERACTION * (adds + drops).clamp(min=1e-3)
        variance = (removed**2 * old.variance).sum(1) + self.spread**2 * (adds + unexplained) + 1e-30
        return Move(units, old.strength, removed, newcomers, added, adds, expected, variance)

    def learn(self, move: Move, error: Tensor, precision: Tensor, accepted: Tensor, notable: float) -> Tensor:
        """Update the estimates, keep the move where it is `accepted`, and return the newcomers' mean worth.

        An estimate moves by its variance times `error`, and its variance falls by its square times `precision`. The
        scout is rewarded for what the newcomers gave beyond `notable` standard deviations.
        """
        units, prior, capacity = move.units, self.spread**2, self.capacity
        worth = units.worth - move.removed * units.variance * error[:, None]
        variance = units.variance * (1 - move.removed**2 * units.variance * precision[:, None])
        moved = (move.adds + move.removed.sum(1)) / self.size.clamp(min=1)
        variance = variance + (_DRIFT * prior * moved * accepted)[:, None]
        new_worth = self.typical + error * prior
        worth[:, capacity:], variance[:, capacity:] = new_worth[:, None], (prior * (1 - precision * prior))[:, None]
        strength = torch.where(accepted[:, None], units.strength, move.before)
        self.units = Units(units.place, units.value, strength, worth, variance)

        surprise = error * self.spread * move.adds.sqrt()
        self.scout.learn(move.newcomers, move.added, (surprise - notable).clamp(0, 3))
        swapped = (move.adds > 0) & (move.removed.sum(1) > 0)
        self.stride = (self.stride * (0.4 * (accepted.float() - _ACCEPTED_SHARE) * swapped).exp()).clamp(
            1, MOST_NEWCOMERS
        )
        return new_worth
