"""Where a pipeline takes each row and column of a photo, measured by running it on a few made-up photos.

A resize, a crop, a flip and a border are all linear and act on each axis alone, so two matrices describe any mix of
them. Measuring those works alike for timm, transformers, torchvision, OpenCV and the user's own code.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import sparse
from torch import Tensor

from pinprick.core.codec import as_photo
from pinprick.core.decision import Box

Pipeline = Callable[[Image.Image], Tensor]  # From a photo to the model's (C, H, W) input, on the scale of [0, 1].
Values = NDArray[np.float64]

_MOST_ERROR = 0.5  # A twin that misses more than this share of the response to random stripes would mislead the search.
_MOST_CORNER_ERROR = 0.04  # The corner is a ninth of the photo, so a twin that misplaces it errs by far more.
_LEAST_ERROR = 1.5 / 255  # Rounding to 8 bits alone may account for this much.


def _cubic(distance: Values, slope: float) -> Values:
    """Keys's kernel. Pillow takes a slope of -0.5, and OpenCV and torch -0.75."""
    near = ((slope + 2) * distance - (slope + 3)) * distance**2 + 1
    return np.where(distance < 1, near, slope * (distance - 1) * (distance - 2) ** 2 * (distance < 2))


_KERNELS: list[Callable[[Values], Values]] = [
    lambda distance: (1 - distance).clip(0),
    partial(_cubic, slope=-0.5),
    partial(_cubic, slope=-0.75),
    lambda distance: np.sinc(distance) * np.sinc(distance / 3) * (distance < 3),
    lambda distance: np.where(distance <= 0.5, 1.0, 0.0),
]
_WIDEST_KERNEL = 3


@dataclass(frozen=True)
class Geometry:
    rows: Any  # A sparse (model's height, photo's height) matrix.
    columns: Any

    def source(self, box: Box) -> Box:
        """The part of the photo from which this box of the model's input was made."""
        left, right = sorted(_edges(self.columns, box[::2]))
        top, bottom = sorted(_edges(self.rows, box[1::2]))
        return left, top, right, bottom


def _edges(matrix: Any, edges: tuple[float, float]) -> list[float]:
    live = np.flatnonzero(abs(matrix).sum(1) > 0)
    centres = (matrix @ (np.arange(matrix.shape[1]) + 0.5))[live]
    line = np.polyfit(live + 0.5, centres, 1) if len(live) > 1 else (matrix.shape[1], 0)
    return [float(edge) for edge in np.polyval(line, edges)]


@lru_cache(maxsize=64)
def measure_geometry(pipeline: Pipeline, shape: tuple[int, ...]) -> Geometry | None:
    """The geometry for (C, H, W) photos, or None if the pipeline does something else to them."""
    mode = as_photo(np.zeros((shape[0], 1, 1))).mode

    def output(photo: Image.Image) -> Values:
        return np.asarray(pipeline(photo)[0].numpy(), np.float64)

    black, white = (output(Image.new(mode, (shape[2], shape[1]), (level,) * shape[0])) for level in (0, 255))
    live = white - black > 0.9  # A border does not respond to the photo.
    if not live.any():
        return None

    def response(axis: int, levels: Values) -> Values:
        """What becomes of a photo whose rows (axis 0) or columns (axis 1) have these levels; NaN on a border."""
        line = Image.fromarray(np.expand_dims(levels.round().astype(np.uint8), 1 - axis)).convert(mode)
        values = (output(line.resize((shape[2], shape[1]), Image.Resampling.NEAREST)) - black) * live
        return np.asarray(values.sum(1 - axis) / np.where(live.any(1 - axis), live.sum(1 - axis), np.nan))

    rows, columns = (_axis(partial(response, axis), shape[1 + axis]) for axis in (0, 1))
    if rows is None or columns is None:
        return None
    # Stripes cannot show whether the pipeline mixes the two axes, as a rotation does. A white corner can.
    down, across = (np.where(np.arange(side) < side / 3, 1.0, 0.0) for side in shape[1:])
    corner = Image.new(mode, (shape[2], shape[1]))
    corner.paste((255,) * shape[0], (0, 0, int(across.sum()), int(down.sum())))
    error = np.abs(np.outer(rows @ down, columns @ across) - (output(corner) - black))[live].mean()
    return Geometry(rows, columns) if error < _MOST_CORNER_ERROR else None


def _axis(response: Callable[[Values], Values], side: int) -> Any:
    """Of the usual kernels, at the measured positions, the one that best predicts what becomes of random stripes."""
    stripes = np.random.default_rng(0).choice([48.0, 208.0], side)
    observed = response(stripes)
    live = np.flatnonzero(np.isfinite(observed))
    start, step = _positions(response, side, live)
    # Most pipelines resize to a whole number of pixels and crop at a whole pixel, which gives the positions exactly.
    whole_step = np.copysign(side / max(round(side / max(abs(step), 1e-9)), 1), step)
    middle = start + step * live.mean()
    whole_start = (round((middle + 0.5) / whole_step - live.mean() - 0.5) + 0.5) * whole_step - 0.5
    candidates = [
        _matrix(kernel, width, first + its_step * live, live, (len(observed), side))
        for first, its_step in ((whole_start, whole_step), (start, step))
        for width in {1.0, max(abs(its_step), 1.0)}  # Antialiasing widens the kernel to the step.
        for kernel in _KERNELS
    ]
    errors = [np.std((matrix @ stripes / 255 - observed)[live]) for matrix in candidates]
    fits = min(errors) <= max(_MOST_ERROR * np.std(observed[live]), _LEAST_ERROR)
    return candidates[int(np.argmin(errors))] if fits else None


def _positions(response: Callable[[Values], Values], side: int, live: NDArray[np.intp]) -> tuple[float, float]:
    """The place in the photo that output 0 looks at, and the step to the next, read off a ramp of grey levels."""
    low, high = 0.0, max(side - 1.0, 1.0)
    while True:
        places = low + (high - low) * response(np.interp(np.arange(side), [low, high], [0, 255]))[live]
        # At the photo's edge the kernel is cut off, which bends the ramp.
        inner = (places > 0.5) & (places < side - 1.5)
        inner = inner if inner.sum() >= 2 else np.ones_like(inner)
        step, start = (
            np.polyfit(live[inner], places[inner], 1) if inner.sum() >= 2 else (side, places[0] - side * live[0])
        )
        # A long, thin photo is mostly cropped away, and 256 levels over all of it would hardly tell the rest apart.
        margin = (high - low) / 100 + _WIDEST_KERNEL * max(abs(step), 1)
        if places.max() - places.min() + 2 * margin > (high - low) / 2:
            return float(start), float(step)
        low, high = places.min() - margin, places.max() + margin


def _matrix(
    kernel: Callable[[Values], Values], width: float, centres: Values, live: NDArray[np.intp], shape: tuple[int, int]
) -> Any:
    radius = int(np.ceil(_WIDEST_KERNEL * width))
    sources = np.floor(centres).astype(int)[:, None] + np.arange(-radius, radius + 2)
    weights = kernel(np.abs(sources - centres[:, None]) / width) * (sources >= 0) * (sources < shape[1])
    weights = weights / np.where(weights.any(1), weights.sum(1), 1)[:, None]
    outputs, used = np.broadcast_to(live[:, None], sources.shape), np.abs(weights) > 1e-9
    return sparse.csc_array((weights[used], (outputs[used], sources[used])), shape)
