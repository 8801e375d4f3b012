"""Choosing the best few positions of each image, with a different number for each and no wait for the host."""

import math

import torch
from torch import Tensor


def largest(scores: Tensor, count: Tensor, most: int | None = None) -> Tensor:
    """True at exactly the `count` (N,) largest scores of each image. A known bound, `most`, saves the full sort."""
    order, ranks = _leaders(scores, count, most)
    return _placed(ranks < count[:, None], order, scores)


def graded(scores: Tensor, first: Tensor, count: Tensor, rest: float, most: int | None = None) -> Tensor:
    """As `largest`, in numbers: 1 at the `first` (N,) largest scores, and `rest` at the others of the `count`."""
    order, ranks = _leaders(scores, count, most)
    return _placed(torch.where(ranks < first[:, None], 1, rest * (ranks < count[:, None])), order, scores)


def _leaders(scores: Tensor, count: Tensor, most: int | None) -> tuple[Tensor, Tensor]:
    flat = scores.flatten(1)
    most = flat.shape[1] if most is None else min(most, flat.shape[1])
    if flat.is_cpu:
        most = math.ceil(count.max().clamp(0, most))  # Looking costs nothing here.
    return flat.topk(most).indices, torch.arange(most, device=flat.device)


def _placed(values: Tensor, order: Tensor, scores: Tensor) -> Tensor:
    blank = torch.zeros(scores.flatten(1).shape, dtype=values.dtype, device=scores.device)
    return blank.scatter_(1, order, values).view(scores.shape)
