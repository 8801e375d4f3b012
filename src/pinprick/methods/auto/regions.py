import torch
from torch import Tensor

from pinprick.methods.auto.tune import T
from pinprick.ops.box_filter import local_mean


def gathered(priority: Tensor, count) -> Tensor:
    gains = priority.clamp(min=0)
    near = local_mean(gains, 1)
    wide = local_mean(local_mean(near, T.radius), T.radius)
    return wide * near**T.touch * gains**T.own


def cost(delta: Tensor) -> Tensor:
    on = (delta != 0).any(1)
    down, across = on[:, 1:] & on[:, :-1], on[:, :, 1:] & on[:, :, :-1]
    squares = down[:, :, 1:] & down[:, :, :-1]
    pixels = on.sum((1, 2))
    blobs = (pixels - down.sum((1, 2)) - across.sum((1, 2)) + squares.sum((1, 2))).clamp(min=1)
    return pixels * blobs.float() ** T.cl
