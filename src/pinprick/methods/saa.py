"""Sparse-AutoAttack, the standard cascade for evaluating models that were trained against sparse changes."""

from dataclasses import dataclass
from typing import ClassVar

from pinprick.core.method import Method, Support, setting
from pinprick.core.problem import Problem
from pinprick.core.structure import Structure
from pinprick.methods.sparse_rs import SparseRs
from pinprick.methods.spgd import Spgd


@dataclass(frozen=True, kw_only=True)
class Saa(Method):
    """Sparse-AutoAttack runs unprojected Sparse-PGD, projected Sparse-PGD and Sparse-RS, one after the other.

    With a budget, each part takes the images that the last one left. Without one, each tries to beat the best so far.

    Zhong, Huang and Liu, "Towards Efficient Training and Evaluation of Robust Models against l0 Bounded Adversarial
    Perturbations" (ICML 2024): https://arxiv.org/abs/2405.05075v2
    """

    name: ClassVar[str] = "saa"
    summary: ClassVar[str] = "Sparse-AutoAttack: both forms of Sparse-PGD, then Sparse-RS."
    supports: ClassVar[Support] = Support((Structure.PIXEL, Structure.ELEMENT), any_goal=True)
    usual_steps: ClassVar[int] = 30_000

    steps: int | None = setting(None, "Steps per image, shared equally by the three parts; None is 30,000.", least=1)

    def run(self, problem: Problem) -> None:
        first, second, third = (((self.steps or self.usual_steps) + extra) // 3 for extra in (2, 1, 0))
        Spgd(steps=first, gradient="unprojected").run(problem)
        if second:
            Spgd(steps=second, gradient="projected").run(problem)
        if third:
            SparseRs(steps=third, share=0.8, loss="cross-entropy").run(problem)
