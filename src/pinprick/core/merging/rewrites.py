"""Operators that hide elementwise work, or that a GPU runs poorly, written with others that give the same result.

Each rewrite takes `run`, which tapes a call, and the operator's arguments. It returns None where it does not apply.
Only views may be made without `run`.
"""

import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor

Run = Callable[..., Any]

_aten = torch.ops.aten
_IMAGE_CHANNELS = 4
_CHANNEL_GRAIN = 8  # Tensor cores want half-precision channels in multiples of this.


def _bias_apart(run: Run, given: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Any:
    if bias is None or given.ndim != 4:
        return None
    plain = run(_aten.convolution.default, given, weight, None, *geometry)
    return run(_aten.add_.Tensor, plain, bias.view(-1, 1, 1))


def _count(run: Run, values: Tensor, *axes: Any, **options: Any) -> Any:
    if values.dtype != torch.bool or options:
        return None
    ones = run(_aten._to_copy.default, values, dtype=torch.int32)
    return run(_aten._to_copy.default, run(_aten.sum.dim_IntList, ones, *axes, dtype=torch.int32), dtype=torch.int64)


def _on_a_copy(in_place: Any) -> Callable[..., Any]:
    return lambda run, values, *rest, **options: run(in_place, run(_aten.clone.default, values), *rest, **options)


def _image_gradient(run: Run, gradient: Tensor, given: Tensor, weight: Tensor, _: object, *geometry: Any) -> Any:
    """Through a strided first layer. Each place in a stride becomes a channel, since three leave tensor cores idle."""
    stride, padding, dilation, transposed, _, groups, wanted = geometry
    if given.ndim != 4 or given.shape[1] > _IMAGE_CHANNELS or transposed or groups > 1 or any(wanted[1:]):
        return None
    if set(dilation) != {1} or len(stride) != 2 or len(padding) != 2 or min(stride) == 1:
        return None
    (count, channels, height, width), (outputs, _, rows, columns) = given.shape, weight.shape
    (down, across), (top, left) = stride, padding
    taps = [math.ceil(rows / down), math.ceil(columns / across)]
    cells = [side + tap - 1 for side, tap in zip(gradient.shape[2:], taps, strict=True)]
    if top + height > cells[0] * down or left + width > cells[1] * across:
        return None  # The layer never reads the last pixels.
    spare = -channels % (_CHANNEL_GRAIN // math.gcd(_CHANNEL_GRAIN, down * across))
    margins = [0, taps[1] * across - columns, 0, taps[0] * down - rows, 0, spare]
    filters = run(_aten.constant_pad_nd.default, weight, margins).view(outputs, -1, taps[0], down, taps[1], across)
    filters = _dense(run, run(_aten.flip.default, filters, [2, 4]).permute(3, 5, 1, 2, 4, 0))
    filters = filters.view(-1, *taps, outputs).permute(0, 3, 1, 2)
    full = [tap - 1 for tap in taps]
    folded = run(_aten.convolution.default, gradient, filters, None, [1, 1], full, [1, 1], False, [0, 0], 1)
    pixels = _dense(run, folded.view(count, down, across, -1, *cells).permute(0, 4, 1, 5, 2, 3))
    pixels = pixels.view(count, cells[0] * down, cells[1] * across, -1)
    return _dense(run, pixels[:, top : top + height, left : left + width, :channels]).permute(0, 3, 1, 2), None, None


def _tile(given: Tensor, size: Sequence[int], stride: Sequence[int] = (), *rest: Any) -> Sequence[int] | None:
    """The size of a pooling's windows, if they tile a channels-last batch exactly."""
    if given.ndim != 4 or not given.is_contiguous(memory_format=torch.channels_last) or not given.is_floating_point():
        return None
    plain = all(set(sides) == {usual} for sides, usual in zip(rest, (0, 1), strict=False))  # Padding and dilation.
    if not plain or len(size) != 2 or list(stride or size) != list(size) or math.prod(size) > 9:
        return None
    return None if given.shape[2] % size[0] or given.shape[3] % size[1] else size


def _max_pool(run: Run, given: Tensor, *geometry: Any) -> Any:
    if (size := _tile(given, *geometry)) is None:
        return None
    values, places = given.permute(0, 2, 3, 1), _places(run, given)
    taps = [(slice(row, None, size[0]), slice(column, None, size[1])) for row, column in product(*map(range, size))]
    best = _dense(run, values[:, *taps[0]])
    place = _dense(run, places[taps[0]].expand_as(best))
    for tap in taps[1:]:
        value = values[:, *tap]
        # As in torch, the first of equals wins, and so does a NaN.
        wins = run(_aten.bitwise_or.Tensor, run(_aten.gt.Tensor, value, best), run(_aten.ne.Tensor, value, value))
        best, place = run(_aten.where.self, wins, value, best), run(_aten.where.self, wins, places[tap], place)
    best, place = best.permute(0, 3, 1, 2), place.permute(0, 3, 1, 2)
    return run(_aten.clone.default, best), run(_aten._to_copy.default, place, dtype=torch.int64)


def _max_pool_gradient(run: Run, gradient: Tensor, given: Tensor, *rest: Any) -> Any:
    *geometry, chosen = rest
    if (size := _tile(given, *geometry)) is None:
        return None
    places = _places(run, given).view(-1, size[0], gradient.shape[3], size[1], 1)
    gradient, chosen = (each.permute(0, 2, 3, 1)[:, :, None, :, None] for each in (gradient, chosen))
    zero = run(_aten.new_zeros.default, gradient, [])
    spread = run(_aten.where.self, run(_aten.eq.Tensor, chosen, places), gradient, zero)
    return _dense(run, spread).view(given.permute(0, 2, 3, 1).shape).permute(0, 3, 1, 2)


def _places(run: Run, given: Tensor) -> Any:
    """(H, W, 1): each pixel's number, as pooling counts them."""
    numbers = run(_aten.arange.default, given.shape[2:].numel(), dtype=torch.int32, device=given.device)
    return numbers.view(*given.shape[2:], 1)


def _dense(run: Run, values: Tensor) -> Any:
    return run(_aten.clone.default, values, memory_format=torch.contiguous_format)


REWRITES: dict[object, Callable[..., Any]] = {
    _aten.convolution.default: _bias_apart,
    _aten.convolution_backward.default: _image_gradient,
    _aten.max_pool2d_with_indices.default: _max_pool,
    _aten.max_pool2d_with_indices_backward.default: _max_pool_gradient,
    _aten.sum.dim_IntList: _count,
    _aten.scatter.value: _on_a_copy(_aten.scatter_.value),
    _aten.scatter.src: _on_a_copy(_aten.scatter_.src),
}
