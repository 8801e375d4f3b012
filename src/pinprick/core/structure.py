"""The unit in which a change is counted."""

from enum import StrEnum

from torch import Tensor


class Structure(StrEnum):
    """An element is one channel value, a pixel all channels at one position, a region a few compact blobs of pixels."""

    ELEMENT = "element"
    PIXEL = "pixel"
    REGION = "region"

    def total(self, values: Tensor) -> Tensor:
        """Sum (N, C, H, W) values within each unit. The result broadcasts back over the images."""
        return values if self is Structure.ELEMENT else values.sum(1, keepdim=True)

    def changed(self, delta: Tensor) -> Tensor:
        return self.total(delta.abs()) > 0

    def size(self, delta: Tensor) -> Tensor:
        """The number of changed units in each image."""
        return self.changed(delta).sum((1, 2, 3))
