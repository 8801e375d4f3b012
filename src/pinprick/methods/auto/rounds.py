"""The long search for the images that still stand above their budget.

Descents win on some defended models, and searches on scores on others. So both compete for each image, in rounds:
whichever has come nearer to the goal runs in every round, and the other in every third. Each new start aims at another
wrong class, and the nearest miss of all, the champion, is improved further. The nearer an image is to its goal, the
more steps it gets.
"""

import math
from dataclasses import dataclass, replace
from itertools import count

import torch
from torch import Tensor

from pinprick.core.guide import Guide
from pinprick.core.outputs import Output
from pinprick.core.problem import Problem
from pinprick.core.rows import Rows, per_image
from pinprick.methods.auto import descent, local, rivals, sprays
from pinprick.methods.auto.local.scores import ScorePool
from pinprick.methods.auto.recipe import Recipe

_LEAST_STEPS = 500  # Even an image that seems far out of reach gets this many.
_QUERIES = 300  # The champion takes this many in a round.
_TRAILING_TURN = 3
_EXACT_TURNS = 2  # The first rounds ask the user's own model, and not a quicker form of it.
_RISE_PER_UNIT, _START_PER_UNIT = 5, 60  # The queries for each unit in which a change grows, and those of a new start.
_FIRST_DESCENT, _DESCENT_GROWTH = 60, 1.15  # The steps of the first round's descent, and the factor for each later one.
_ORDER = (0, 1, 2, 0, 3, 1, 4, 0, 2, 5, 1, 6, 0, 3, 7, 8)  # The rank of the direction that each new start takes.
_HANDOVER = 90  # The nearest miss of a descent gets this many queries before it meets the champion.


@dataclass
class _Standing(Rows):
    champion: ScorePool
    directions: Tensor
    by_descents: Tensor  # The smallest shortfall that each kind of search has reached.
    by_scores: Tensor

    def direction(self, rows: Tensor, number: int) -> Tensor:
        """The direction for the start of this number. Each has its turn, but the likeliest have more."""
        return self.directions[rows, _ORDER[number % len(_ORDER)] % self.directions.shape[1]]

    def challenge(self, rows: Tensor, challenger: ScorePool) -> None:
        """Put the challengers for these rows in the champions' place, where they are nearer to the goal."""
        capacity = max(challenger.capacity, self.champion.capacity)
        self.champion = self.champion.with_room(capacity).map(torch.clone)
        challenger = replace(challenger.with_room(capacity), direction=torch.zeros_like(challenger.direction))
        challenger.remeasure()
        wins = (challenger.shortfall < self.champion.shortfall[rows]).nonzero()[:, 0]
        self.champion.put(rows[wins], challenger.take(wins))


def search(problem: Problem, allowance: float, recipe: Recipe | None, guide: Guide | None) -> None:
    """Search until each image meets its budget or has had its share. Without a recipe there are no descents."""
    budget, ledger, started = problem.wanted_size or 1, problem.ledger, problem.ledger.spent
    rise = min(_RISE_PER_UNIT * budget, int(problem.queries_left(allowance).max()) / 10)
    scored = _for_scores(problem, 0)
    # A success that is not much too large is pared down. Otherwise a new change is grown.
    champion = ScorePool.start(scored, ledger.best * per_image(ledger.cost <= 2 * budget + 2), rise)
    directions, _ = problem.goal.kind.directions(scored.clean_logits, problem.goal.classes, rivals.MOST)
    standing = _Standing(champion, directions, champion.gap.clone(), champion.gap.clone())
    turns_per_start = math.ceil(_START_PER_UNIT * budget / _QUERIES)

    for turn in count():
        closed = 1 - standing.champion.shortfall.minimum(standing.by_descents) / standing.champion.gap
        nearness = closed.nan_to_num(0).maximum(budget / ledger.cost).clamp(0, 1)
        share = started + ((allowance - started) * nearness**2).clamp(min=_LEAST_STEPS)
        going, before = ~problem.satisfied & (ledger.spent < share), ledger.forwards.sum()
        descents_lead, both = standing.by_descents < standing.by_scores, turn % _TRAILING_TURN == 0

        scored, chosen = _for_scores(problem, turn), going & (~descents_lead | both | (recipe is None))
        _improve_champion(scored, standing, chosen, turn, allowance, guide)
        starts, waiting = divmod(turn + 1, turns_per_start)
        if starts >= 2 and not waiting:
            _start_on_scores(scored, standing, chosen & ~problem.satisfied, starts - 2, allowance, guide)
        if recipe is not None:
            chosen = going & ~problem.satisfied & (descents_lead | both) & ~problem.misled
            _start_descent(problem, standing, chosen, turn, allowance, recipe)
        if ledger.forwards.sum() == before and both:
            return


def _for_scores(problem: Problem, turn: int) -> Problem:
    if problem.engine.judge.classifier.output is Output.LABELS:
        return problem  # Only the guide has scores.
    return problem.on_own_model() if turn < _EXACT_TURNS or problem.guide.surrogate else problem


def _improve_champion(
    problem: Problem, standing: _Standing, chosen: Tensor, turn: int, allowance: float, guide: Guide | None
) -> None:
    before = standing.champion.shortfall
    if turn == _EXACT_TURNS:
        standing.champion.remeasure()
    standing.champion = local.search(problem, standing.champion, _QUERIES * chosen, allowance, guide)
    # The champion may have come from a descent, so the search on scores is credited only with what it has added.
    gained = (before - standing.champion.shortfall).nan_to_num(0, 0, 0).clamp(min=0)
    standing.by_scores = standing.champion.shortfall.clone() if turn == 0 else standing.by_scores - gained


def _start_on_scores(
    problem: Problem, standing: _Standing, chosen: Tensor, number: int, allowance: float, guide: Guide | None
) -> None:
    rows, budget = chosen.nonzero()[:, 0], problem.wanted_size or 1
    for part in problem.among(chosen):
        direction, queries = standing.direction(rows, number), _START_PER_UNIT * budget
        start = sprays.nearest_blob(part, budget, queries // 3, allowance, direction)
        # A goal with a single direction may have it only as a first-order guess, so there the margin itself leads.
        pool = ScorePool.start(part, start, direction=direction if standing.directions.shape[1] > 1 else None)
        pool = local.search(part, pool, part.each(queries - queries // 3), allowance, guide)
        standing.by_scores[rows] = standing.by_scores[rows].minimum(pool.shortfall)
        standing.challenge(rows, pool)


def _start_descent(
    problem: Problem, standing: _Standing, chosen: Tensor, turn: int, allowance: float, recipe: Recipe
) -> None:
    chosen = chosen & (problem.ledger.spent + 3 < allowance)
    rows, budget = chosen.nonzero()[:, 0], problem.wanted_size or 1
    for part in problem.among(chosen):
        direction = standing.direction(rows, turn)
        slope = rivals.slope_along(part, direction)
        state = descent.start(part, replace(recipe, most_units=budget), slope, part.each(float(budget)), direction)
        state.heat((allowance - part.ledger.spent).floor().clamp(max=round(_FIRST_DESCENT * _DESCENT_GROWTH**turn)))
        state = descent.descend(part, state, allowance)
        scored = _for_scores(part, _EXACT_TURNS)
        pool = local.search(scored, ScorePool.start(scored, state.miss), part.each(_HANDOVER), allowance, part.guide)
        # A surrogate's own shortfall says nothing about the user's model.
        reached = pool.shortfall if part.guide.surrogate else state.nearest
        standing.by_descents[rows] = standing.by_descents[rows].minimum(reached)
        standing.challenge(rows, pool)
