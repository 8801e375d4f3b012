"""A run's goal, from a user's words. Only those load a goal's code, never a stored run's."""

import sys
from contextlib import redirect_stdout
from pathlib import Path

from pinprick.core.goal import Goal
from pinprick.driver.options import check_goal
from pinprick.errors import InputError
from pinprick.sources.code_files import module_in
from pinprick.text.words import one_line


def goal_from(given: Goal | str | None) -> Goal | None:
    """The goal itself, or the one that FILE.py:NAME names: an instance, or a class or function that makes one."""
    if not isinstance(given, str):
        return None if given is None else check_goal(given)
    file, _, name = given.strip().rpartition(":")
    if not (path := Path(file).expanduser().resolve()).is_file():
        raise InputError(f"--goal is {given!r}: give FILE.py:NAME, with a file that exists.")
    try:
        with redirect_stdout(sys.stderr):
            found = getattr(module_in(path), name.removesuffix("()"))
            goal = found if isinstance(found, Goal) else found()
    except (Exception, SystemExit) as error:
        raise InputError(f"--goal {given} does not load: {one_line(error)}") from error
    return check_goal(goal)
