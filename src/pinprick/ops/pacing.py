"""How a method that adds or drops a few units at a time still gets there when it is given few steps."""

from torch import Tensor


def pace(size: Tensor, goal: Tensor | int, rounds: Tensor) -> Tensor:
    """The whole units by which `size` must change now, to reach `goal` in so many rounds of equal ratio.

    >>> import torch
    >>> pace(torch.tensor([10, 1000, 10]), torch.tensor([90, 10, 90]), torch.tensor([2, 2, 500])).tolist()
    [20.0, 900.0, 0.0]
    """
    size = size.clamp(min=1)
    return ((size * (goal / size) ** (1 / rounds.clamp(min=1)) - size).abs() + 1e-3).floor()
