"""Between a goal and what run.json says of it."""

from dataclasses import fields, is_dataclass

from pinprick.core.goal import Goal, TopClass
from pinprick.core.goals.tags import Tags
from pinprick.core.goals.top_k import TopK
from pinprick.core.goals.vanish import Vanish
from pinprick.errors import InputError
from pinprick.runs.manifest import GoalRecord
from pinprick.runs.stored import Run
from pinprick.text.words import printable


def described_goal(goal: Goal | None) -> GoalRecord | None:
    """None stands for the top class. A subclass of one of our goals is the user's own, since it may decide anything."""
    if goal is None or isinstance(goal, TopClass):
        return None
    if type(goal) is TopK:
        return GoalRecord(kind="top-k", k=goal.k)
    if type(goal) is Tags or type(goal) is Vanish:
        return GoalRecord(kind="tags" if type(goal) is Tags else "vanish", threshold=goal.threshold)
    values: dict[str, object] = (
        {each.name: getattr(goal, each.name) for each in fields(goal)} if is_dataclass(goal) else {}
    )
    plain = ", ".join(f"{key}={value!r}" for key, value in values.items() if isinstance(value, int | float | str))
    return GoalRecord(kind="own", name=printable(type(goal).__name__ + (f"({plain})" if plain else ""))[:200])


def goal_of(run: Run, own: Goal | None = None) -> Goal | None:
    """The run's goal; None if it is about the top class. A run holds no code, so a user's goal must be given as `own`.

    Raises:
        InputError: `own` is missing, or is not the run's goal.
    """
    stored = run.settings.goal
    if own is not None:
        if (given := described_goal(own)) != stored:
            raise InputError(f"The goal is {given}, and the run's is {stored or 'the top class'}: give the run's own.")
        return own
    if stored is None:
        return None
    if stored.kind == "own":
        raise InputError(f"This run was made with a goal of its own, {stored}: name it, as in --goal FILE.py:NAME.")
    return TopK(stored.k) if stored.kind == "top-k" else (Tags if stored.kind == "tags" else Vanish)(stored.threshold)
