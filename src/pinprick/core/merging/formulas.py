"""Torch's elementwise operators in C++, each with the roundings of its own CUDA kernel."""

import math
from typing import Any

import torch
from torch import Tensor

# For each number format: the type that holds it in memory, and the type in which it is computed.
TYPES = {
    torch.bool: ("bool", "bool"),
    torch.int32: ("int", "int"),
    torch.int64: ("wide", "wide"),
    torch.float16: ("unsigned short", "float"),
    torch.float32: ("float", "float"),
}

HELPERS = """
typedef long long wide;
template <class T> __device__ T mad(T a, T b, T c) { return a * b + c; }
__device__ float mad(float a, float b, float c) { return fmaf(a, b, c); }
template <class T> __device__ T larger(T a, T b) { return a != a || a > b ? a : b; }
template <class T> __device__ T smaller(T a, T b) { return a != a || a < b ? a : b; }
template <class T> __device__ T modulo(T a, T b) { T r = a % b; return r != 0 && (r < 0) != (b < 0) ? r + b : r; }
__device__ float finite(float a, float nan, float top, float bottom) {
    return a != a ? nan : a > 3.40282347e38f ? top : a < -3.40282347e38f ? bottom : a;
}
"""

POSITION = "position"  # The field for the element's own index.

# Other fields are the names in the operator's schema. They all come in the type in which it computes.
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_ANY_FORMAT = {
    **{name: f"{{self}} {sign} {{other}}" for name, sign in _COMPARISONS.items()},
    **dict.fromkeys(("clone", "_to_copy"), "{self}"),
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero"), "0"),
    **dict.fromkeys(("full", "full_like"), "{fill_value}"),
    "ones_like": "1",
    "scalar_tensor": "{s}",
    "fill": "{value}",
    "copy": "{src}",
    "add": "mad({alpha}, {other}, {self})",
    "sub": "mad(-{alpha}, {other}, {self})",
    "rsub": "mad(-{alpha}, {self}, {other})",
    "mul": "{self} * {other}",
    "neg": "-{self}",
    "sign": "(0 < {self}) - ({self} < 0)",
    "maximum": "larger({self}, {other})",
    "minimum": "smaller({self}, {other})",
    "where": "{condition} ? {self} : {other}",
    "masked_fill": "{mask} ? {value} : {self}",
}
_FLOATS = {
    **{name: f"{name}f({{self}})" for name in ("sqrt", "exp", "expm1", "log", "cos", "floor", "ceil")},
    "abs": "fabsf({self})",
    "round": "rintf({self})",
    "reciprocal": "1 / {self}",
    "div": "{self} / {other}",
    "addcmul": "{value} == 1 ? mad({tensor1}, {tensor2}, {self}) : mad({value}, {tensor1} * {tensor2}, {self})",
    "addcdiv": "mad({value}, {tensor1} / {tensor2}, {self})",
    "lerp": "fabsf({weight}) < 0.5f ? mad({weight}, {end} - {self}, {self}) : mad({self} - {end}, 1 - {weight}, {end})",
    "hardshrink": "fabsf({self}) <= {lambd} ? 0 : {self}",
    "relu": "larger({self}, 0.f)",
    "threshold_backward": "{self} <= {threshold} ? 0 : {grad_output}",
}
_INTEGERS = {
    "bitwise_and": "{self} & {other}",
    "bitwise_or": "{self} | {other}",
    "remainder": "modulo({self}, {other})",
    "floor_divide": "({self} - modulo({self}, {other})) / {other}",
}
# These hand on an operand as it is, so their result needs no rounding.
SELECTIONS = {_ANY_FORMAT[name] for name in ("clone", "copy", "maximum", "minimum", "where")} | {
    _FLOATS[name] for name in ("relu", "threshold_backward")
}


def number_format(name: str, arguments: dict[str, Any], result: Tensor) -> torch.dtype:
    """The format to which the operator converts its tensors."""
    if name in (*_COMPARISONS, "add", "sub", "mul") and "other" in arguments:
        return torch.result_type(arguments["self"], arguments["other"])
    return result.dtype


def formula(name: str, arguments: dict[str, Any], dtype: torch.dtype) -> str | None:
    """One element of the result, or None if this call is not known to be elementwise."""
    if dtype not in TYPES or arguments.get("rounding_mode") or arguments.get("decimals") or "out" in arguments:
        return None
    if name in (*_COMPARISONS, "pow") and dtype == torch.float16 and not _tensors_alone(arguments):
        return None  # Here alone torch rounds a plain number to half precision too.
    if name == "arange" and "start" not in arguments:
        return f"{{{POSITION}}}"
    if name in ("clamp", "clamp_min", "clamp_max"):
        raised = "{self}" if arguments.get("min") is None else "larger({self}, {min})"
        return raised if arguments.get("max") is None else f"smaller({raised}, {{max}})"
    if not dtype.is_floating_point:
        inverse = "!{self}" if dtype == torch.bool else "~{self}"
        return (_ANY_FORMAT | _INTEGERS | {"bitwise_not": inverse}).get(name)
    if name == "div" and not isinstance(divisor := arguments["other"], Tensor) and divisor:
        return f"{{self}} * (float){literal(1 / divisor)}"
    if name == "pow":
        exponent = arguments["exponent"]
        quicker = {2.0: "{self} * {self}", 0.5: "sqrtf({self})"}
        return quicker.get(math.nan if isinstance(exponent, Tensor) else exponent, "powf({self}, {exponent})")
    if name == "nan_to_num":
        most = torch.finfo(dtype).max
        usual = {"nan": 0.0, "posinf": most, "neginf": -most}
        stand_ins = (literal(value if arguments[key] is None else arguments[key]) for key, value in usual.items())
        return f"finite({{self}}, {', '.join(stand_ins)})"
    return (_ANY_FORMAT | _FLOATS).get(name)


def _tensors_alone(arguments: dict[str, Any]) -> bool:
    return all(isinstance(value, Tensor) and value.ndim for value in arguments.values())


def literal(number: float) -> str:
    return {"inf": "(1. / 0.)", "-inf": "(-1. / 0.)", "nan": "(0. / 0.)"}.get(repr(number), f"({number * 1!r})")
