"""The table of methods, and the check that one can honour a call."""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path

from pinprick.core.method import Method, Support
from pinprick.core.structure import Structure
from pinprick.errors import InputError

_FILES = {
    "auto": "Auto", "atos": "Atos AtosLinf", "ead": "Ead", "jsma": "Jsma", "pgd0": "Pgd0", "gsa": "Gsa",
    "strattack": "StrAttack", "homotopy": "Homotopy", "fwnucl": "FwNucl", "gse": "Gse", "sigma_zero": "SigmaZero",
    "spgd": "Spgd", "sparse_rs": "SparseRs", "sparsefool": "SparseFool", "cw_l0": "CwL0", "greedyfool": "GreedyFool",
    "one_pixel": "OnePixel",
}  # fmt: skip
METHODS: dict[str, type[Method]] = {}
for _file, _classes in _FILES.items():
    if True:
        for _class in _classes.split():
            globals()[_class] = getattr(import_module(f"pinprick.methods.{_file}"), _class)
            METHODS[globals()[_class].name] = globals()[_class]


def method_named(name: object) -> Method:
    """The method's default settings."""
    key = name.strip().lower().replace("_", "-") if isinstance(name, str) else None
    if key not in METHODS:
        raise InputError(f"method is {name!r}: use one of {', '.join(METHODS)}, or settings such as pinprick.Atos().")
    return METHODS[key]()


def check_support(method: Method, structure: str | None, target: bool, max_change: bool, mask: bool) -> Structure:
    """The structure to attack in. Refuses, naming the methods that can, whatever this method cannot honour."""
    if structure is not None and structure not in list(Structure):
        raise InputError(f"structure is {structure!r}: use one of {', '.join(Structure)}.")
    unit = method.supports.structures[0] if structure is None else Structure(structure)
    needs: dict[str, Callable[[Support], bool]] = {
        f"structure {unit.value!r}": lambda support: unit in support.structures,
        "a target": lambda support: support.targets or not target,
        "max_change": lambda support: support.max_change or not max_change,
        "a mask": lambda support: support.mask or not mask,
    }
    for need, honoured in needs.items():
        if not honoured(method.supports):
            able = ", ".join(name for name, other in METHODS.items() if honoured(other.supports))
            raise InputError(f"{method.name} does not support {need}. These methods do: {able}.")
    return unit
