"""After a search: what the model said before and after, in the terms of the goal."""

import math
from contextlib import suppress
from dataclasses import replace

from torch import Tensor

from pinprick.core.decision import Decision
from pinprick.core.engine import Engine
from pinprick.core.goal import PosedGoal, TopClass
from pinprick.core.goals.vanish import Vanish
from pinprick.core.space import Space
from pinprick.driver.preparation import CleanPass
from pinprick.driver.search import Outcome
from pinprick.errors import ModelError


def decisions_of(
    engine: Engine, goal: PosedGoal, clean: CleanPass, outcome: Outcome, images: Tensor, space: Space | None
) -> tuple[list[Decision], list[Decision]] | tuple[None, None]:
    """The decisions on the originals and on the results. The top class needs none, since a prediction says it all."""
    if isinstance(goal.kind, TopClass):
        return None, None
    answered = clean.logits.isfinite().all(1)
    original, final = (each.where(answered[:, None], math.nan) for each in (clean.logits, outcome.logits))
    before, after = (goal.kind.decisions(each, goal.classes, final) for each in (original, final))
    if not isinstance(goal.kind, Vanish):
        return before, after
    for row in answered.nonzero():
        original, changed, at = images[row], outcome.adversarial[row], int(row)
        if space is not None:
            original, changed = space.clean[row], space.take(row).real(changed - original)[:, 0]
        with suppress(ModelError):  # A random model may raise only now, and the verdict stands without its boxes.
            before[at] = replace(before[at], found=engine.judge.classifier.objects_in(original[0]))
            found = engine.judge.classifier.objects_in(changed[0]) if outcome.success[at] else before[at].found
            after[at] = replace(after[at], found=found)
    return before, after
