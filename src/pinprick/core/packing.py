"""Frozen layers for a CPU, which run on kernels that are prepared once for each shape of input."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pinprick.core import onednn, winograd
from pinprick.core.onednn import Geometry, Kernel

_FEWEST_MULTIPLICATIONS = 200_000  # Per image. Below it, a call from Python costs more than it saves.

Weights = Callable[[], tuple[Tensor, Tensor | None]]  # Asked for anew with each shape, so that no third copy is kept.


def suits(layer: nn.Conv2d | nn.Linear, given: Tensor, output: Tensor) -> bool:
    """Whether this is a plain layer, large enough in a call like this one to gain."""
    if "forward" in vars(layer) or output.numel() * layer.weight.shape[1:].numel() < _FEWEST_MULTIPLICATIONS:
        return False
    if type(layer) is nn.Conv2d:
        return layer.padding_mode == "zeros" and isinstance(layer.padding, tuple) and given.ndim == 4
    return type(layer) is nn.Linear


def pack(layer: nn.Conv2d | nn.Linear, weights: Weights, dtype: torch.dtype) -> None:
    """Make the layer compute with these weights and this bias, in place of its own."""
    ahead, back = (_Latest(partial(_kernel, layer, weights, dtype, backward)) for backward in (False, True))

    def forward(features: Tensor) -> Any:
        features = features.to(dtype)
        return _Frozen.apply(features, ahead, back) if features.requires_grad else ahead(features.shape)(features)

    vars(layer)["forward"] = forward  # The layer stays in its place, for parents that read its attributes.


def _kernel(layer: Any, weights: Weights, dtype: torch.dtype, backward: bool, given: torch.Size) -> Kernel:
    weight, bias = weights()
    weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
    if isinstance(layer, nn.Linear):
        return onednn.product(weight.T, None, given) if backward else onednn.product(weight, bias, given)
    geometry = Geometry(layer.padding, layer.stride, layer.dilation, layer.groups)
    quicker = winograd.pays(weight, geometry, given)
    if backward:
        return (winograd.convolution_gradient if quicker else onednn.convolution_gradient)(weight, geometry, given)
    return (winograd.convolution if quicker else onednn.convolution)(weight, bias, geometry, given)


class _Latest:
    """The kernel for the latest shape. Unlike in a cache, the one before it goes first, and leaves its memory free."""

    def __init__(self, prepare: Callable[[torch.Size], Kernel]) -> None:
        self.prepare, self.kept = prepare, dict[torch.Size, Kernel]()

    def __call__(self, given: torch.Size) -> Kernel:
        if given not in self.kept:
            self.kept.clear()
            with torch.autocast("cpu", enabled=False):  # The model may have its own.
                self.kept[given] = self.prepare(given)
        return self.kept[given]


class _Frozen(torch.autograd.Function):
    """The input gradient of a linear map needs nothing from the forward pass but its shape."""

    @staticmethod
    def forward(context: Any, features: Tensor, ahead: _Latest, back: _Latest) -> Tensor:
        context.back, context.shape = back, features.shape
        return ahead(features.shape)(features.detach()).detach()  # Autograd forbids an in-place activation on a view.

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.back(context.shape)(gradient), None, None
