"""A user's own attack, from FILE.py:NAME or from Python. Only a user's own words load one, never a stored run's."""

import hashlib
import inspect
import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from weakref import WeakKeyDictionary

from pinprick.core.method import Method, Support
from pinprick.driver.function_attack import FunctionAttack, from_adv_lib
from pinprick.errors import InputError
from pinprick.sources.code_files import module_in
from pinprick.text.words import one_line

_FILE_DIGESTS = WeakKeyDictionary[type[Method], str]()


def own_method(given: object) -> Method | None:
    """The method that FILE.py:NAME, a subclass of `Method` or a function stands for; None for anything else."""
    if not isinstance(given, str):
        return _as_method(given) if callable(given) or isinstance(given, Method) else None
    file, _, name = given.strip().rpartition(":")
    if given.strip().lower().endswith(".py"):
        raise InputError(f"--method is {given!r}: add the name of the attack in it, as in {given.strip()}:attack.")
    if not file.lower().endswith(".py"):
        return None
    if not (path := Path(file).expanduser().resolve()).is_file():
        raise InputError(f"--method names {path}, which does not exist.")
    try:
        with redirect_stdout(sys.stderr):
            module = module_in(path)
    except (Exception, SystemExit) as error:
        raise InputError(f"--method {given} does not load: {one_line(error)}") from error
    found = getattr(module, name := name.removesuffix("()"), None)
    if not (callable(found) or isinstance(found, Method)):
        raise InputError(f"{path} has no attack {name!r}: name a function, or a subclass of pinprick.Method.")
    method = _as_method(found, name)
    if code_digest(method) is not None:
        _FILE_DIGESTS[type(method)] = hashlib.sha256(path.read_bytes()).hexdigest()
    return method


def code_digest(method: Method) -> str | None:
    """What tells an edited attack from the one that a run holds; None for Pinprick's own methods."""
    kind = type(method)
    if kind.__module__.startswith("pinprick.methods."):
        return None
    if kind in _FILE_DIGESTS:
        return _FILE_DIGESTS[kind]
    code = method.code if isinstance(method, FunctionAttack) else kind
    try:
        text = inspect.getsource(code)
    except (OSError, TypeError):  # A class in a notebook has no source, and nor has anything typed at a prompt.
        compiled = getattr(kind.run if code is kind else code, "__code__", None)
        constants = compiled and [each for each in compiled.co_consts if not inspect.iscode(each)]
        text = repr(compiled and (compiled.co_code, compiled.co_names, constants))
    captured = _captured(kind.function) if issubclass(kind, FunctionAttack) else ""
    return hashlib.sha256((text + captured).encode()).hexdigest()


def _captured(function: object) -> str:
    """The plain values that a partial or a closure holds, which make another attack of the same source."""
    values = [*function.args, *function.keywords.values()] if isinstance(function, partial) else []
    code = function.func if isinstance(function, partial) else function
    values += inspect.getclosurevars(code).nonlocals.values() if inspect.isfunction(code) else ()
    return repr([value for value in values if isinstance(value, int | float | str | Method | None)])


def _as_method(found: object, name: str | None = None) -> Method:
    if isinstance(found, type) and issubclass(found, Method):
        try:
            found = found()
        except TypeError as error:
            raise InputError(f"{name or found} needs `run`, and a default for each setting: {error}.") from None
    if not isinstance(found, Method):
        assert callable(found)
        return from_adv_lib(found, name)
    if not (isinstance(getattr(found, "name", None), str) and isinstance(getattr(found, "supports", None), Support)):
        raise InputError(
            f"{type(found).__name__} needs the class attributes `name` and `supports`, as in "
            "supports = pinprick.Support((pinprick.Structure.PIXEL,))."
        )
    return found
