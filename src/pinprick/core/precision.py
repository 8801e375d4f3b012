"""What coarser arithmetic does: how far a GPU's TF32 moves a model's margins, and whether a CPU has bf16.

By default cuDNN computes float32 convolutions in TF32, which keeps 10 bits of each operand's mantissa.
"""

import timeit
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pinprick.core.classifier import Classifier
from pinprick.core.outputs import Output, operator_name

_DEVIATIONS = 5
_MEDIAN_TO_DEVIATION = 2.1  # From the median size of a normal error to the deviation of a difference of two.
_MOST_DRIFT = 0.01  # A few images near the boundary have no spread to measure against.
_DETUNING = 1.37  # Moves the rounding off TF32's own grid, so that it shows on a GPU as well.


class _RoundedConvolutions(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if operator_name(func) in ("conv2d", "convolution"):
            args = (*map(_rounded, args[:2]), *args[2:])
        return func(*args, **(kwargs or {}))


def _rounded(operand: Tensor) -> Tensor:
    if operand.dtype != torch.float32:
        return operand
    bits = (operand * _DETUNING).view(torch.int32)
    return ((bits + 0x1000) & ~0x1FFF).view(torch.float32) / _DETUNING


def tf32_drift(classifier: Classifier, sample: Tensor, logits: Tensor) -> float:
    """Several standard deviations of the error in a difference of two logits, over the logits' spread."""
    with _RoundedConvolutions():
        errors = classifier.logits(sample, len(sample)) - logits
    deviation = (2 * errors.var(1)).nanmean().sqrt()
    if classifier.output is Output.DETECTIONS:
        # Absent detections do not move at all, and faint ones come and go, so only the median error says anything.
        deviation = _MEDIAN_TO_DEVIATION * errors.abs().masked_fill(errors == 0, torch.nan).nanmedian()
    drift = _DEVIATIONS * deviation / (logits.amax(1) - logits.amin(1)).nanmean()
    return float(drift.nan_to_num(0).clamp(max=_MOST_DRIFT))


@cache
def bf16_is_native() -> bool:
    """Whether this CPU has instructions for bf16. torch has no public way to ask, but emulation is far slower."""
    seconds = []
    for dtype in (torch.bfloat16, torch.float32):
        features, weight = (torch.ones(shape, dtype=dtype, device="cpu") for shape in ((4, 64, 16, 16), (64, 64, 3, 3)))
        seconds.append(min(timeit.repeat(partial(torch.conv2d, features, weight), repeat=5, number=1)))
    return seconds[0] < seconds[1]
