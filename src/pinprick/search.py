"""From a posed problem to judged outcomes, whatever the model does on the way."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from pinprick.core import diagnostics, reasons
from pinprick.core.engine import Engine
from pinprick.core.limits import changed_image
from pinprick.core.method import Method
from pinprick.core.problem import Problem
from pinprick.core.rows import Rows, per_image
from pinprick.core.verdict import judge
from pinprick.errors import InputError, ModelError


@dataclass
class Outcome(Rows):
    adversarial: Tensor
    logits: Tensor
    success: Tensor
    forwards: Tensor
    backwards: Tensor

    @classmethod
    def untouched(cls, images: Tensor, logits: Tensor) -> "Outcome":
        none = torch.zeros(len(images), dtype=torch.int64, device=images.device)
        return cls(images.clone(), logits.clone(), none.bool(), none, none.clone())


def surviving(engine: Engine, rows: Tensor, work: Callable[[Tensor], None]) -> dict[int, str]:
    """Do the work for these rows. Out of memory halves the batch; a crash is narrowed down to its images.

    Returns the error of each image on which the model raises.
    """
    while True:
        try:
            work(rows)
        except MemoryError as error:
            if min(engine.batch_size, len(rows)) == 1:
                raise InputError("Out of memory with a single image: use a smaller size or a larger device.") from error
            engine.batch_size = min(engine.batch_size, len(rows)) // 2
            if len(rows) <= 2 * engine.batch_size + 1:
                continue
        except ModelError as error:
            if len(rows) == 1:
                return {int(rows): f"the model raised {error}"}
        else:
            return {}
        return {row: why for half in rows.chunk(2) for row, why in surviving(engine, half, work).items()}


def solve(method: Method, problem: Problem, clean_logits: Tensor) -> tuple[Outcome, list[str]]:
    """Run the method and judge what it found. An image that is no success and has a note is inconclusive."""
    engine = problem.engine
    engine.graphs.expect(len(problem), engine.batch_size)
    outcome = Outcome.untouched(problem.images, clean_logits)
    can_change = problem.movable.flatten(1).any(1) & (problem.limits.budget != 0)

    def run(rows: Tensor) -> None:
        with problem.only(rows) as part:
            method.run(part)
            part.confirm()

    def verdict(rows: Tensor) -> None:
        part = problem.take(rows)
        candidates = changed_image(part.images, part.ledger.best)
        success, logits = judge(engine, part.goal, part.limits, part.images, candidates)
        outcome.success[rows] = success
        outcome.adversarial[rows] = torch.where(per_image(success), candidates, part.images)
        outcome.logits[rows] = torch.where(success[:, None], logits, clean_logits[rows])

    crashes: dict[int, str] = {}
    if can_change.any() and (engine.differentiable or method.supports.scores_only):
        crashes |= surviving(engine, can_change.nonzero()[:, 0], run)
    if problem.found.any():
        crashes |= surviving(engine, problem.found.nonzero()[:, 0], verdict)
    outcome.forwards, outcome.backwards = problem.ledger.forwards, problem.ledger.backwards
    return outcome, _notes(method, problem, outcome.success, can_change, crashes)


def _notes(method: Method, problem: Problem, success: Tensor, can_change: Tensor, crashes: dict[int, str]) -> list[str]:
    ledger, engine, missed = problem.ledger, problem.engine, can_change & ~success
    blind = diagnostics.mostly_blind(ledger) | (not engine.differentiable)
    if method.supports.scores_only:
        # A method that never wants gradients misses none.
        blind = blind & can_change & method.supports.prefers_gradients
    grounds = {
        reasons.NOT_FINITE: missed & ledger.broken,
        reasons.SCORES_ONLY: blind & method.supports.scores_only,
        reasons.NO_GRADIENT: missed & blind,
        reasons.NOT_REPEATABLE: missed & (engine.draws > 1),
        reasons.REFUTED: missed & problem.found,
        reasons.TOO_FEW_STEPS: missed & (ledger.forwards == 0),
        reasons.NO_LIMIT: missed & problem.limits.vacuous(),
    }
    applies = torch.stack(list(grounds.values()), 1).tolist()
    notes = [next((note for note, holds in zip(grounds, row, strict=True) if holds), "") for row in applies]
    return [crashes[row] if row in crashes and missed[row] else note for row, note in enumerate(notes)]
