"""From --set KEY=VALUE to a method's fields."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any, get_type_hints

from pinprick.core.method import Method, kinds_of
from pinprick.errors import InputError
from pinprick.sources.typed import fraction

_TRUTHS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def with_settings(methods: Sequence[Method], assignments: Sequence[str]) -> list[Method]:
    """KEY=VALUE goes to each method that has the setting, and METHOD.KEY=VALUE, which wins, to one."""
    changes: dict[int, dict[str, Any]] = {id(method): {} for method in methods}
    given: dict[tuple[str, str], str] = {}
    for assignment in sorted(assignments, key=lambda text: "." in text.partition("=")[0]):
        path, equals, text = (piece.strip() for piece in assignment.partition("="))
        owner, _, key = path.lower().rpartition(".")
        addressed = [each for each in methods if _plain(owner) in ("", _plain(each.name))]
        if not equals:
            raise InputError(f"--set is {assignment!r}: write KEY=VALUE or METHOD.KEY=VALUE.")
        if not addressed:
            raise InputError(f"--set {path} is for a method that is not run: add --method {owner}.")
        if not (takers := [method for method in addressed if _plain(key) in map(_plain, _keys(method))]):
            known = "; ".join(f"{method.name} has {', '.join(_keys(method))}" for method in addressed)
            raise InputError(f"--set names {key!r}, which is no setting: {known}.")
        if given.setdefault((_plain(owner), _plain(key)), text) != text:
            raise InputError(f"--set {path} is given twice, with different values: give it once.")
        for method in takers:
            name = next(each for each in _keys(method) if _plain(each) == _plain(key))
            changes[id(method)][name] = _value(text, kinds_of(get_type_hints(type(method))[name]), path)
    return [replace(method, **changes[id(method)]) for method in methods]


def _plain(name: str) -> str:
    return name.lower().replace("_", "-")


def _keys(method: Method) -> list[str]:
    return [setting.name for setting in fields(method)]


def _value(text: str, kinds: list[Any], path: str) -> Any:
    """Text that fits none of the kinds is passed on, and the method says what it wants instead."""
    word = text.lower()
    if word in kinds:
        return word
    if word == "none":
        return None
    if bool in kinds and word in _TRUTHS:
        return _TRUTHS[word]
    if int not in kinds and float not in kinds:
        return text
    number = fraction(text, f"--set {path}")
    return int(number) if int in kinds and number.is_integer() else number
