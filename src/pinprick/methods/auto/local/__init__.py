"""A local search on the model's answers alone: each query exchanges a few units of the change for new ones.

`pool.py` holds the change and what each of its units is worth, and `scout.py` picks the new units. `scores.py` and
`labels.py` each have the step for one kind of answer.
"""

import math
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from pinprick.core.guide import Guide
from pinprick.core.loop import at_one_unit, repeat
from pinprick.core.problem import Problem
from pinprick.methods.auto.local.pool import MOST_UNITS, Pool

AnyPool = TypeVar("AnyPool", bound=Pool)

_QUERIES_PER_GRADIENT = 40
_FEWEST_FOR_A_GRADIENT = 10  # A gradient costs as much as three queries, which fewer than these cannot repay.
_SLOT_GROWTH = 4  # The slots grow by this factor, because each number of them needs its own CUDA graph.


def search(problem: Problem, pool: AnyPool, queries: Tensor, allowance: float, guide: Guide | None) -> AnyPool:
    """Take so many queries for each image, within the allowance. Now and then `guide` gives the scout a gradient."""
    queries = queries.minimum(problem.queries_left(allowance))
    guide = guide if int(queries.max()) >= _FEWEST_FOR_A_GRADIENT else None
    pool.scout.guided = guide is not None
    while (going := (queries > 0) & ~problem.satisfied & ~at_one_unit(problem, pool)).any():
        wanted = max(1.5 * int(pool.size.max()), _SLOT_GROWTH**2)
        pool = pool.with_room(min(_SLOT_GROWTH ** math.ceil(math.log(wanted, _SLOT_GROWTH)), MOST_UNITS))
        if guide is not None:
            pool = repeat(_consult, replace(problem, guide=guide), pool, going.long(), allowance=allowance)
        now = queries.clamp(0, _QUERIES_PER_GRADIENT)
        pool = repeat(type(pool).step, problem, pool, now, at_one_unit, allowance=allowance, price=1 / 3)
        queries = queries - now
    return pool


def _consult(problem: Problem, pool: Pool) -> None:
    logits, pull = problem.linearise(pool.units.change(problem))
    heading = problem.goal.kind.heading(logits, problem.goal.classes, torch.zeros_like(logits), problem.scale)
    pool.scout.follow(problem, pull(heading))
