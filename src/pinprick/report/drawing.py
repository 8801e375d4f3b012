"""Pictures of a change, as 8-bit (H, W, C) arrays. Nothing is clipped or smoothed: one pixel may be the whole story."""

import base64
import io
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

Pixels = NDArray[np.uint8]

MARK = "#ffb000"  # Amber and dark grey differ in lightness, so no colour vision is needed.
OTHER_MARK = "#d9f0ff"  # For the boxes of the classes that are not attacked.
LONGEST_SIDE = 640  # Larger images are shown reduced.
_SMALL_SIDE = 64  # In an image up to this size, a single pixel is visible without a ring.
_FEW = 8
_WEAKEST, _STRONGEST = np.array([235, 120, 0]), np.array([255, 226, 90])
_HEAT = np.array([[16, 18, 38], [86, 36, 122], [190, 62, 98], [250, 148, 40], [255, 246, 180]])


class Ring(NamedTuple):
    """A circle, in pixels from the top left corner of the image."""

    x: float
    y: float
    radius: float


def visible(image: Pixels) -> Pixels:
    """Three channels: an image that is not RGB is shown as the mean of its channels."""
    return image if image.shape[2] == 3 else image.mean(2, keepdims=True).round().astype(np.uint8).repeat(3, 2)


def strength(original: Pixels, result: Pixels) -> NDArray[np.int16]:
    """(H, W): the largest change at each pixel, in grey levels."""
    return np.asarray(np.abs(result.astype(np.int16) - original).max(2))


def reduced(original: Pixels, result: Pixels) -> tuple[Pixels, Pixels]:
    """Both images within `LONGEST_SIDE`. Each block is stood for by its most changed pixel, so that none is lost."""
    step, blocks = _blocks(strength(original, result))
    down, across = np.divmod(blocks.argmax(2), step)
    rows, columns = step * np.arange(len(blocks))[:, None] + down, step * np.arange(blocks.shape[1]) + across
    return original[rows, columns], result[rows, columns]


def pooled(values: NDArray[Any]) -> NDArray[Any]:
    """(H, W) amounts within `LONGEST_SIDE`: the largest of each block."""
    return np.asarray(_blocks(values)[1].max(2))


def marked(original: Pixels, result: Pixels) -> Pixels:
    """The changed pixels in amber, brighter the larger their change, on a dark copy of the original."""
    amounts = strength(original, result)[..., None]
    backdrop = 20 + original.mean(2, keepdims=True) // 16 * 5  # Sixteen greys make a small PNG.
    marks = _WEAKEST + (_STRONGEST - _WEAKEST) * (amounts / max(amounts.max(), 1))
    return np.asarray(np.where(amounts > 0, marks, backdrop), np.uint8)


def rings(original: Pixels, result: Pixels) -> list[Ring]:
    """Circles round the changes that are small enough to miss; none if there are so many that they show anyway."""
    side = max(original.shape[:2])
    clusters, count = ndimage.label(strength(original, result) > 0, np.ones((3, 3)))
    if count > (side if side > _SMALL_SIDE else _FEW):
        return []
    radius, found = max(side / (22 if count <= _FEW else 50), 2.2), list[Ring]()
    for rows, columns in ndimage.find_objects(clusters):
        x, y = (columns.start + columns.stop) / 2, (rows.start + rows.stop) / 2
        reach = math.hypot(rows.stop - rows.start, columns.stop - columns.start) / 2
        if reach < radius * 0.7 and all(math.hypot(x - ring.x, y - ring.y) + reach > radius for ring in found):
            found.append(Ring(x, y, radius))
    return found


def outline(original: Pixels, result: Pixels) -> list[tuple[int, int, int, int]]:
    """The pixel edges (x0, y0, x1, y1) round the changed region. Unchanged specks inside it count as part of it."""
    region = ndimage.binary_fill_holes(
        ndimage.binary_closing(np.pad(strength(original, result) > 0, 1), np.ones((2, 2)))
    )
    level = np.argwhere(region[1:, 1:-1] != region[:-1, 1:-1]).tolist()
    upright = np.argwhere(region[1:-1, 1:] != region[1:-1, :-1]).tolist()
    return [(x, y, x + 1, y) for y, x in level] + [(x, y, x, y + 1) for y, x in upright]


def amplified(original: Pixels, result: Pixels) -> Pixels:
    """The signed change about mid-grey, with its largest value at full contrast."""
    change = visible(result).astype(np.float32) - visible(original)
    return np.asarray((128 + 127 * change / max(np.abs(change).max(), 1)).round(), np.uint8)


def heat(values: NDArray[Any]) -> Pixels:
    """(H, W) amounts, from dark at zero to light at the largest. The square root keeps small ones in sight."""
    amounts = values.astype(np.float64)
    place = np.sqrt(amounts / (amounts.max() or 1)) * (len(_HEAT) - 1)
    return np.stack([np.interp(place, range(len(_HEAT)), channel) for channel in _HEAT.T], 2).astype(np.uint8)


def softened(values: NDArray[Any]) -> NDArray[Any]:
    """In a large image, single pixels are spread until they can be seen. A small image stays as it is."""
    side = max(values.shape)
    return np.asarray(ndimage.gaussian_filter(values.astype(np.float64), side / 150 if side > _SMALL_SIDE else 0))


def saliency(values: NDArray[np.float32]) -> Pixels:
    """A (C, H, W) saliency map, summed over its channels. It is black if there is none."""
    total = pooled(np.nan_to_num(values, posinf=0).sum(0))
    return heat(softened(total)) if total.any() else np.zeros((*total.shape, 3), np.uint8)


def data_uri(image: Pixels) -> str:
    file = io.BytesIO()
    Image.fromarray(visible(image)).save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def _blocks(values: NDArray[Any]) -> tuple[int, NDArray[Any]]:
    """The side of the blocks that bring (H, W) values within `LONGEST_SIDE`, and the values of each block."""
    height, width = values.shape
    step = math.ceil(max(height, width) / LONGEST_SIDE)
    padded = np.pad(values, ((0, -height % step), (0, -width % step)))
    blocks = padded.reshape(-1, step, padded.shape[1] // step, step).swapaxes(1, 2)
    return step, blocks.reshape(*blocks.shape[:2], -1)
