"""Which units a local search tries next. That is learnt from every query, for each image by itself.

A query draws a few dozen candidates: anywhere, near a unit of the present change (their parent), or where a gradient
points. A Bayesian linear model of their traits says how promising each is, and the best under one draw from that model
are tried (Thompson sampling). The gradient's opinion is one trait among others, so a misleading one is soon ignored.
"""

import math
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from pinprick.core.problem import Problem
from pinprick.core.rows import Rows, per_image
from pinprick.core.structure import Structure
from pinprick.methods.auto.rivals import extreme
from pinprick.ops.selection import picked

CANDIDATES = 48
_SHORTLIST = 256  # A gradient's candidates come from this many units of highest gain.
_COLOURS = 8
_GRIDS = (3, 8, 24)  # A place is a cell in each of these grids, so what is learnt spreads from coarse to fine.
_PHASE = 4  # Strided layers weigh a pixel by its position modulo a small number.
_ORIGINS = 8  # Two origins draw anywhere, five ever further from the parent, and the last from the shortlist.

# Each trait that is a category has this many weights, with this prior variance. In order, they are the origin (twice,
# for with and without the parent's colour), the colour, the cells, the colour in each coarsest cell, and the phase.
_CATEGORIES = (
    (2 * _ORIGINS, 0.03), (_COLOURS, 0.03), *((side**2, 0.02) for side in _GRIDS), (_COLOURS * _GRIDS[0] ** 2, 0.01),
    (_PHASE**2, 0.01),
)  # fmt: skip
_OFFSETS = (0, *accumulate(count for count, _ in _CATEGORIES))
# These are the prior means for the traits that are amounts: contrast, distance from the centre and first-order gain.
_SLOPES, _SLOPE_VARIANCE = (0.7, -0.1, 0.3), 0.05
_FORGETTING = 0.002  # Each query moves the variances back towards the prior by this share.
_MARKS = 8191  # Candidates that were tried alone are remembered in a hash table of this size.
_REPEAT_PENALTY, _REPEAT_DECAY = 0.6, 0.998


class Candidates(NamedTuple):
    place: Tensor  # (N, M)
    value: Tensor  # (N, M, W): a corner of the unit's box.
    categories: Tensor  # (N, M, J): the positions of its weights.
    amounts: Tensor  # (N, M, 3)
    mark: Tensor


@dataclass
class Scout(Rows):
    movable: Tensor  # The running count of the units that can change.
    radii: Tensor  # For each origin, how far from the parent it draws, or 0 if it has none.
    slope: Tensor  # The latest gradient, scaled so that the best gains are about 1.
    shortlist: Tensor
    mean: Tensor  # The estimate of each trait's weight.
    variance: Tensor
    prior: Tensor
    tried: Tensor
    usual_reward: Tensor
    guided: bool = False

    @classmethod
    def of(cls, problem: Problem) -> "Scout":
        def for_each(values: list[float]) -> Tensor:
            return problem.images.new_tensor(values).repeat(len(problem), 1)

        far, movable = math.sqrt(problem.images.shape[2:].numel()) / 10, problem.movable.flatten(1).cumsum(1)
        prior = for_each([each for count, each in _CATEGORIES for _ in range(count)] + [_SLOPE_VARIANCE] * len(_SLOPES))
        return cls(
            movable, for_each([0, 0, 0.8, 1.3, 2.5, math.sqrt(2.5 * far), far, 0]), torch.zeros_like(problem.images),
            torch.zeros_like(movable[:, :_SHORTLIST]), for_each([0] * _OFFSETS[-1] + [*_SLOPES]), prior.clone(), prior,
            problem.images.new_zeros(len(problem), _MARKS), problem.each(0.2),
        )  # fmt: skip

    def follow(self, problem: Problem, slope: Tensor) -> None:
        gains = problem.structure.total(slope * extreme(problem, slope)).flatten(1)
        best, self.shortlist = gains.topk(self.shortlist.shape[1])
        self.slope = slope / per_image(best[:, : max(best.shape[1] // 8, 1)].mean(1).clamp(min=1e-30))

    def draw(self, problem: Problem, parents: Tensor, parent_values: Tensor, has_parents: Tensor) -> Candidates:
        height, width = problem.images.shape[2:]
        luck = torch.rand(2, *parents.shape, device=parents.device)
        origin = torch.arange(CANDIDATES, device=parents.device) % (_ORIGINS if self.guided else _ORIGINS - 1)
        listed = origin == _ORIGINS - 1
        origin = origin * (has_parents[:, None] | listed)
        radius, inherits = self.radii.gather(1, origin), (luck[0] < 0.5) & has_parents[:, None] & ~listed

        anywhere = torch.searchsorted(self.movable, (luck[1] * self.movable[:, -1:]).long(), right=True)
        anywhere = anywhere.clamp(max=self.movable.shape[1] - 1)
        from_list = self.shortlist.gather(1, (luck[1] ** 2 * (self.shortlist.shape[1] - 1)).round().long())
        down, across = (torch.randn(2, *parents.shape, device=parents.device) * radius).round().long()
        row, column = (
            (parents // width % height + down).clamp(0, height - 1),
            (parents % width + across).clamp(0, width - 1),
        )
        channel = torch.where(inherits, parents, anywhere) // (height * width)  # It is 0 where the units are pixels.
        near = (channel * height + row) * width + column
        place = torch.where(radius > 0, near, torch.where(listed, from_list, anywhere))
        channel, row, column = place // (height * width), place // width % height, place % width

        low, high, slope = (values_at(problem, each, place) for each in (problem.low, problem.high, self.slope))
        up = torch.rand_like(high) * (high - low) < high  # The further end of a value's range is the likelier.
        up = torch.where(inherits[..., None], parent_values > 0, torch.where(listed[:, None], slope > 0, up))
        value = torch.where(up, high, low)

        colour = ((up * 2 ** (torch.arange(up.shape[2], device=up.device) % 3)).sum(2) + 2 * channel) % _COLOURS
        cells = [row * side // height * side + column * side // width for side in _GRIDS]
        phase = row % _PHASE * _PHASE + column % _PHASE
        categories = (2 * origin + inherits, colour, *cells, cells[0] * _COLOURS + colour, phase)
        amounts = (
            value.abs().mean(2) / problem.threat.max_change - 0.6,
            (2 * row / height - 1) ** 2 + (2 * column / width - 1) ** 2 - 0.5,
            (slope * value).sum(2).clamp(-1.5, 1.5),
        )
        weights = torch.stack([each + offset for each, offset in zip(categories, _OFFSETS, strict=False)], 2)
        return Candidates(place, value, weights, torch.stack(amounts, 2), (place * _COLOURS + colour) % _MARKS)

    def best(self, candidates: Candidates, ruled_out: Tensor, count: int) -> tuple[Candidates, Tensor]:
        """The most promising candidates, from the best down, and which of them can be used."""
        weights = self.mean.addcmul(self.variance.sqrt(), torch.randn_like(self.mean))
        promise = weights.gather(1, candidates.categories.flatten(1)).view_as(candidates.categories).sum(2)
        promise = promise + (candidates.amounts * weights[:, None, _OFFSETS[-1] :]).sum(2)
        promise = promise - _REPEAT_PENALTY * self.tried.gather(1, candidates.mark)
        promise, order = promise.masked_fill(ruled_out | (candidates.value == 0).all(2), -math.inf).topk(count)
        return Candidates(*(picked(each, order) for each in candidates)), promise > -math.inf

    def learn(self, candidates: Candidates, added: Tensor, reward: Tensor) -> None:
        """Credit the traits of the `added` candidates with the reward, by a Kalman update."""
        shares, count = added.float()[..., None], added.sum(1, keepdim=True)
        categories, ones = candidates.categories.flatten(1), shares.expand_as(candidates.categories).flatten(1)
        traits = torch.zeros_like(self.mean).scatter_add_(1, categories, ones)
        traits[:, _OFFSETS[-1] :] = (candidates.amounts * shares).sum(1)
        traits = traits / count.clamp(min=1).sqrt()
        covariance = traits * self.variance
        total = (traits * covariance).sum(1, keepdim=True) + 1
        # Rewards grow rarer as the change improves, so each is taken relative to the recent ones.
        relative = (reward - self.usual_reward) / (1.5 * self.usual_reward + 0.1)
        self.mean = self.mean.addcmul(
            covariance, (relative[:, None] - (traits * self.mean).sum(1, keepdim=True)) / total
        )
        self.variance = (self.variance - covariance**2 / total).lerp(self.prior, _FORGETTING)
        self.usual_reward = self.usual_reward.lerp(reward, 0.02 * (count[:, 0] > 0))
        self.tried = (self.tried * _REPEAT_DECAY).scatter_add_(1, candidates.mark[:, :1], (count == 1).float())


def values_at(problem: Problem, values: Tensor, place: Tensor) -> Tensor:
    """The (N, M, W) values of the units with these flat indices (N, M). A pixel has W = C values, an element one."""
    table = values.reshape(len(values), 1 if problem.structure is Structure.ELEMENT else values.shape[1], -1)
    return table.gather(2, place[:, None].expand(-1, table.shape[1], -1)).mT
