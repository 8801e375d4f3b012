"""The constants of `auto`. They serve every model; benchmarks/auto_ablation.py switches them off in turn."""

import math
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Recipe:
    # How the steps are shared out.
    steps_per_rival: int = 25  # The first look takes one backward pass for each so many steps.
    restart_share: float = 0.5  # Of the descents' steps.
    exchange_share: float = 0.33
    polish_share: float = 0.02

    # A descent.
    score_rate: float = 0.1  # Of the running mean of gains.
    value_rate: float = 0.15  # How far an idle value moves in one step; an applied one moves three times as far.
    noise: float = 0.07
    shrink: float = 0.4  # The share by which k falls after a success.
    haste: float = 0.0  # How much faster k grows, before the first success, while the goal is still far.

    # These three answer to how far from linear the model is, so they are scaled by `max_change`.
    surprise: float = 0.5
    loyalty: tuple[float, float] = (-0.5, 0.4)  # The bonus on an applied unit's gain, at the start and at the end.
    anchor: float = 0.4

    # The exchanges.
    reach: float = 1.2  # In pixels: how far from a measured move its lesson carries.

    def suited_to(self, pixels: int, max_change: float) -> "Recipe":
        """Among more pixels, more score well by chance.

        Scores then need a longer memory and more of them a trial, and the linear estimate of k falls further short.
        """
        crowd = min(max(pixels / 32**2, 1), 64) ** max_change
        return replace(
            self,
            score_rate=self.score_rate / crowd**0.25,
            exchange_share=self.exchange_share * crowd**0.07,
            haste=self.haste + math.log(crowd) / 4,
        )
