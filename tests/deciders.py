"""Tiny taggers and detectors that are linear in the image, so that the fewest changes are known."""

import math

import torch
from helpers import linear_case
from torch import nn

BOXES = torch.tensor([[0.25, 0.25, 0.5, 0.5], [0.75, 0.5, 0.5, 1.0], [0.5, 0.5, 1.0, 1.0]])  # Centres and sizes.
LINEAR, IMAGES, _ = linear_case(6, classes=5, seed=1)
LINEAR[1].bias.data += torch.tensor([12.0, -12, 12, -12, 12])  # Most tags then lie several pixels from a threshold.


def tagger(images):
    return LINEAR(images).sigmoid()


def logit(probability):
    return math.log(probability / (1 - probability))


def fewest_to_gain(slopes, image, gaps, structure="pixel"):
    """For each row of linear weights, the fewest pixels or elements that raise its sum by more than its gap."""
    slopes = slopes.detach().view(-1, *image.shape)
    gains = torch.maximum(slopes * (1 - image), -slopes * image)
    gains = (gains if structure == "element" else gains.sum(1)).flatten(1)
    return (gains.sort(descending=True).values.cumsum(1) <= gaps.detach().view(-1, 1)).sum(1) + 1


def fewest_for_each_tag(model, images, threshold=0.5, structure="pixel"):
    """(N, tags), for a linear model of logits."""
    distances = model(images) - logit(threshold)
    return torch.stack([
        fewest_to_gain(-each.sign()[:, None] * model[1].weight, image, each.abs(), structure)
        for image, each in zip(images, distances, strict=True)
    ])  # fmt: skip


class ListDetector(nn.Module):
    """It has three boxes, of classes 1, 2 and 3, and returns them as torchvision's detectors do."""

    num_classes = 4

    def __init__(self, labels=(1, 2, 3), least=0.0):
        super().__init__()
        self.linear, self.labels, self.least = linear_case(classes=3, seed=2)[0], torch.tensor(labels), least

    def forward(self, images):
        corners = torch.cat([BOXES[:, :2] - BOXES[:, 2:] / 2, BOXES[:, :2] + BOXES[:, 2:] / 2], 1) * images.shape[3]
        return [
            {"boxes": corners[kept], "labels": self.labels[kept], "scores": scores[kept]}
            for scores in self.linear(images).sigmoid()
            for kept in [scores >= self.least]
        ]


class QueryDetector(nn.Module):
    """It has three queries over two classes and no object, and returns them as DETR does."""

    def __init__(self):
        super().__init__()
        self.linear = linear_case(classes=9, seed=4)[0]

    def forward(self, images):
        return {"logits": self.linear(images).view(-1, 3, 3) / 2, "pred_boxes": BOXES.expand(len(images), 3, 4)}


def detected(output, threshold=0.5):
    """Each image's detected classes, by the rules of torchvision or of DETR."""
    if isinstance(output, dict):
        scores, labels = output["logits"].softmax(2)[..., :-1].max(2)
        output = [{"scores": each, "labels": its} for each, its in zip(scores, labels, strict=True)]
    return [each["labels"][each["scores"] >= threshold].tolist() for each in output]
