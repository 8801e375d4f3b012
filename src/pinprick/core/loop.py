"""How a step is repeated: in batches whose slots refill as images finish, eagerly or as a CUDA graph.

A step takes the problem and a `Rows` state and rebinds the state's fields, keeping their shapes and types. So that it
can be captured it never waits for the host: no `.item()`, no boolean indexing, no branch on a tensor's value. It is a
function or a settings object's method, not a closure, so that its graph is found again for the next batch.
"""

import math
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from pinprick.core import graphs
from pinprick.core.problem import Problem
from pinprick.core.rows import Rows

State = TypeVar("State", bound=Rows)

STRETCH = 20  # Steps between two looks from the host.


def repeat(
    step: Callable[[Problem, State], None],
    problem: Problem,
    state: State,
    steps: int | Tensor,
    finished: Callable[[Problem, State], Tensor] | None = None,
    *,
    allowance: float | Tensor = math.inf,
    price: float = 1.0,
) -> State:
    """The state after `steps` steps (one number, or one per image).

    An image leaves early once `finished` says so or its budget is met. On a GPU that is noticed only at the end of a
    stretch, so a step must do no harm to a finished image. No step is taken, at its `price`, that could bring the
    ledger's `spent` above `allowance`.
    """

    def done(part: Problem, its_state: State) -> Tensor:
        said = part.each(False) if finished is None else finished(part, its_state)
        return said if part.limits.budget is None else said | part.found

    state = state.map(torch.clone)
    left = problem.each(0) + steps
    confirmation = 0 if problem.exact else problem.engine.draws / 3
    while True:
        room = torch.minimum(left, (allowance - confirmation - problem.ledger.spent) / price + 1e-3)
        rows = ((room >= 1) & ~done(problem, state)).nonzero()[: problem.engine.batch_size, 0]
        if len(rows) == 0:
            return state
        most = min(STRETCH, int(room[rows].min()))
        held = state.take(rows)
        with problem.only(rows) as part:
            taken = part.engine.graphs.advance(step, part, held, most) if graphs.offered(rows.device) else 0
            if not taken:
                while taken < most and not (taken and rows.is_cpu and done(part, held).any()):
                    step(part, held)
                    taken += 1
            part.confirm()
        state.put(rows, held)
        left[rows] -= taken
        problem.engine.on_steps(taken * len(rows))
