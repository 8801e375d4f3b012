"""Images as disjoint square tiles, and back. Where a side is no multiple of the tile's, zeros fill the last tiles."""

from torch import Tensor
from torch.nn.functional import pad


def is_small(images: Tensor) -> bool:
    """Whether the settings published for CIFAR-10 apply, or those for ImageNet."""
    return images.shape[-2:].numel() <= 64 * 64


def to_tiles(images: Tensor, side: int) -> Tensor:
    """(N, C, H, W) as (N, rows, columns, C, side, side)."""
    padded = pad(images, (0, -images.shape[3] % side, 0, -images.shape[2] % side))
    return padded.unfold(2, side, side).unfold(3, side, side).permute(0, 2, 3, 1, 4, 5)


def from_tiles(tiles: Tensor, like: Tensor) -> Tensor:
    """The inverse of `to_tiles`, cut to the size of these images."""
    padded = tiles.permute(0, 3, 1, 4, 2, 5).flatten(4, 5).flatten(2, 3)
    return padded[..., : like.shape[2], : like.shape[3]].contiguous()
