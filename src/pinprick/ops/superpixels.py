"""Groups of like, neighbouring pixels, found by SLIC: sums within them, and values spread back over them."""

from dataclasses import dataclass

import torch
from skimage import segmentation  # It loads on first use.
from torch import Tensor

from pinprick.core.rows import Rows

_FEWEST_PIXELS = 4  # In a superpixel, on average.


@dataclass
class Superpixels(Rows):
    labels: Tensor  # (N, 1, H, W): each pixel's group.
    count: int  # No image has more groups.

    @classmethod
    def of(cls, images: Tensor, wanted: int) -> "Superpixels":
        wanted = min(wanted, max(1, images.shape[2:].numel() // _FEWEST_PIXELS))
        planes = [segmentation.slic(image, wanted, start_label=0, channel_axis=0) for image in images.cpu().numpy()]
        labels = torch.stack([torch.from_numpy(plane).long() for plane in planes])[:, None]
        return cls(labels.to(images.device), int(labels.max()) + 1)

    def total(self, values: Tensor) -> Tensor:
        """(N, C, H, W) values as (N, groups) sums."""
        # A GPU adds in no fixed order. In float64 that does not show in the float32 result.
        pixels = values.sum(1).flatten(1).double()
        return pixels.new_zeros(len(values), self.count).scatter_add(1, self.labels.flatten(1), pixels).float()

    def spread(self, values: Tensor) -> Tensor:
        """(N, groups) values as (N, 1, H, W)."""
        return values.gather(1, self.labels.flatten(1)).view_as(self.labels)
