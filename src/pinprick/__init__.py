"""Find the fewest pixels, or the smallest region, that change an image classifier's decision."""

from importlib import import_module
from typing import Any

# Names load on first use, so that `pinprick --help` answers without torch.
_EXPORTS = {
    "attacker": ["attack", "Attacker"],
    "result": ["Result"],
    "errors": ["InputError"],
    "ops.smooth_norms": ["osl0", "osl0_gradient", "lseap", "lseap_gradient"],
    "runs.evaluation": ["evaluate"],
    "explanation": ["explain"],
    "hardening": ["harden"],
    "exhaustive_search": ["exhaustive", "ExhaustiveResult"],
    "adapter": ["as_adv_lib"],
    "methods": [
        "Auto", "Atos", "AtosLinf", "Ead", "Jsma", "Pgd0", "Gsa", "StrAttack", "Homotopy", "FwNucl", "Gse",
        "SigmaZero", "Spgd", "SparseRs", "SparseFool", "CwL0", "GreedyFool", "OnePixel",
    ],
}  # fmt: skip
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}

__all__ = list(_MODULE_OF)
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'pinprick' has no attribute {name!r}")
    return getattr(import_module(f"pinprick.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
