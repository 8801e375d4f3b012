"""Top-k selection with a different k for each image, which does not synchronise with the GPU."""

import math

import torch
from torch import Tensor


def largest(scores: Tensor, count: Tensor, most: int | None = None) -> Tensor:
    """A mask of exactly the `count` (N,) largest scores of each image. `most`, a bound on it, avoids a full sort."""
    order, ranks = _top_indices(scores, count, most)
    return _scattered(ranks < count[:, None], order, scores)


def graded(scores: Tensor, first: Tensor, count: Tensor, rest: float, most: int | None = None) -> Tensor:
    """Like `largest`, with weights: the `first` (N,) largest scores get 1, and the others of the `count` get `rest`."""
    order, ranks = _top_indices(scores, count, most)
    return _scattered(torch.where(ranks < first[:, None], 1, rest * (ranks < count[:, None])), order, scores)


def picked(values: Tensor, indices: Tensor) -> Tensor:
    """Each image's entries of (N, S, ...) values at its own (N, M) indices."""
    return values.take_along_dim(indices.view(*indices.shape, *[1] * (values.ndim - 2)), 1)


def _top_indices(scores: Tensor, count: Tensor, most: int | None) -> tuple[Tensor, Tensor]:
    flat = scores.flatten(1)
    most = flat.shape[1] if most is None else min(most, flat.shape[1])
    if flat.is_cpu:
        most = math.ceil(count.max().clamp(0, most))  # On a CPU, reading the counts needs no synchronisation.
    return flat.topk(most).indices, torch.arange(most, device=flat.device)


def _scattered(values: Tensor, order: Tensor, scores: Tensor) -> Tensor:
    blank = torch.zeros(scores.flatten(1).shape, dtype=values.dtype, device=scores.device)
    return blank.scatter_(1, order, values).view(scores.shape)
