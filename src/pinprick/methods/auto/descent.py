"""The heart of `auto`: apply the k most promising units, learn from the gradient there, and move k to the edge."""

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
from pinprick.methods.auto.rivals import extreme
from pinprick.methods.auto.tune import T
from pinprick.ops.losses import logit_scale
from pinprick.ops.selection import largest


@dataclass
class Descent(Rows):
    value: Tensor  # The change that each value would take if its unit were applied.
    score: Tensor  # Each unit's running first-order gain.
    idle_gain: Tensor  # The same, from the steps in which it was not applied.
    surprise: Tensor  # How much more than that it gained when it was.
    anchor: Tensor  # 1 at the units of the nearest miss since the last success, or of that success.
    count: Tensor  # k
    favour: Tensor  # (N, K) added to the logits when rivals are weighed.
    temperature: Tensor
    progress: Tensor  # From 0 to 1.
    pace: Tensor
    smallest: Tensor  # The cost of this descent's best success.
    nearest: Tensor  # The least shortfall since then.
    most: int = 0  # A bound on k, which spares a GPU the full sort.


def start(problem: Problem, slope: Tensor, count: Tensor, favourite: Tensor | None) -> Descent:
    scale, favour = logit_scale(problem), torch.zeros_like(problem.clean_logits)
    if favourite is not None:
        favour = favour.scatter(1, favourite[:, None], T.bias*scale[:, None])
    value = extreme(problem, slope)
    score = problem.structure.total(_direction(slope) * value)
    return Descent(
        value, score, score, torch.zeros_like(score), torch.zeros_like(score), count, favour, T.tau * scale,
        progress=problem.each(0.0), pace=problem.each(0.0), smallest=problem.each(math.inf), nearest=problem.each(math.inf),
    )  # fmt: skip


def descend(problem: Problem, state: Descent, steps: Tensor, allowance: Tensor) -> Descent:
    """Cool from where the state stands to the end, in so many steps."""
    state.pace = (1 - state.progress) / steps.clamp(min=1)
    while True:
        state.most = 8 ** max(3, math.ceil(math.log(2 * float(state.count.max()), 8)))
        left = ((1 - state.progress) / state.pace).nan_to_num(0).round().long()
        state = repeat(_step, problem, state, torch.minimum(left, steps.long()), _stopped, allowance=allowance)
        if state.count.max() <= state.most:
            return state


def _stopped(problem: Problem, state: Descent) -> Tensor:
    blind = mostly_blind(problem.ledger) & (problem.ledger.backwards > 2)
    return blind | (problem.ledger.cost <= 1) | (state.count > state.most)


def _step(problem: Problem, state: Descent) -> None:
    structure, goal = problem.structure, problem.goal
    heat = T.cool_end + (1 - T.cool_end) * (1 + torch.cos(math.pi * state.progress)) / 2

    priority = state.score.add(state.surprise, alpha=T.learn)
    priority = priority.addcmul(priority.abs() * state.anchor, per_image(state.progress), value=T.anchor)
    if structure is Structure.REGION:
        priority = regions.gathered(priority, state.count)
    applied = largest(priority, state.count.floor(), state.most)
    delta = problem.rounded(state.value * applied)
    logits, pull = problem.linearise(delta)
    size = structure.count(delta).float()
    cost = regions.cost(delta) if structure is Structure.REGION else size
    fooled = problem.record(delta, logits, cost)
    state.smallest = torch.where(fooled, torch.minimum(state.smallest, cost), state.smallest)
    shortfall = problem.shortfall(logits)
    state.anchor = torch.where(per_image(shortfall < state.nearest), applied.float(), state.anchor)
    state.nearest = torch.where(fooled, math.inf, torch.minimum(state.nearest, shortfall))

    shrink = T.shrink * heat**2
    growth = torch.where(problem.found, 1 + T.grow * shrink, 1.3)
    ceiling = (problem.ledger.cost * (size / cost).nan_to_num(1)).ceil() - 1
    count = torch.minimum(state.count * torch.where(fooled, 1 - shrink, growth), ceiling)
    state.count = count.clamp(1, min(problem.limits.budget or math.inf, applied[0].numel()))

    weights = ((goal.others(logits) + state.favour * (1-state.progress[:,None])) / state.temperature[:, None]).softmax(1)
    weights = weights.scatter(1, goal.classes[:, None], -1.0)
    slope = _direction(pull(-weights if goal.targeted else weights))
    state.value = problem.clip(state.value.addcmul(slope.sign(), per_image(heat), value=T.rate * problem.limits.max_change))

    gain, applied = structure.total(slope * state.value), applied.float()
    state.surprise = state.surprise.lerp(gain - state.idle_gain, T.lrate * applied)
    state.idle_gain = state.idle_gain.lerp(gain, 0.2 * (1 - applied))
    gain = gain.addcmul(gain * applied, per_image(T.bonus + (T.bonus_end - T.bonus) * state.progress))
    score = state.score.lerp(gain, T.mem)
    state.score = score.addcmul(score * torch.randn_like(score), per_image(heat), value=T.noise)
    state.progress = (state.progress + state.pace).clamp(max=1)


def _direction(slope: Tensor) -> Tensor:
    slope = slope / slope.abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-30)
    return slope / torch.linalg.vector_norm(slope, dim=(1, 2, 3), keepdim=True).clamp(min=1)
