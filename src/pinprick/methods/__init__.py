"""The table of methods, and the check that one can honour a call."""

from collections.abc import Callable

from pinprick.core.goal import Goal, TargetClass, TopClass
from pinprick.core.method import Method, Support
from pinprick.core.structure import Structure
from pinprick.errors import InputError
from pinprick.methods.atos import Atos, AtosLinf
from pinprick.methods.auto import Auto as Auto
from pinprick.methods.brusle import Brusle
from pinprick.methods.cw_l0 import CwL0
from pinprick.methods.ead import Ead
from pinprick.methods.fwnucl import FwNucl
from pinprick.methods.greedyfool import GreedyFool
from pinprick.methods.gsa import Gsa
from pinprick.methods.gse import Gse
from pinprick.methods.homotopy import Homotopy
from pinprick.methods.jsma import Jsma
from pinprick.methods.one_pixel import OnePixel
from pinprick.methods.pgd0 import Pgd0
from pinprick.methods.saa import Saa
from pinprick.methods.sigma_zero import SigmaZero
from pinprick.methods.sparse_evo import SparseEvo
from pinprick.methods.sparse_rs import SparseRs
from pinprick.methods.sparsefool import SparseFool
from pinprick.methods.spgd import Spgd
from pinprick.methods.strattack import StrAttack

_TABLE: list[type[Method]] = [
    Auto, Atos, AtosLinf, Ead, Jsma, Pgd0, Gsa, StrAttack, Homotopy, FwNucl, Gse,
    SigmaZero, Spgd, SparseRs, SparseFool, CwL0, GreedyFool, OnePixel, Saa, Brusle, SparseEvo,
]  # fmt: skip
METHODS = {method.name: method for method in _TABLE}


def method_named(name: object) -> Method:
    """The method of this name, with its default settings."""
    key = name.strip().lower().replace("_", "-") if isinstance(name, str) else None
    if key not in METHODS:
        raise InputError(f"method is {name!r}: use one of {', '.join(METHODS)}, or settings such as pinprick.Atos().")
    return METHODS[key]()


def check_support(method: Method, structure: str | None, goal: Goal, max_change: bool, mask: bool) -> Structure:
    """Return the structure to attack in, or raise an error that names the methods which can honour the call."""
    if structure is not None and structure not in list(Structure):
        raise InputError(f"structure is {structure!r}: use one of {', '.join(Structure)}.")
    unit = method.supports.structures[0] if structure is None else Structure(structure)
    needs: dict[str, Callable[[Support], bool]] = {
        f"structure {unit.value!r}": lambda support: unit in support.structures,
        "a target": lambda support: support.targets or not goal.targeted,
        f"the goal {type(goal).__name__}": lambda support: support.any_goal or type(goal) in (TopClass, TargetClass),
        "max_change": lambda support: support.max_change or not max_change,
        "a mask": lambda support: support.mask or not mask,
    }
    for need, honoured in needs.items():
        if not honoured(method.supports):
            able = ", ".join(name for name, other in METHODS.items() if honoured(other.supports))
            raise InputError(f"{method.name} does not support {need}. These methods do: {able}.")
    return unit
