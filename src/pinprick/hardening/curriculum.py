"""The inner attack's budget, update by update.

A model that is trained against more than it can learn to withstand gives up, and answers one class for everything. So
the budget starts at one, and moves to wherever the model keeps most of its source's accuracy under attack.
"""

import math
from dataclasses import dataclass

_KEPT = 0.7  # Of the source's clean accuracy.
_GAIN = 0.3  # The budget's relative change in one update, for each unit by which the accuracy is off.


@dataclass
class Curriculum:
    least: int
    most: int
    clean_accuracy: float
    level: float = 1.0

    @property
    def budget(self) -> int:
        """The level in steps of about a fifth, since a method has a CUDA graph for each budget.

        >>> [Curriculum(1, 40, 0.9, level).budget for level in (1, 2.2, 19, 20, 40)]
        [1, 2, 20, 20, 40]
        """
        return max(round(self.most * 2 ** (round(4 * math.log2(self.level / self.most)) / 4)), self.least)

    def adapt(self, attacked_accuracy: float) -> None:
        level = self.level * math.exp(_GAIN * (attacked_accuracy - _KEPT * self.clean_accuracy))
        self.level = min(max(level, self.least), self.most)
