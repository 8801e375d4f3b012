"""The heart of `auto`: apply the k most promising units, learn from the gradient there, and keep k at the edge."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pinprick.core.diagnostics import mostly_blind
from pinprick.core.loop import repeat
from pinprick.core.problem import Problem
from pinprick.core.rows import Rows, per_image
from pinprick.core.structure import Structure
from pinprick.methods.auto import regions
from pinprick.methods.auto.recipe import Recipe
from pinprick.methods.auto.rivals import extreme
from pinprick.ops.selection import largest

_TEMPERATURE = 0.08  # Of the softmax that weighs the wrong classes, as a share of the logits' scale.
_FINAL_HEAT = 0.2
_GROWTH = 1.3  # Of k, until the first success.
_SURPRISE_RATE = 0.3


@dataclass
class Descent(Rows):
    recipe: Recipe
    value: Tensor  # The change that each value takes when its unit is applied.
    score: Tensor  # Each unit's running first-order gain.
    idle_gain: Tensor  # The same, from the steps in which the unit was not applied.
    surprise: Tensor  # How much more than that it gained when it was.
    anchor: Tensor  # 1 at the units of the last success, or of the nearest miss since.
    miss: Tensor  # The change there.
    count: Tensor  # k
    favour: Tensor  # (N, K), added to the logits when the wrong classes are weighed. It fades.
    progress: Tensor  # From 0 to 1.
    pace: Tensor
    age: Tensor  # The gradients seen so far.
    gap: Tensor  # The clean image's shortfall.
    smallest: Tensor  # The cost of this descent's best success.
    nearest: Tensor  # The least shortfall since its last one.
    most: int = 0  # A bound on k, which spares a GPU the full sort.

    def promise(self, problem: Problem) -> Tensor:
        return self.score.add(self.surprise, alpha=self.recipe.surprise * problem.limits.max_change)

    def heat(self, steps: Tensor) -> None:
        """Plan to cool from hot to cold in so many steps for each image."""
        self.progress, self.pace = (steps < 1).float(), 1 / steps.clamp(min=1)


def start(problem: Problem, recipe: Recipe, slope: Tensor, count: Tensor, favourite: Tensor | None = None) -> Descent:
    favour = torch.zeros_like(problem.clean_logits)
    if favourite is not None:
        favour = favour.scatter(1, favourite[:, None], problem.scale[:, None])
    value = extreme(problem, slope)
    score = problem.structure.total(_direction(slope) * value)
    nothing, never = torch.zeros_like(score), problem.each(math.inf)
    return Descent(
        recipe, value, score, idle_gain=score, surprise=nothing, anchor=nothing, miss=torch.zeros_like(value),
        count=_allowed(problem, count), favour=favour, progress=problem.each(0.0), pace=problem.each(0.0),
        age=problem.each(1.0), gap=problem.shortfall(problem.clean_logits), smallest=never, nearest=never,
    )  # fmt: skip


def descend(problem: Problem, state: Descent, allowance: float) -> Descent:
    """Go on until the descent is cold, or the allowance is spent."""
    while True:
        state.most = 8 ** max(3, math.ceil(math.log(2 * float(state.count.max()), 8)))
        left = ((1 - state.progress) / state.pace).round().long()
        state = repeat(_step, problem, state, left, _stopped, allowance=allowance)
        if state.count.max() <= state.most:
            return state


def _stopped(problem: Problem, state: Descent) -> Tensor:
    blind = mostly_blind(problem.ledger) & (problem.ledger.backwards > 2)
    return blind | (problem.ledger.cost <= 1) | (state.count > state.most)


def _step(problem: Problem, state: Descent) -> None:
    recipe, structure, progress = state.recipe, problem.structure, state.progress
    heat = (1 + _FINAL_HEAT) / 2 + (1 - _FINAL_HEAT) / 2 * torch.cos(math.pi * progress)
    # Many units work as a team, which a swap on first-order evidence breaks: the larger k, the firmer the grip.
    grip = (state.count / 5).clamp(min=1).sqrt() * progress * problem.limits.max_change

    priority = state.promise(problem)
    priority = priority.addcmul(priority.abs() * state.anchor, per_image(grip), value=recipe.anchor)
    if structure is Structure.REGION:
        priority = torch.where(structure.changed(state.value), regions.gathered(priority, state.anchor, progress), -1)
    applied = largest(priority, state.count.floor(), state.most).float()
    delta = problem.rounded(state.value * applied)

    logits, pull = problem.linearise(delta)
    _take_stock(problem, state, delta, logits, applied, recipe.shrink * heat**2)
    slope = _direction(pull(_class_weights(problem, state, logits)))

    # The slope at an applied unit was taken at its own value, so that value can trust it further.
    # A stride too near the box's width would never settle, and a hard image would pass for a robust one.
    reach = problem.limits.max_change
    stride = (recipe.value_rate * math.sqrt(reach) * (1 + 2 * applied)).clamp(max=0.7 * reach) * per_image(heat)
    state.value = problem.clip(state.value.addcmul(slope.sign(), stride))
    gain = structure.total(slope * state.value)
    excess = gain - state.idle_gain
    state.surprise = state.surprise.lerp(excess, _SURPRISE_RATE * applied)
    state.age = state.age + 1
    rate = per_image((1 / state.age).clamp(min=recipe.score_rate))  # A plain mean at first.
    state.idle_gain = state.idle_gain.addcmul(excess.addcmul(excess, applied, value=-1), rate)
    loyalty = recipe.loyalty[0] * problem.limits.max_change * (1 - progress) + recipe.loyalty[1] * grip
    score = state.score.lerp(gain.addcmul(gain * applied, per_image(loyalty)), rate)
    jitter = torch.empty_like(score).uniform_(-math.sqrt(3), math.sqrt(3))
    state.score = score.addcmul(score * jitter, per_image(heat), value=recipe.noise)
    state.progress = (progress + state.pace).clamp(max=1)


def _take_stock(problem: Problem, state: Descent, delta: Tensor, logits: Tensor, applied: Tensor, fall: Tensor) -> None:
    """Record the candidate. After a success k falls; after a miss it creeps up, but stays below the best so far."""
    size = problem.structure.size(delta).float()
    cost = regions.cost(delta) if problem.structure is Structure.REGION else size
    margin = problem.margin(logits)
    fooled, shortfall = problem.offer(delta, margin, cost), margin + problem.safety
    state.smallest = torch.where(fooled, torch.minimum(state.smallest, cost), state.smallest)
    nearer = per_image(shortfall < state.nearest)
    state.anchor, state.miss = torch.where(nearer, applied, state.anchor), torch.where(nearer, delta, state.miss)
    state.nearest = torch.where(fooled, math.inf, torch.minimum(state.nearest, shortfall))

    overshoot = (shortfall / (shortfall - state.gap)).nan_to_num(0).clamp(0, 0.5)
    haste = state.recipe.haste
    growth = _GROWTH + haste * (shortfall / state.gap).nan_to_num(0).clamp(0, 1) if haste else _GROWTH
    rise = torch.where(problem.found, 1 + fall / 4, growth)
    count = state.count * torch.where(fooled, 1 - torch.maximum(fall, overshoot), rise)
    ceiling = problem.ledger.cost if cost is size else (problem.ledger.cost * (size / cost).nan_to_num(1)).ceil()
    state.count = _allowed(problem, torch.minimum(count, ceiling - 1))


def _allowed(problem: Problem, count: Tensor) -> Tensor:
    channels, height, width = problem.images.shape[1:]
    units = height * width * (channels if problem.structure is Structure.ELEMENT else 1)
    return count.clamp(1, min(problem.limits.budget or units, units))


def _class_weights(problem: Problem, state: Descent, logits: Tensor) -> Tensor:
    """The gradient, for the logits, of minus a soft margin."""
    goal = problem.goal
    others = goal.others(logits).addcmul(state.favour, 1 - state.progress[:, None])
    weights = (others / (_TEMPERATURE * problem.scale[:, None])).softmax(1).scatter(1, goal.classes[:, None], -1.0)
    return -weights if goal.targeted else weights


def _direction(slope: Tensor) -> Tensor:
    length: Tensor = torch.linalg.vector_norm(slope, dim=(1, 2, 3), keepdim=True)
    return slope / length.clamp(min=1e-18)
