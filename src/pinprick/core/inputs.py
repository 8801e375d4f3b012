"""Images, classes and limits as users give them, checked and made tensors."""

import math
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pinprick.core.threat import LEVELS, from_bytes
from pinprick.errors import InputError

Images = Tensor | NDArray[Any]  # (N, C, H, W) or (C, H, W), as floats in [0, 1] or uint8.
Classes = int | Sequence[int] | Tensor | NDArray[Any]  # One class index for each image, or one for all.
Mask = Tensor | NDArray[Any] | Sequence[Any]  # True where an image may change.

MOST_VALUES = 3 * 4096 * 4096  # One image may hold at most this many values.
_RANGE_SLACK = 1e-6  # Resizing or undoing a normalisation can leave values this far outside [0, 1].


def as_images(images: Images) -> Tensor:
    """(N, C, H, W) floats in [0, 1]. They keep their precision, which a model without weights of its own is fed."""
    batch = _tensor(images, "images")
    if batch.ndim not in (3, 4) or 0 in batch.shape[-3:]:
        raise InputError(f"images has shape {tuple(batch.shape)}: give (N, C, H, W) or (C, H, W).")
    batch = batch if batch.ndim == 4 else batch[None]
    if (values := math.prod(batch.shape[1:])) > MOST_VALUES:
        raise InputError(f"An image has {values:,} values and the limit is {MOST_VALUES:,}: resize it for the model.")
    if batch.dtype == torch.uint8:
        return from_bytes(batch).contiguous()
    if not batch.is_floating_point():
        raise InputError(f"images is {batch.dtype}: give floats in [0, 1] or uint8.")
    if not batch.isfinite().all():
        raise InputError("images holds NaN or infinite values: give floats in [0, 1] or uint8.")
    if len(batch) and (batch.min() < -_RANGE_SLACK or batch.max() > 1 + _RANGE_SLACK):
        remedy = "divide by 255" if batch.min() >= 0 and batch.max() > 20 else "give the plain pixels"
        raise InputError(
            f"images ranges from {batch.min():.4g} to {batch.max():.4g}, not within [0, 1]: "
            f"{remedy}, and put any normalisation inside the model."
        )
    return batch.clone(memory_format=torch.contiguous_format)


def as_classes(classes: Classes, what: str, count: int) -> Tensor:
    """(N,) class indices, from one for all images or one each."""
    indices = _tensor(classes, what)
    if indices.ndim == 2 and indices.shape[1] == 1:
        indices = indices[:, 0]
    if indices.shape != (count,) and not (indices.ndim == 0 and (what == "target" or count == 1)):
        raise InputError(f"{what} has shape {tuple(indices.shape)} for {count} images: give one class index each.")
    if indices.is_floating_point() and (indices != indices.round()).any():
        raise InputError(f"{what} holds fractions: give whole class indices.")
    return indices.long().expand(count).clone()


def as_tags(labels: Classes, own: Tensor) -> Tensor:
    """(N, tags) booleans, from multi-hot rows. One index says nothing of the other tags, for which `own` stands in."""
    given, (count, tags) = _tensor(labels, "labels").to(own.device), own.shape
    rows = given[:, None] if tags == 1 and given.ndim == 1 else given[None] if count == 1 and given.ndim == 1 else given
    if rows.shape == (count, tags):
        if ((rows != 0) & (rows != 1)).any():
            raise InputError("labels holds values other than 0 and 1: give 1 for each tag that an image has.")
        return rows.to(torch.bool, copy=True)
    if given.numel() != count:
        raise InputError(
            f"labels has shape {tuple(given.shape)} for {count} images of {tags} tags: give a row of 0 and 1 for each."
        )
    indices = check_known(as_classes(given, "labels", count), "labels", tags)
    return own.scatter(1, indices[:, None], True)


def as_rows(labels: Classes, count: int) -> Tensor:
    """Labels for a goal of the user's own: anything with a row for each image."""
    rows = _tensor(labels, "labels")
    rows = rows[None] if count == 1 and rows.ndim == 0 else rows
    if rows.shape[:1] != (count,):
        raise InputError(f"labels has shape {tuple(rows.shape)} for {count} images: give one row for each.")
    if rows.is_floating_point():
        return rows.to(torch.float32, copy=True)
    return rows.to(torch.bool if rows.dtype == torch.bool else torch.int64, copy=True)


def check_known(classes: Tensor, what: str, known: int) -> Tensor:
    unknown = classes[(classes < 0) | (classes >= known)]
    if len(unknown):
        raise InputError(f"{what} holds class {int(unknown[0])}, but the model has {known}: use 0 to {known - 1}.")
    return classes


def as_mask(mask: Mask | None, images: Tensor) -> Tensor:
    allowed = _tensor(True if mask is None else mask, "mask")
    if ((allowed != 0) & (allowed != 1)).any():
        raise InputError("mask holds values other than 0 and 1: give True where the image may change, as in mask > 0.")
    try:
        return allowed.to(images.device, torch.bool, copy=True).expand(images.shape)
    except RuntimeError:
        raise InputError(
            f"mask has shape {tuple(allowed.shape)}, which does not broadcast to the images' {tuple(images.shape)}: "
            "give (H, W), (C, H, W) or (N, 1, H, W)."
        ) from None


def as_max_change(max_change: Any) -> float:
    max_change = max_change.item() if isinstance(max_change, Tensor) and max_change.numel() == 1 else max_change
    if max_change is None:
        return 1.0
    # Below one grey level nothing could change, and every model would read as robust.
    if not isinstance(max_change, Real) or not 1 - 1e-4 <= float(max_change) * LEVELS <= LEVELS:
        raise InputError(f"max_change is {max_change!r}: give a number from 1/255 to 1, such as 8/255.")
    return float(max_change)


def as_count(value: Any, what: str, least: int) -> int | None:
    value = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) < 2**63:
        raise InputError(f"{what} is {value!r}: give a whole number, at least {least}.")
    return int(value)


def _tensor(value: Any, what: str) -> Tensor:
    try:
        return value.detach() if isinstance(value, Tensor) else torch.from_numpy(np.array(value, order="C"))
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{what} is a {type(value).__name__}, not an array of numbers: give a tensor.") from None


def check_keywords(function: str, given: Mapping[str, object], known: type) -> None:
    if unknown := given.keys() - known.__annotations__.keys():
        raise TypeError(f"{function}() got an unexpected keyword argument {min(unknown)!r}")
