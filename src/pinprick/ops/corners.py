"""Changes that take every value to one end of its box."""

import torch
from torch import Tensor


def random_corners(low: Tensor, high: Tensor) -> Tensor:
    """The lowest or the highest change of each value, with equal chances."""
    return torch.where(torch.rand_like(low) < 0.5, low, high)
