"""Every change of one element, or every corner colour of one pixel: the search behind `pinprick.exhaustive`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from pinprick.core.method import Method, Support
from pinprick.core.problem import Problem
from pinprick.core.structure import Structure
from pinprick.core.threat import from_bytes, to_bytes
from pinprick.errors import InputError
from pinprick.text.reasons import TOO_CLOSE

MOST_CHANNELS = 16  # A pixel has 2^C corners.
_BATCHES_BETWEEN_CHECKS = 8  # A check for a success synchronises, so it is not made after every batch.


@dataclass(frozen=True, kw_only=True)
class Exhaustive(Method):
    """Offers the verdict each image's strongest change, unless every change falls clearly short.

    So an image is a "failure" only if nothing came within the verdict's tolerance of the boundary, on either side.
    """

    name: ClassVar[str] = "exhaustive"
    summary: ClassVar[str] = "Every change of one element, or every corner colour of one pixel."
    supports: ClassVar[Support] = Support(
        (Structure.PIXEL, Structure.ELEMENT, Structure.REGION),
        any_goal=True,
        scores_only=True,
        labels_only=True,
        complete=True,
    )
    doubts: ClassVar[tuple[str, ...]] = (TOO_CLOSE,)

    def run(self, problem: Problem) -> None:
        # After a crash on one image, the others are run again. The count of passes shows which had finished.
        for row in (problem.ledger.forwards == 0).nonzero():
            with problem.on_own_model().only(row) as single:
                self._search(single)

    def _search(self, problem: Problem) -> None:
        judge, goal, ledger, tolerance = problem.engine.judge, problem.goal, problem.ledger, problem.tolerance
        strongest, least, tried = problem.images, torch.full_like(tolerance, math.inf), 0
        for candidates in _candidates(problem):
            each = replace(goal, classes=goal.classes.expand(len(candidates), *goal.classes.shape[1:]))
            margins = each.finite_margin(each.adjusted(judge.classifier.logits(candidates, problem.engine.batch_size)))
            ledger.broken = ledger.broken | ~margins.isfinite().all()
            tried += len(candidates)
            if (margin := margins.min(0, keepdim=True)).values < least:
                strongest, least = candidates[margin.indices], margin.values
            if least < -2 * tolerance and judge.worst_margin(goal, strongest, 1)[0] < -tolerance:
                break
        # If the model's answer depends on the rest of the batch, asking again gives another answer.
        strays = (judge.worst_margin(goal, strongest, 1)[0] - least).abs() > tolerance
        open_case = least.isfinite() & ((least <= tolerance) | strays)
        ledger.offer(strongest - problem.images, problem.each(1.0), least, open_case)
        ledger.settle(refuted=problem.each(False))
        self.distrust(problem, open_case, TOO_CLOSE)
        ledger.forwards = ledger.forwards + tried
        problem.engine.on_steps(self.usual_steps)


def _candidates(problem: Problem) -> Iterator[Tensor]:
    """Blocks of copies of the one image, each with one unit changed. The largest changes come first."""
    elementwise = problem.structure is Structure.ELEMENT
    channels = 1 if elementwise else problem.images.shape[1]
    # As (channels, positions), an element is a pixel of one channel.
    image, low, high = (each.reshape(channels, -1) for each in (problem.images, problem.low, problem.high))
    positions = problem.movable.flatten().nonzero()[:, 0]
    lowest, highest = to_bytes(image + low).long(), to_bytes(image + high).long()
    choices = int((highest - lowest).max()) + 1 if elementwise else corner_count(channels)
    total, block = choices * len(positions), _BATCHES_BETWEEN_CHECKS * problem.engine.batch_size
    for start in range(0, total, block):
        index = torch.arange(start, min(start + block, total), device=image.device)
        choice, at = index // len(positions), positions[index % len(positions)]
        bottom, top, old = lowest[:, at], highest[:, at], image[:, at]
        if elementwise:
            new = from_bytes(torch.where(choice % 2 == 0, bottom + choice // 2, top - choice // 2))
            distinct = choice <= (top - bottom)[0]
        else:
            raised = (choice >> torch.arange(channels, device=image.device)[:, None]) % 2 == 1
            fixed = low[:, at] == high[:, at]
            new = torch.where(fixed, old, from_bytes(torch.where(raised, top, bottom)))
            distinct = ~(raised & fixed).any(0)
        kept = (distinct & (new != old).any(0)).nonzero()[:, 0]
        if len(kept):
            copies = image.repeat(len(kept), 1, 1)
            copies[torch.arange(len(kept), device=image.device), :, at[kept]] = new[:, kept].T
            yield copies.view(-1, *problem.images.shape[1:])


def corner_count(channels: int) -> int:
    if channels > MOST_CHANNELS:
        raise InputError(
            f"A pixel of {channels} channels has 2^{channels} corner colours, and the limit is {MOST_CHANNELS} "
            "channels: search structure 'element', or check that the images are channels first."
        )
    return 1 << channels
