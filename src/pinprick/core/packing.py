"""Frozen layers for a CPU, which run on kernels that are prepared once for each shape of input."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from pinprick.core import onednn, winograd
from pinprick.core.onednn import Geometry, Kernel

_FEWEST_MULTIPLICATIONS = 200_000  # Per image. Below it, a call from Python costs more than it saves.

Weights = Callable[[], tuple[Tensor, Tensor | None]]  # Asked for anew with each shape, so that no third copy is kept.
_Plan = Callable[[torch.Size], Kernel]


def suits(layer: nn.Conv2d | nn.Linear, given: Tensor, output: Tensor) -> bool:
    """Whether this is a plain layer, large enough in a call like this one to gain."""
    if "forward" in vars(layer) or output.numel() * layer.weight.shape[1:].numel() < _FEWEST_MULTIPLICATIONS:
        return False
    if type(layer) is nn.Conv2d:
        return layer.padding_mode == "zeros" and isinstance(layer.padding, tuple) and given.ndim == 4
    return type(layer) is nn.Linear


def pack(layer: nn.Conv2d | nn.Linear, weights: Weights, dtype: torch.dtype) -> None:
    """Make the layer compute with these weights and this bias, in place of its own."""

    def plan(shape: torch.Size, *, backward: bool) -> Kernel:
        weight, bias = (None if each is None else each.detach().to(dtype) for each in weights())
        assert weight is not None
        if isinstance(layer, nn.Linear):
            return onednn.product(weight.T, None, shape) if backward else onednn.product(weight, bias, shape)
        assert isinstance(layer.padding, tuple)
        geometry = Geometry(layer.padding, layer.stride, layer.dilation, layer.groups)
        way = winograd if winograd.pays(weight, geometry, shape) else onednn
        kernel: Kernel = (
            way.convolution_gradient(weight, geometry, shape)
            if backward
            else way.convolution(weight, bias, geometry, shape)
        )
        return kernel

    ahead = lru_cache(maxsize=1)(lambda shape: plan(shape, backward=False))
    back = lru_cache(maxsize=1)(lambda shape: plan(shape, backward=True))

    def forward(features: Tensor) -> Any:
        features = features.to(dtype)
        return _Frozen.apply(features, ahead, back) if features.requires_grad else ahead(features.shape)(features)

    vars(layer)["forward"] = forward  # The layer stays in its place, for parents that read its attributes.


class _Frozen(torch.autograd.Function):
    """The input gradient of a linear map needs nothing from the forward pass but its shape."""

    @staticmethod
    def forward(context: Any, features: Tensor, ahead: _Plan, back: _Plan) -> Tensor:
        context.back, context.shape = back, features.shape
        return ahead(features.shape)(features.detach()).detach()  # Autograd forbids an in-place activation on a view.

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.back(context.shape)(gradient), None, None
