"""From a goal, labels and the model's clean answers to what each image's search must achieve."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pinprick.core.engine import Engine
from pinprick.core.goal import Goal, PosedGoal, TopClass
from pinprick.core.goals.own import Flattened
from pinprick.core.goals.tags import Tags
from pinprick.core.goals.top_k import TopK
from pinprick.core.inputs import Classes, as_classes, as_rows, as_tags, check_known
from pinprick.core.judge import Judge
from pinprick.core.problem import usual_lead
from pinprick.core.verdict import LEAST_TOLERANCE
from pinprick.driver.options import Options
from pinprick.driver.preparation import CleanPass

_NOISE_DEVIATIONS = 3  # A success on a random model lies this many standard deviations beyond the boundary.


@dataclass
class Posed:
    goal: PosedGoal
    labels: Tensor
    targets: Tensor | None
    wrong: Tensor  # Where the clean image leaves nothing to attack.
    tolerance: Tensor  # A success has a margin below minus this. It rests on this call's images alone.
    scale: Tensor  # The size of the clean margins, as one number.
    differentiable: bool  # Whether the margin has a gradient in the logits.


def settled(options: Options, judge: Judge) -> Options:
    """The options with the model's own kind of decision as their goal, unless they have one."""
    goal = judge.goal(options.goal)
    return options if goal is options.goal else replace(options, goal=goal)


def pose(engine: Engine, options: Options, clean: CleanPass, labels: Classes | None, positions: list[int]) -> Posed:
    """The options must be `settled`."""
    judge, logits, goal = engine.judge, clean.logits, options.aim
    answered = logits.isfinite().all(1)
    if goal.reading.raw:
        goal = Flattened(goal, judge.classifier.shape)
    known = goal.own_labels(logits, judge.classes) if labels is None else _read(labels, goal, judge, logits)
    targets = options.targets(engine, clean.steering, known, positions)
    posed = goal.posed(known, targets)
    if isinstance(goal, Flattened) and answered.any():
        goal.check(logits[answered], posed.classes[answered])
    wrong = answered & goal.already_wrong(logits, known, posed.classes)

    tolerance, scale, differentiable = clean.rounding, usual_lead(clean.steering), True
    if not isinstance(goal, TopClass | TopK):
        # These margins are no difference of two logits, and the user's own may be in any unit.
        counted = ~wrong | wrong.all()
        scale = goal.scale(clean.steering[counted], posed.classes[counted]).nan_to_num(1, 1, 1).clamp(min=1e-30)
        if isinstance(goal, Flattened):
            sensitivity = goal.directions(logits, posed.classes, 1)[0].abs().sum((1, 2)).nan_to_num(0, 0, 0) / 2
            tolerance, differentiable = tolerance * sensitivity, bool(sensitivity.any())
        tolerance = tolerance.maximum(LEAST_TOLERANCE * scale)
    if judge.draws > 1:
        tolerance = tolerance + _NOISE_DEVIATIONS * _noise(posed, clean)
    return Posed(posed, known, targets, wrong, tolerance, scale, differentiable)


def _read(labels: Classes, goal: Goal, judge: Judge, logits: Tensor) -> Tensor:
    if isinstance(goal, Flattened):
        return as_rows(labels, len(logits)).to(logits.device)
    if isinstance(goal, Tags):
        return as_tags(labels, goal.own_labels(logits, judge.classes))
    return check_known(as_classes(labels, "labels", len(logits)), "labels", judge.classes).to(logits.device)


def _noise(goal: PosedGoal, clean: CleanPass) -> Tensor:
    """The standard deviation of each margin over a random model's draws."""
    if not isinstance(goal.kind, TopClass):
        return torch.stack([goal.margin(draw) for draw in clean.draws.unbind(1)]).std(0)
    leaders = clean.draws.gather(2, clean.logits.topk(2).indices[:, None].expand(-1, clean.draws.shape[1], -1))
    return leaders.diff(dim=2)[..., 0].std(1)
