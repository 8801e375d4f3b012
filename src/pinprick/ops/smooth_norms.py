"""ATOS's two regularisers: OSL0, a smooth count of changed groups, and LSEAp, a smooth largest change.

Each takes (N, C, H, W) and gives one value per image, or (C, H, W) and gives one value. Autograd goes through the
values; the closed-form gradients beside them are cheaper.
"""

import torch
from torch import Tensor

from pinprick.core.structure import Structure
from pinprick.errors import InputError
from pinprick.ops.box_filter import spread, window_sums


def osl0(delta: Tensor, sigma: float | Tensor, structure: str = "pixel", window: int = 4, stride: int = 1) -> Tensor:
    """The overlapping smoothed ℓ0 norm, Σ_groups (1 − exp(−‖Δ_group‖² / 2σ²)) (equation 4).

    A group is an element, a pixel, or for "region" a `window` × `window` square of pixels at each `stride`. Windows
    shrink to fit the image, and a last one lies flush with the edge wherever the stride would leave pixels out.
    `sigma` is one number or one per image.

    >>> delta = torch.zeros(3, 8, 8)
    >>> delta[:, 4, 4] = 0.5
    >>> [round(float(osl0(delta, 0.01, structure))) for structure in ("element", "pixel", "region")]
    [3, 1, 16]
    """
    energy = _group_sums(delta.square(), structure, window, stride)
    return -torch.expm1(-energy / (2 * _variance(sigma, delta))).sum((-3, -2, -1))


def osl0_gradient(
    delta: Tensor, sigma: float | Tensor, structure: str = "pixel", window: int = 4, stride: int = 1
) -> Tensor:
    """Δ/σ² times the sum, over the groups that hold each value, of exp(−‖Δ_group‖² / 2σ²) (equation 5)."""
    variance = _variance(sigma, delta)
    idle = _exp(_group_sums(delta.square(), structure, window, stride) / (-2 * variance))
    if structure == Structure.REGION:
        height, width = delta.shape[-2:]
        idle = spread(idle, height, width, window, stride).contiguous()
    return delta * (idle / variance)


def lseap(delta: Tensor, p: float = 1e4) -> Tensor:
    """(1/p) · ln Σ exp(p·|Δ_i|), which exceeds ‖Δ‖∞ by at most ln(n)/p.

    Definition 2.2 leaves out the largest value, which it subtracts for stability and treats as a constant. With it
    put back, the function approximates the norm, and its true gradient is the definition's.

    >>> round(float(lseap(torch.tensor([[[0.1, -0.5, 0.3]]]))), 4)
    0.5
    """
    return (p * _magnitudes(delta, p)).logsumexp(-1) / p


def lseap_gradient(delta: Tensor, p: float = 1e4) -> Tensor:
    """sgn(Δ) · softmax(p·|Δ|) (definition 2.2)."""
    amounts = _magnitudes(delta, p)
    weights = _exp(p * (amounts - amounts.amax(-1, keepdim=True)))
    return delta.sign() * (weights / weights.sum(-1, keepdim=True)).view(delta.shape)


def _exp(exponent: Tensor) -> Tensor:
    """exp, kept well above the denormal numbers, on which a CPU is many times slower."""
    return exponent.clamp(min=-600 if exponent.dtype == torch.float64 else -50).exp()


def _magnitudes(delta: Tensor, p: float) -> Tensor:
    _check_shape(delta)
    if not p > 0:
        raise InputError(f"p is {p}: give a positive number.")
    return delta.abs().flatten(-3)


def _check_shape(delta: Tensor) -> None:
    if delta.ndim not in (3, 4):
        raise InputError(f"delta has shape {tuple(delta.shape)}: give (N, C, H, W) or (C, H, W).")


def _variance(sigma: float | Tensor, delta: Tensor) -> float | Tensor:
    if isinstance(sigma, Tensor):
        return sigma.square().reshape(-1, *[1] * (delta.ndim - 1))
    if not sigma > 0:
        raise InputError(f"sigma is {sigma}: give a positive number.")
    return sigma**2


def _group_sums(values: Tensor, structure: str, window: int, stride: int) -> Tensor:
    _check_shape(values)
    if structure not in list(Structure):
        raise InputError(f"structure is {structure!r}: use one of {', '.join(Structure)}.")
    if structure == Structure.ELEMENT:
        return values
    pixels = values.sum(-3, keepdim=True)
    if structure == Structure.PIXEL:
        return pixels
    if not 1 <= stride <= window:
        raise InputError(f"window is {window} and stride {stride}: keep 1 ≤ stride ≤ window, or pixels fall between.")
    return window_sums(pixels, window, stride)
