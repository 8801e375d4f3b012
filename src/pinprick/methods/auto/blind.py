"""`auto` where gradients are missing or of no use: sprays find a first success, and a local search makes it small."""

from collections.abc import Iterator

import torch

from pinprick.core.guide import Guide
from pinprick.core.outputs import Output
from pinprick.core.problem import Problem
from pinprick.core.structure import Structure
from pinprick.methods.auto import local, rounds, sprays, swaps
from pinprick.methods.auto.local.labels import LabelPool
from pinprick.methods.auto.local.pool import MOST_UNITS, Pool
from pinprick.methods.auto.local.scores import ScorePool

_SPRAYS, _SPRAYS_ON_LABELS = 16, 60
# On scores a new change is grown from nothing, so that it reaches the goal after this share of the queries, or at
# most this many. Paring a spray down instead would spend most queries on units that are not kept.
_RISE, _LONGEST_RISE = 0.5, 600
_NEARLY_THERE = 0.25  # A grown change that still lacks more than this share of the gap gives way to the spray.
_QUERIES, _PATIENCE = 200, 1200  # The size is looked at after so many queries, and has settled after so many more.


def lists_its_units(problem: Problem) -> bool:
    """Whether a local search suits the problem. A region, or a very large change, needs the swaps."""
    return problem.structure is not Structure.REGION and (problem.wanted_size or 1) <= MOST_UNITS


def search(problem: Problem, allowance: float, guide: Guide | None, *, settles: bool) -> None:
    """Search within the allowance. With `settles`, an image stops once its size has long stayed the same."""
    if not lists_its_units(problem):
        swaps.search(problem, allowance)
        return
    ledger, queries = problem.ledger, int(problem.queries_left(allowance).max())
    responses = ledger.responses.clone()
    sprays.search(problem, min(_SPRAYS, queries // 5 + 1), allowance)
    # One-hot rows are bare labels too. Their margin has the clean image's size, whether they are fooled or not.
    same_size = torch.isclose(ledger.latest.abs(), problem.goal.margin(problem.clean_logits).abs())
    flat = ((ledger.responses == responses) & same_size) | (problem.engine.judge.classifier.output is Output.LABELS)
    # Bare labels cannot say how far a photo's twin errs, so they are asked through the real pipeline.
    for part in problem.on_own_model(real=True).among(flat & ~problem.satisfied):
        sprays.search(part, min(_SPRAYS_ON_LABELS, queries // 8), allowance)
        sprays.search(part, queries // 2, allowance, until_found=True)
        for small in _listed(part, allowance):
            _shrink(small, LabelPool.start(small), allowance, guide, settles)
    for part in problem.among(~flat & ~problem.satisfied):
        if part.wanted_size is None:
            _on_scores(part, queries, allowance, guide, settles)
        else:
            rounds.search(part, allowance, None, guide)


def _on_scores(problem: Problem, queries: int, allowance: float, guide: Guide | None, settles: bool) -> None:
    grown = problem.each(False)
    # A faint change needs so many units that it could not be grown a few at a time.
    if problem.threat.max_change > 0.5:
        rise = min(_RISE * queries, _LONGEST_RISE)
        pool = ScorePool.start(problem, torch.zeros_like(problem.images), rise)
        pool = local.search(problem, pool, problem.each(int(1.4 * rise)), allowance, guide)
        grown = problem.found & (pool.shortfall < _NEARLY_THERE * (pool.gap + 0.1 * problem.scale))
        for part in problem.among(grown):
            _shrink(part, pool.take(grown.nonzero()[:, 0]), allowance, guide, settles)
    for part in problem.among(~grown):
        for small in _listed(part, allowance):
            _shrink(small, ScorePool.start(small, small.ledger.best), allowance, guide, settles)


def _listed(problem: Problem, allowance: float) -> Iterator[Problem]:
    """Let the swaps find a success that is small enough for a local search, and yield the images that have one."""
    swaps.search(problem, allowance, until=MOST_UNITS)
    return problem.among(problem.ledger.cost <= MOST_UNITS)


def _shrink(problem: Problem, pool: Pool, allowance: float, guide: Guide | None, settles: bool) -> None:
    ledger, last_gain = problem.ledger, problem.ledger.forwards.clone()
    while True:
        size, before = ledger.cost.clone(), ledger.forwards.sum()
        settled = settles & (ledger.forwards - last_gain > (last_gain / 2).clamp(min=_PATIENCE))
        pool = local.search(problem, pool, _QUERIES * ~settled, allowance, guide)
        last_gain = torch.where(ledger.cost < size, ledger.forwards, last_gain)
        if ledger.forwards.sum() == before:
            return
