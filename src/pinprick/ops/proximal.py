"""Proximal maps of the penalties that make a change sparse."""

from torch import Tensor


def soft_threshold(values: Tensor, amount: float | Tensor) -> Tensor:
    """sign(v) · max(|v| − amount, 0): the u that minimises ½(u − v)² + amount·|u|.

    >>> import torch
    >>> soft_threshold(torch.tensor([-3.0, 0.5, 2.0]), 1.0).tolist()
    [-2.0, 0.0, 1.0]
    """
    return values - values.clamp(-amount, amount)  # type: ignore[arg-type]
