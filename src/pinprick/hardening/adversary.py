"""The inner attack of adversarial training. It seeks the strongest change within a budget, even past a success."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from pinprick.core.classifier import Classifier, model_failures
from pinprick.core.engine import Engine
from pinprick.core.goal import PosedGoal, TopClass, other_logits, own_logit
from pinprick.core.guide import Guide
from pinprick.core.judge import Judge
from pinprick.core.ledger import Ledger
from pinprick.core.model_state import ModelState
from pinprick.core.problem import Problem, Pullback
from pinprick.core.rows import per_image
from pinprick.core.structure import Structure
from pinprick.core.threat import Threat, changed_image
from pinprick.core.verdict import tolerance
from pinprick.driver.preparation import prepare_replay
from pinprick.errors import InputError
from pinprick.hardening.recipe import TOP_K, Recipe
from pinprick.ops.corners import random_corners
from pinprick.ops.selection import largest

# This is added to the margin that a success needs, so that no method stops early or starts to shrink its change.
_UNREACHABLE_MARGIN = 1e4


class Adversary:
    """Attacks the model in evaluation mode, with the weights that it has at the time of each call."""

    def __init__(self, classifier: Classifier, recipe: Recipe, batch_size: int) -> None:
        guide, self.recipe, self.state = Guide(classifier), recipe, ModelState(classifier.model)
        self.engine = Engine(Judge(classifier, outputs=0), guide, guide, batch_size)

    def __call__(self, images: Tensor, labels: Tensor, budget: int) -> Tensor:
        recipe, engine = self.recipe, self.engine
        threat = Threat(recipe.structure, budget, recipe.max_change, torch.ones_like(images, dtype=torch.bool))
        with torch.no_grad(), self.state.protected():
            if recipe.method is None:
                return changed_image(images, self._top_k(images, labels, threat, budget))
            logits = engine.guide(images)
            least = tolerance(logits, engine.guide.classifier.resolution)
            problem = _TrainingProblem.pose(engine, PosedGoal(TopClass(), labels), threat, images, logits, least)
            problem.ledger = ledger = _TrainingLedger.for_images(images)
            prepare_replay(engine, len(images))
            recipe.method.run(problem)
        if not ledger.strongest.any():
            raise InputError(
                f"{recipe.method.name} changes no image in {recipe.steps} steps: raise steps, or use method {TOP_K!r}."
            )
        return changed_image(images, ledger.strongest)

    def _top_k(self, images: Tensor, labels: Tensor, threat: Threat, budget: int) -> Tensor:
        """Spend half of the budget on random units at extreme values, and the rest where the gradients promise most.

        The random half, and keeping only the change whose measured loss is highest, prevent the model from learning to
        mislead the gradients.
        """
        low, high = threat.box(images)
        structure = threat.structure
        corners = random_corners(low, high)
        delta = strongest = start = corners * self._best(torch.rand_like(structure.total(images)), budget // 2)
        ascent, highest = torch.zeros_like(images), images.new_full((len(images),), -math.inf)
        for steps_left in range(self.recipe.steps, -1, -1):
            with torch.set_grad_enabled(steps_left > 0):
                changed = (images + delta).requires_grad_()
                logits = self.engine.guide(changed)
                loss = other_logits(logits, labels).logsumexp(1) - own_logit(logits, labels)
            strongest, highest = torch.where(per_image(loss > highest), delta, strongest), highest.fmax(loss)
            if steps_left:
                with model_failures():
                    (gradient,) = torch.autograd.grad(loss, changed, torch.ones_like(loss))
                ascent = ascent / 2 + gradient.nan_to_num(0, 0, 0)
                corners = torch.where(ascent > 0, high, low)
                gains = structure.total(ascent * (corners - start))
                delta = torch.where(self._best(gains, budget - budget // 2), corners, start)
        return strongest

    def _best(self, scores: Tensor, count: int) -> Tensor:
        if self.recipe.structure is Structure.REGION:
            # After a blur over about `count` pixels, the highest scores form compact blobs.
            radius = math.ceil(math.sqrt(count) / 2)
            for _ in range(3):
                scores = avg_pool2d(scores, 2 * radius + 1, 1, radius, count_include_pad=False)
        return largest(scores, scores.new_full((len(scores),), count), count)


@dataclass
class _TrainingLedger(Ledger):
    strongest: Tensor
    strongest_margin: Tensor

    @classmethod
    def for_images(cls, images: Tensor) -> "_TrainingLedger":
        blank = Ledger.blank(images)
        blank.slack += _UNREACHABLE_MARGIN
        return cls(**vars(blank), strongest=torch.zeros_like(images), strongest_margin=blank.cost.clone())


@dataclass
class _TrainingProblem(Problem):
    """A problem that no change solves. Of all the changes that a method tries, it keeps the one of lowest margin."""

    ledger: _TrainingLedger

    @contextmanager
    def beyond_budget(self) -> Iterator[Problem]:
        yield self  # There is never a success to pare down, so a larger change would only waste the steps.

    def logits(self, delta: Tensor) -> Tensor:
        logits = super().logits(delta)
        tried = zip(delta.unbind(1), logits.unbind(1), strict=True) if delta.ndim == 5 else [(delta, logits)]
        for candidate, its_logits in tried:
            self._keep_if_stronger(candidate, its_logits)
        return logits

    def linearise(self, delta: Tensor) -> tuple[Tensor, Pullback]:
        logits, pull = super().linearise(delta)
        self._keep_if_stronger(delta.detach(), logits)
        return logits, pull

    def _keep_if_stronger(self, delta: Tensor, logits: Tensor) -> None:
        budget, ledger, delta = self.threat.budget, self.ledger, self.rounded(delta)
        assert budget is not None
        size = self.structure.size(delta)
        # A change that is too large is cut down to its largest units. Its margin is then unknown, so it ranks last.
        cut = delta * largest(self.structure.total(delta.square()), self.each(budget), budget)
        margin = self.goal.margin(logits) + _UNREACHABLE_MARGIN * (size > budget)
        better = (margin < ledger.strongest_margin) & (size > 0)
        ledger.strongest = torch.where(per_image(better), cut, ledger.strongest)
        ledger.strongest_margin = torch.where(better, margin, ledger.strongest_margin)
