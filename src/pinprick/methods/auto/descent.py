"""The main search of `auto`. It applies the k best units, and keeps k close to the smallest that fools the model.

Each unit has a value, which is the change that it makes when it is applied. Its gain is the gradient times that value:
a first-order estimate of how far the unit moves the model towards the goal. A unit that is not applied is idle.

The gradient at either end of a full change predicts its effect badly, and the gradient half way predicts it much
better. So two kinds of step alternate. A test applies the best k units in full. A probe applies the weaker of those,
and the next in line, at part of their value. As in annealing, a falling temperature makes all moves smaller over time.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pinprick.core.loop import repeat
from pinprick.core.problem import Problem
from pinprick.core.rows import Rows, per_image
from pinprick.core.structure import Structure
from pinprick.methods.auto import regions
from pinprick.methods.auto.recipe import Recipe
from pinprick.methods.auto.rivals import extreme
from pinprick.ops.selection import graded

_QUICKLY_SORTED = 4096  # A GPU sorts this many units about as quickly as it picks a few.
_FINAL_TEMPERATURE = 0.2
_K_GROWTH = 1.3  # k is multiplied by this after each miss, until the first success.
# At temperature 1, k falls by the first share after a success, and rises by the second after a miss.
_K_FALL, _K_RISE = 0.35, 0.08
_CROWD, _FADING = 300, 0.35  # Beyond so many units, their amplitude falls with this power of k.
_PROBE_FALL = 0.7  # In such a crowd, a probe that succeeds lowers k by this share of its overshoot.

# A probe applies a unit at this share of its value. It then changes the image about as much as a test does, so both see
# the model near the decision boundary.
_PROBE_STRENGTH = 0.4
# A probe weakens the lowest-ranked of the applied units, and adds new ones. The first two numbers are shares of k, and
# the third is the count of new units that it adds in any case.
_DOUBTFUL, _NEWCOMERS, _FEWEST_NEWCOMERS = 0.65, 0.7, 4
# A gain measured at either end of a unit's change has this weight. One measured part way, in a probe, has weight 1.
_END_WEIGHT = 0.35
# A full-range change is expected to deliver only this share of the gain that was measured while its unit was idle.
# Probes and exchanges take the higher share, because their purpose is to try new units.
_TEST_TRUST, _PROBE_TRUST = 0.3, 0.85


@dataclass
class Descent(Rows):
    recipe: Recipe
    value: Tensor  # The change that each element takes when its unit is applied.
    idle_gain: Tensor  # The running mean of each unit's gain, over the steps in which it was idle.
    evidence: Tensor  # The weighted sum of each unit's gains, over the steps in which it was applied.
    weight: Tensor  # The sum of those weights.
    anchor: Tensor  # True at the units of the last success, or of the nearest miss since.
    miss: Tensor  # The change at the anchor.
    count: Tensor  # k
    favour: Tensor  # (N, K) offsets on the logits, which steer towards one wrong class. They fade with progress.
    progress: Tensor  # It runs from 0 to 1, and sets the temperature.
    progress_rate: Tensor  # What one step adds to `progress`.
    age: Tensor  # The number of gradients seen so far.
    gap: Tensor  # The clean image's shortfall.
    smallest: Tensor  # The cost of this descent's best success.
    nearest: Tensor  # The smallest shortfall of any test since the last success.
    most: int = 0  # A bound on the units that a step applies, so that a GPU need not sort them all.

    def expected_gain(self, problem: Problem, full_trust: Tensor | float = _PROBE_TRUST) -> Tensor:
        """Each unit's expected gain: the weighted mean of its measured gains, with its idle gain as the prior."""
        # The smaller `max_change` is, the more linear the model is within it, and the more the idle gain is trusted.
        trust = 1 - problem.threat.max_change * (1 - full_trust)
        return (self.evidence + self.idle_gain * (_END_WEIGHT * trust)) / (self.weight + _END_WEIGHT)

    def heat(self, steps: Tensor) -> None:
        """Reset the temperature, so that it falls to its final value in this many steps for each image."""
        self.progress, self.progress_rate = (steps < 1).float(), 1 / steps.clamp(min=1)


def start(
    problem: Problem, recipe: Recipe, gradient: Tensor, count: Tensor, favourite: Tensor | None = None
) -> Descent:
    """Begin a descent with k = `count`. At first it is steered towards `favourite`, one of the goal's directions."""
    favour = torch.zeros_like(problem.clean_logits) if favourite is None else favourite.relu() * problem.scale[:, None]
    value = extreme(problem, gradient)
    gain = problem.structure.total(_normalised(gradient) * value)
    nothing, never = torch.zeros_like(gain), problem.each(math.inf)
    return Descent(
        recipe, value, gain, evidence=nothing, weight=nothing, anchor=nothing.bool(), miss=torch.zeros_like(value),
        count=_clamp_count(problem, recipe, count), favour=favour, progress=problem.each(0.0),
        progress_rate=problem.each(0.0), age=problem.each(1), gap=problem.shortfall(problem.clean_logits),
        smallest=never, nearest=never,
    )  # fmt: skip


def descend(problem: Problem, state: Descent, allowance: float) -> Descent:
    """Take steps until the temperature has reached its final value, or the allowance is spent."""
    while True:
        state.most = _bound(problem, state)
        left = ((1 - state.progress) / state.progress_rate).round().long()
        state = repeat(_step, problem, state, left, _stopped, allowance=allowance)
        if state.most == _bound(problem, state):
            return state


def _bound(problem: Problem, state: Descent) -> int:
    """How many units a step may have to rank. When that changes, all images pause, so that they stay in one batch.

    A captured step is repeated many times between two looks at k, which until the first success may grow a hundredfold.
    """
    units = state.idle_gain.shape[1:].numel()
    if problem.images.is_cpu or problem.synchronises or units <= _QUICKLY_SORTED:
        return units
    if not problem.found.all() and state.recipe.most_units is None:
        return units
    return int(8 ** max(3, math.ceil(math.log(4 * float(state.count.max()), 8))))


def _stopped(problem: Problem, state: Descent) -> Tensor:
    no_gradient = problem.ledger.mostly_zero_gradients & (problem.ledger.backwards > 2)
    given_up = ~problem.found & (problem.ledger.spent + 1 > state.recipe.patience)
    return no_gradient | given_up | problem.misled | (problem.ledger.cost <= 1) | (state.most != _bound(problem, state))


def _step(problem: Problem, state: Descent) -> None:
    recipe, max_change = state.recipe, problem.threat.max_change
    temperature = (1 + _FINAL_TEMPERATURE) / 2 + (1 - _FINAL_TEMPERATURE) / 2 * torch.cos(math.pi * state.progress)
    # The last step is a test, since no later one could use what a probe learns.
    probing = (state.age % 2 == 0) & (state.progress + 1.5 * state.progress_rate < 1) & recipe.probes

    strength = _strengths(problem, state, probing, temperature)
    whole, idle = strength == 1, strength == 0
    delta = problem.rounded(state.value * strength * per_image(_amplitude(problem, state)))
    logits, pull = problem.linearise(delta)
    _record_and_adapt(problem, state, delta, logits, whole, ~probing, temperature)
    favour = state.favour * (1 - state.progress[:, None])
    gradient = _normalised(pull(problem.goal.kind.heading(logits, problem.goal.classes, favour, problem.scale)))

    gain, weight = problem.structure.total(gradient * state.value), torch.where(whole, _END_WEIGHT, (~idle).float())
    state.evidence = (recipe.evidence_decay * state.evidence).addcmul(gain, weight)
    state.weight = weight.add(state.weight, alpha=recipe.evidence_decay)
    state.age = state.age + 1
    rate = (1 / state.age).clamp(min=recipe.idle_rate)  # In the first steps this gives the plain mean.
    state.idle_gain = state.idle_gain.lerp(gain, per_image(rate) * idle)

    # An applied unit takes a larger step, because its gradient was taken nearer to its own value. The step is capped
    # below the width of the box: otherwise the values would never settle, and an image that is hard to fool would be
    # reported as robust.
    step_size = (recipe.value_rate * math.sqrt(max_change) * (1 + 0.7 * strength)).clamp(max=0.7 * max_change)
    state.value = problem.clip(state.value.addcmul(gradient.sign(), step_size * per_image(temperature)))
    state.progress = (state.progress + state.progress_rate).clamp(max=1)


def _amplitude(problem: Problem, state: Descent) -> Tensor:
    """The share of their values at which all units are applied. It is 1 unless k is very large.

    Thousands of full-range changes drown the image in noise, which no gradient can steer. A descent that still has no
    success half way through returns to the full range, since that may be what the model needs.
    """
    faint = ((_CROWD / state.count) ** _FADING / problem.threat.max_change).clamp(max=1)
    return torch.where(state.smallest.isinf() & (state.progress > 0.5) & ~problem.found, 1, faint)


def _strengths(problem: Problem, state: Descent, probing: Tensor, temperature: Tensor) -> Tensor:
    """The share of its value at which each unit is applied in this step: 1, `_PROBE_STRENGTH` or 0."""
    recipe, progress = state.recipe, state.progress
    priority = state.expected_gain(problem, per_image(torch.where(probing, _PROBE_TRUST, _TEST_TRUST)))
    bonus = torch.empty_like(priority).uniform_(-recipe.noise, recipe.noise) * per_image(probing)
    # The anchor's units get a bonus. They work well together, which a swap based on first-order gains would lose.
    bonus = bonus.addcmul(state.anchor, per_image(progress), value=recipe.anchor * problem.threat.max_change)
    priority = priority.addcmul(priority.abs(), bonus)
    if problem.structure is Structure.REGION:
        gathered = regions.gathered(priority, state.anchor.float(), progress)
        priority = torch.where(problem.structure.changed(state.value), gathered, -1)
    count = state.count.floor()
    # With a small `max_change` the gains are accurate, so only the units ranked near the k-th are in doubt.
    in_play = count * math.sqrt(problem.threat.max_change)
    doubtful, newcomers = (_DOUBTFUL * in_play).round(), _NEWCOMERS * in_play * temperature + _FEWEST_NEWCOMERS
    newcomers = newcomers + (recipe.breadth - 1) * newcomers.clamp(max=_CROWD)
    return graded(priority, count - probing * doubtful, count + probing * newcomers, _PROBE_STRENGTH, state.most)


def _record_and_adapt(
    problem: Problem, state: Descent, delta: Tensor, logits: Tensor, whole: Tensor, test: Tensor, temperature: Tensor
) -> None:
    """Record the candidate. k falls after a success and rises slowly after a miss, but stays below the best size."""
    size = problem.structure.size(delta).float()
    cost = regions.cost(delta) if problem.structure is Structure.REGION else size
    fooled = problem.record(delta, logits, cost)
    shortfall = problem.ledger.latest + problem.safety
    passed, nearer = test & fooled, test & (shortfall < state.nearest)
    state.smallest = torch.where(passed, torch.minimum(state.smallest, cost), state.smallest)
    state.anchor = torch.where(per_image(nearer), whole, state.anchor)
    state.miss = torch.where(per_image(nearer), delta, state.miss)
    state.nearest = torch.where(passed, math.inf, torch.where(nearer, shortfall, state.nearest))

    overshoot = (shortfall / (shortfall - state.gap)).nan_to_num(0).clamp(0, 0.5)
    extra = state.recipe.extra_growth
    growth = _K_GROWTH + extra * (shortfall / state.gap).nan_to_num(0).clamp(0, 1) if extra else _K_GROWTH
    rise = torch.where(problem.found, 1 + _K_RISE * temperature, growth)
    count = state.count * torch.where(fooled, 1 - torch.maximum(_K_FALL * temperature**2, overshoot), rise)
    # A probe leaves a small k as it is, unless it misses before there has been any success.
    after_probe = state.count * (1 - _PROBE_FALL * overshoot * (fooled & (state.count > _CROWD)))
    count = torch.where(test | ~(fooled | problem.found), count, after_probe)
    ceiling = problem.ledger.cost
    if problem.structure is Structure.REGION:
        ceiling = torch.where(test, (ceiling * (size / cost).nan_to_num(1)).ceil(), math.inf)
    state.count = _clamp_count(problem, state.recipe, torch.minimum(count, ceiling - 1))


def _clamp_count(problem: Problem, recipe: Recipe, count: Tensor) -> Tensor:
    channels, height, width = problem.images.shape[1:]
    units = height * width * (channels if problem.structure is Structure.ELEMENT else 1)
    return count.clamp(1, min(recipe.most_units or problem.threat.budget or units, units))


def _normalised(gradient: Tensor) -> Tensor:
    length: Tensor = torch.linalg.vector_norm(gradient, dim=(1, 2, 3), keepdim=True)
    return gradient / length.clamp(min=1e-18)
