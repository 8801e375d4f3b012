"""Whether an explanation's region matters: the same search is confined to it, and to regions of its size elsewhere."""

from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import product
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor

from pinprick.core.loop import repeat
from pinprick.core.method import Method, Support
from pinprick.core.problem import Problem
from pinprick.core.rows import Rows, per_image
from pinprick.core.structure import Structure
from pinprick.core.threat import LEVELS, from_bytes
from pinprick.driver.attacker import Attacker
from pinprick.driver.options import Options
from pinprick.runs import regions
from pinprick.runs.regions import Relevance
from pinprick.runs.stored import Run
from pinprick.text.progress import progress_bar
from pinprick.text.words import counted

_SHIFTS = list(product(range(3), repeat=2))[1:]  # In thirds of the image's sides.
_STEPS = 60
# The other regions may change this much more, since the found one was chosen to be just enough and they were not.
_HEADROOM = 1.5
_FIRST_STEP, _STEP_DECAY, _MOMENTUM = 0.25, 0.95, 0.5  # Steps are shares of the largest change allowed.
_VALUES_AT_ONCE = 1_000_000  # The explanations that are measured together hold at most this many.
Mask = NDArray[np.bool_]


def other_regions(region: Mask, allowed: Mask) -> list[Mask]:
    """Regions with as many pixels that share none with this one; none if there is no room.

    Each is the region moved by thirds of the image, wrapping round. What falls on the region itself, or where nothing
    may change, is replaced by the nearest free pixels.
    """
    free, size, found = allowed & ~region, int(region.sum()), {}
    for thirds in _SHIFTS if 0 < size <= free.sum() else ():
        moved = np.roll(region, [third * side // 3 for third, side in zip(thirds, region.shape, strict=True)], (0, 1))
        distance = np.where(free, ndimage.distance_transform_edt(~moved), np.inf)
        other = np.zeros_like(region)
        other.flat[distance.argsort(None, "stable")[:size]] = True
        found[other.tobytes()] = other
    return list(found.values())


def measure_relevance(
    attacker: Attacker, originals: Tensor, changed: Tensor, targets: Tensor, allowed: Tensor, asked: Options
) -> list[Relevance]:
    """For each counterfactual, how many regions elsewhere reach the target too, with a somewhat stronger change.

    `allowed` is each image's mask. A search that shows nothing, or misses in the region itself, measures nothing.
    """
    by_strength, found = defaultdict[int, list[int]](list), [Relevance()] * len(originals)
    for row, peak in enumerate((changed - originals).abs().flatten(1).amax(1).tolist()):
        by_strength[round(LEVELS * min(_HEADROOM * peak, asked.max_change or 1))].append(row)
    by_strength.pop(0, None)
    at_once = _at_once(originals.shape[1:].numel())
    for levels, rows in by_strength.items():
        for start in range(0, len(rows), at_once):
            trials = {}
            for row in rows[start : start + at_once]:
                region = (changed[row] != originals[row]).any(0).cpu().numpy()
                if others := other_regions(region, allowed[row].any(0).cpu().numpy()):
                    trials[row] = (
                        torch.from_numpy(np.stack([region, *others]))[:, None].to(allowed.device) & allowed[row]
                    )
            if not trials:
                continue
            owners = [row for row, masks in trials.items() for _ in masks]
            options = replace(
                asked, method=_Confined(), structure="pixel", target=targets[owners],
                max_change=min(levels / LEVELS, asked.max_change or 1), mask=torch.cat(list(trials.values())),
                local=False,
            )  # fmt: skip
            statuses = iter(attacker.run(originals[owners], None, options).status)
            for row, masks in trials.items():
                own, *elsewhere = (next(statuses) for _ in masks)
                if own == "success" and "inconclusive" not in elsewhere:
                    found[row] = Relevance(len(elsewhere), elsewhere.count("success"))
    return found


def add_relevance(run: Run, attacker: Attacker, asked: Options, device: torch.device) -> None:
    """Measure each of a run's counterfactuals that has not been measured yet, and store them all."""
    found = regions.read_relevance(run, trusted_only=True)
    left = [row for row in run.records if row.status == "success" and (row.index, row.method) not in found]
    at_once, attacker.progress = _at_once(int(np.prod(run.shape))), lambda share: None
    with progress_bar(
        f"Trying other regions for {counted(len(left), 'counterfactual')}", len(left), bool(left)
    ) as show:
        for start in range(0, len(left) or 1, at_once):
            if rows := left[start : start + at_once]:
                originals, changed = (
                    from_bytes(torch.from_numpy(np.stack([run.image(getattr(row, which)) for row in rows]))).to(device)
                    for which in ("original", "adversarial")
                )
                targets, allowed = torch.tensor([row.prediction for row in rows]), asked.threat(originals).mask
                measured = measure_relevance(attacker, originals, changed, targets, allowed, asked)
                found |= {(row.index, row.method): each for row, each in zip(rows, measured, strict=True)}
            regions.write_relevance(run, found)
            show(start + len(rows))


def _at_once(values: int) -> int:
    return max(_VALUES_AT_ONCE // values, 1)


@dataclass
class _State(Rows):
    delta: Tensor
    direction: Tensor
    step: Tensor


@dataclass(frozen=True, kw_only=True)
class _Confined(Method):
    """Projected descent with momentum, which may use every value inside the mask."""

    name: ClassVar[str] = "confined"
    summary: ClassVar[str] = "Whether the mask leaves room for any success."
    supports: ClassVar[Support] = Support((Structure.PIXEL,))
    usual_steps: ClassVar[int] = _STEPS

    def run(self, problem: Problem) -> None:
        zeros = torch.zeros_like(problem.images)
        state = _State(zeros, zeros, problem.each(_FIRST_STEP * problem.threat.max_change))
        repeat(self.step, problem.in_full_precision(), state, _STEPS, lambda part, _: part.found)

    def step(self, problem: Problem, state: _State) -> None:
        rounded = problem.rounded(state.delta)
        logits, gradient = problem.gradient(rounded, problem.goal.loss)
        problem.record(rounded, logits)
        unit = gradient / per_image(gradient.abs().sum((1, 2, 3))).clamp(min=1e-30)
        state.direction = _MOMENTUM * state.direction + unit
        state.delta = problem.clip(state.delta - per_image(state.step) * state.direction.sign())
        state.step = state.step * _STEP_DECAY
