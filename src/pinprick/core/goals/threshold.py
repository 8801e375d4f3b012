"""What the goals share that hold a model's scores against a threshold."""

import math
from dataclasses import dataclass
from numbers import Real

from pinprick.core.goal import Goal
from pinprick.core.outputs import Reading
from pinprick.errors import InputError

_LEAST = 1e-4  # Nearer to 0 or 1, float32 probabilities are too coarse to tell the two sides of a threshold apart.


def as_threshold(threshold: object) -> float:
    if not isinstance(threshold, Real) or not _LEAST <= float(threshold) <= 1 - _LEAST:
        raise InputError(f"threshold is {threshold!r}: give a probability from {_LEAST} to {1 - _LEAST}, such as 0.5.")
    return float(threshold)


@dataclass(frozen=True)
class ThresholdGoal(Goal):
    threshold: float = 0.5

    def __post_init__(self) -> None:
        vars(self).update(threshold=as_threshold(self.threshold))

    @property
    def reading(self) -> Reading:  # type: ignore[override]
        return Reading(threshold=self.threshold)

    @property
    def level(self) -> float:
        """The threshold as a logit."""
        return math.log(self.threshold / (1 - self.threshold))
