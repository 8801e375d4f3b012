"""The options of an attack, checked before any work is done. Every refusal names the cause and the remedy."""

from dataclasses import dataclass, replace
from numbers import Real
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from pinprick.core.engine import Engine
from pinprick.core.goal import Goal, TargetClass, TopClass, other_logits
from pinprick.core.goals.tags import Tags, takes_target
from pinprick.core.inputs import Classes, Mask, as_classes, as_count, as_mask, as_max_change, check_known
from pinprick.core.method import Method
from pinprick.core.outputs import Output
from pinprick.core.problem import Quota
from pinprick.core.structure import Structure
from pinprick.core.threat import Threat
from pinprick.driver.function_attack import from_adv_lib
from pinprick.errors import InputError
from pinprick.methods import check_support, method_named

TARGET_KINDS = ("best", "random", "worst")
Target = Literal["best", "random", "worst"] | Classes | None


@dataclass(frozen=True, kw_only=True, eq=False)
class Options:
    """All that says how images are attacked. `pinprick.attack` describes the fields."""

    method: Method
    structure: str | None = None
    target: Target | str = None
    confidence: float | None = None
    goal: Goal | None = None
    max_change: float | None = None
    budget: int | None = None
    mask: Mask | None = None
    seed: int = 0
    target_seed: int | None = None  # It draws the random targets in the place of `seed`.
    quota: Quota | None = None
    local: bool = False  # Whether a change must leave half of the image alone, as an explanation must.

    def __post_init__(self) -> None:
        checked = {"budget": as_count(self.budget, "budget", 0), "seed": as_count(self.seed, "seed", 0) or 0}
        vars(self).update(checked, max_change=None if self.max_change is None else as_max_change(self.max_change))
        if isinstance(self.target, str) and self.target not in TARGET_KINDS:
            raise InputError(f"target is {self.target!r}: use {', '.join(map(repr, TARGET_KINDS))} or a class index.")
        if self.confidence is not None and self.target is None:
            raise InputError("confidence is the probability that a target must reach: give a target too.")
        if self.confidence is not None and not (
            isinstance(self.confidence, Real) and 0.5 <= float(self.confidence) < 1
        ):
            raise InputError(f"confidence is {self.confidence!r}: give a probability from 0.5 to below 1, such as 0.9.")
        if self.goal is not None:
            self._check_goal(self.goal)
        _ = self.unit

    def _check_goal(self, goal: Goal) -> None:
        name = type(check_goal(goal)).__name__
        if self.local:
            raise InputError(f"An explanation needs a choice among classes, and not {name}: give a classifier.")
        if self.target is not None and not takes_target(goal):
            raise InputError(
                f"The goal {name} takes no target: leave it out, and give the class to attack as the label."
            )
        if self.target is None and goal.targeted:
            raise InputError(f"The goal {name} is targeted: give a target.")
        if self.confidence is not None:
            raise InputError(f"confidence is for a target that must be the top class, not for the goal {name}.")

    @property
    def aim(self) -> Goal:
        return self.goal or (TopClass() if self.target is None else TargetClass(self.confidence))

    @property
    def unit(self) -> Structure:
        """The structure to attack in. It raises if the method cannot honour these options."""
        return check_support(self.method, self.structure, self.aim, self.max_change is not None, self.mask is not None)

    def threat(self, images: Tensor) -> Threat:
        return Threat(self.unit, self.budget, self.max_change or 1.0, as_mask(self.mask, images), self.local)

    def targets(self, engine: Engine, logits: Tensor, labels: Tensor, positions: list[int]) -> Tensor | None:
        """Each image's target. A random one follows from its position in the data, whatever the method or batch."""
        if self.target is None:
            return None
        if engine.judge.classifier.output is Output.LABELS:
            ranked = isinstance(self.target, str) and self.target != "random" and engine.surrogate is None
            if (
                ranked
                or self.confidence is not None
                or (isinstance(self.target, str) and not engine.judge.classes_known)
            ):
                raise InputError("The model returns only its class: give the target as a class, with no confidence.")
        count = engine.judge.classes
        if not isinstance(self.target, str):
            return check_known(as_classes(self.target, "target", len(labels)), "target", count).to(labels.device)
        if isinstance(self.goal, Tags):
            # Any tag can be the target, and the best is the one that lies nearest to the threshold.
            distances = (logits[:, :count] - self.goal.level).abs().nan_to_num()
            if self.target != "random":
                return distances.argmin(1) if self.target == "best" else distances.argmax(1)
            drawn = [np.random.default_rng([self.seed, position]).integers(count) for position in positions]
            return torch.tensor(drawn, device=labels.device)
        if logits.shape[1] != count or labels.ndim > 1 or labels.is_floating_point():
            raise InputError(f"target is {self.target!r}, and this model ranks no classes: give the target as a class.")
        if self.target != "random":
            return other_logits((logits if self.target == "best" else -logits).nan_to_num(), labels).argmax(1)
        seed = self.seed if self.target_seed is None else self.target_seed
        shifts = [np.random.default_rng([seed, position]).integers(1, logits.shape[1]) for position in positions]
        return (labels + torch.tensor(shifts, device=labels.device)) % logits.shape[1]


def check_goal(goal: object) -> Goal:
    if not isinstance(goal, Goal):
        raise InputError(
            f"goal is {goal!r}: give pinprick.Tags(), TopK(5), Vanish() or an instance of your own subclass of Goal."
        )
    return goal


def method_with(method: str | Method, steps: int | None) -> Method:
    """A method by name, as settings or as a function of the user's, with `steps` in the place of its own."""
    if callable(method) and not isinstance(method, Method | type):
        method = from_adv_lib(method)
    method = method if isinstance(method, Method) else method_named(method)
    return method if steps is None else replace(method, steps=as_count(steps, "steps", 1))


def quota_of(queries: int | None) -> Quota | None:
    return None if (cap := as_count(queries, "queries", 1)) is None else Quota(cap)
