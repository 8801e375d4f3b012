"""Choosing the best few positions of each image, with a different number for each and no wait for the host."""

import math

import torch
from torch import Tensor


def largest(scores: Tensor, count: Tensor, most: int | None = None) -> Tensor:
    """True at exactly the `count` (N,) largest scores of each image. A known bound, `most`, saves the full sort."""
    flat = scores.flatten(1)
    if flat.is_cpu:
        most = math.ceil(count.max().clamp(0, flat.shape[1] if most is None else most))  # Looking costs nothing here.
    order = flat.topk(flat.shape[1] if most is None else min(most, flat.shape[1])).indices
    wanted = torch.arange(order.shape[1], device=flat.device) < count[:, None]
    return torch.zeros_like(flat, dtype=torch.bool).scatter(1, order, wanted).view(scores.shape)
