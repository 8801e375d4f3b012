"""Kernels for a CPU, each for one shape of input, with their weights laid out in advance as oneDNN wants them.

torch lays a weight out anew in every call, and gives a single small image to a slower kernel. The operators here are
those that `torch.compile` emits for a frozen model; calling them directly needs no compiler. The best layout depends on
the batch size, and a wrong one is converted slowly in every call.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, pixel_shuffle

_ONEDNN = torch.ops.mkldnn
_NO_ACTIVATION: tuple[str, list[float], str] = ("none", [], "")
_NARROW = 4  # So few channels leave most of a vector register empty.

Kernel = Callable[[Tensor], Tensor]


class Geometry(NamedTuple):
    padding: Sequence[int] = (0, 0)
    stride: Sequence[int] = (1, 1)
    dilation: Sequence[int] = (1, 1)
    groups: int = 1


def supported(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and _ONEDNN._is_mkldnn_bf16_supported())


def product(weight: Tensor, bias: Tensor | None, given: Sequence[int]) -> Kernel:
    packed = _ONEDNN._reorder_linear_weight(weight.contiguous(), math.prod(given[:-1]))
    multiply = _ONEDNN._linear_pointwise.default
    return lambda features: multiply(features, packed, bias, *_NO_ACTIVATION)


def convolution(weight: Tensor, bias: Tensor | None, geometry: Geometry, given: Sequence[int]) -> Kernel:
    packed = _ONEDNN._reorder_convolution_weight(_channels_last(weight), *geometry, given)
    convolve = _ONEDNN._convolution_pointwise.default
    return lambda features: convolve(_channels_last(features), packed, bias, *geometry, *_NO_ACTIVATION)


def convolution_gradient(weight: Tensor, geometry: Geometry, given: Sequence[int]) -> Kernel:
    """The transpose, which takes a gradient back to an input of the `given` shape."""
    padding, stride, dilation, groups = geometry
    spans = [given[2 + axis] + 2 * padding[axis] - dilation[axis] * (weight.shape[2 + axis] - 1) - 1 for axis in (0, 1)]
    output = (given[0], len(weight), spans[0] // stride[0] + 1, spans[1] // stride[1] + 1)
    if given[1] <= _NARROW and stride[0] == stride[1] > 1 and groups == 1 and max(dilation) == 1:
        return _by_phases(weight, geometry, given, output)
    unread = (spans[0] % stride[0], spans[1] % stride[1])  # The last rows and columns, which a stride skips.
    reverse = (padding, unread, stride, dilation, groups)
    packed = _ONEDNN._reorder_convolution_transpose_weight(_channels_last(weight), *reverse, output)
    spread = _ONEDNN._convolution_transpose_pointwise.default
    return lambda gradient: spread(_channels_last(gradient), packed, None, *reverse, *_NO_ACTIVATION)


def _by_phases(weight: Tensor, geometry: Geometry, given: Sequence[int], output: Sequence[int]) -> Kernel:
    """A strided first layer's gradient, with each of the stride² offsets as channels of its own: a wide convolution."""
    (outputs, colours, height, width), (top, left), stride = weight.shape, geometry.padding, geometry.stride[0]
    rows, columns = math.ceil(height / stride), math.ceil(width / stride)
    whole = pad(weight, (0, columns * stride - width, 0, rows * stride - height))
    phases = whole.reshape(outputs, colours, rows, stride, columns, stride).flip(2, 4).permute(1, 3, 5, 0, 2, 4)
    spread = convolution(phases.flatten(0, 2), None, Geometry((rows - 1, columns - 1)), output)

    def back(gradient: Tensor) -> Tensor:
        padded = pixel_shuffle(spread(gradient), stride)
        return pad(padded, (-left, given[3] + left - padded.shape[3], -top, given[2] + top - padded.shape[2]))

    return back


def _channels_last(features: Tensor) -> Tensor:
    return features.contiguous(memory_format=torch.channels_last)
