"""From what a detector returns to logits: for each class, the log-odds of its best few detections.

So a detector has as many logits as any other model has classes, times `PER_CLASS`, however many objects it sees.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from pinprick.core.decision import Found, likeliest_first
from pinprick.core.outputs import log_odds
from pinprick.errors import InputError

PER_CLASS = 8  # Only a class's best detection decides. The next ones let a search lower several objects at once.
ABSENT = -12.0  # The logit of a detection that is not there. It lies below that of every threshold.
ROOM_FOR_CLASSES = 2048  # A list of detections does not show how many classes there are. LVIS has 1,203.

Listed = Sequence[Mapping[str, Any]]  # For each image, its "boxes", "labels" and "scores", as torchvision gives them.
_KEYS, _QUERY_KEYS = ("boxes", "labels", "scores"), ("logits", "pred_boxes")


@dataclass(frozen=True)
class Queries:
    """What a DETR-like detector returns: (N, Q, classes) logits, and each query's box as centre and size in [0, 1]."""

    logits: Tensor
    pred_boxes: Tensor
    post_processed: Callable[[], Listed] | None = None  # The model's own way from these to its detections.


def detector_output(output: Any) -> Queries | Listed | None:
    """The output as one of the two forms that detectors give, or None if it is no detector's."""
    if isinstance(output, Queries):
        return output
    if isinstance(output, list | tuple):
        listed = output and all(isinstance(each, Mapping) and all(key in each for key in _KEYS) for each in output)
        return output if listed else None
    fields = output if isinstance(output, Mapping) else {key: getattr(output, key, None) for key in _QUERY_KEYS}
    if all(key in fields for key in _KEYS):
        return [dict(zip(_KEYS, each, strict=True)) for each in zip(*(fields[key] for key in _KEYS), strict=True)]
    logits, boxes = (fields.get(key) for key in _QUERY_KEYS)
    return Queries(logits, boxes) if isinstance(logits, Tensor) and logits.ndim == 3 and boxes is not None else None


def classes_of(queries: Queries, modules: Iterable[nn.Module]) -> int:
    """The last logit stands for no object, unless a transformers configuration names a class for every logit."""
    configs = [getattr(module, "config", None) for module in modules]
    named = {getattr(config, "num_labels", None) for config in configs if hasattr(config, "num_queries")}
    return queries.logits.shape[2] - (queries.logits.shape[2] not in named)


def steering_logits(output: Queries | Listed, classes: int, threshold: float) -> Tensor:
    """(N, classes · PER_CLASS) logits. Those of queries are continuous, even where post-processing drops a query."""
    if not isinstance(output, Queries):
        return _by_class(output, classes)
    odds = _query_odds(output.logits.float(), classes, threshold).mT
    return pad(odds, (0, max(PER_CLASS - odds.shape[2], 0)), value=ABSENT).topk(PER_CLASS).values.flatten(1)


def judging_logits(output: Queries | Listed, classes: int, threshold: float) -> Tensor:
    """The same, but the model's own post-processing says what reaches the threshold."""
    smooth = steering_logits(output, classes, threshold)
    if not isinstance(output, Queries) or output.post_processed is None:
        return smooth
    own = _by_class(output.post_processed(), classes).to(smooth.device)
    return torch.where(torch.maximum(own, smooth) >= _logit(threshold), own, smooth)


def detections(
    output: Queries | Listed, classes: int, threshold: float, size: Sequence[int]
) -> list[tuple[Found, ...]]:
    """Each image's detections at or above the threshold, with the likeliest first. `size` is its height and width."""
    if isinstance(output, Queries):
        output = output.post_processed() if output.post_processed else _listed(output, classes, threshold, size)
    each_image = []
    for each in output:
        boxes, labels, scores = (torch.as_tensor(each[key]).tolist() for key in _KEYS)
        found = [
            Found(int(label), score, (box[0], box[1], box[2], box[3]))
            for box, label, score in zip(boxes, labels, scores, strict=True)
            if score >= threshold
        ]
        each_image.append(likeliest_first(found))
    return each_image


def _logit(probability: float) -> float:
    return math.log(probability / (1 - probability))


def _query_odds(logits: Tensor, classes: int, threshold: float) -> Tensor:
    """(N, Q, classes) log-odds, which reach the threshold's exactly where a query is a detection of that class."""
    if logits.shape[2] == classes:
        return logits
    # The leader's probability may round to 1, so its odds are taken against the other logits themselves.
    leading, leader = logits.max(2, keepdim=True)
    shares = logits.log_softmax(2).clamp(max=math.log(0.5))
    against = logits.scatter(2, leader, -math.inf).logsumexp(2, keepdim=True)
    odds = (shares - (-shares.exp()).log1p()).scatter(2, leader, leading - against)[..., :classes]
    if threshold >= 0.5 or classes == 1:
        return odds
    # Several classes can reach a lower threshold, and the query is a detection of the likeliest alone.
    objects = logits[..., :classes]
    first, second = objects.topk(2).values.split(1, 2)
    return odds.minimum(_logit(threshold) + objects - torch.where(objects == first, second, first))


def _listed(queries: Queries, classes: int, threshold: float, size: Sequence[int]) -> Listed:
    logits, (centres, sides) = queries.logits.float(), queries.pred_boxes.float().split(2, 2)
    boxes = torch.cat([centres - sides / 2, centres + sides / 2], 2) * centres.new_tensor([size[1], size[0]] * 2)
    scores = logits.sigmoid() if logits.shape[2] == classes else logits.softmax(2)
    kept = (_query_odds(logits, classes, threshold) >= _logit(threshold)).unbind()
    return [
        {"boxes": boxes[row, query], "labels": label, "scores": scores[row, query, label]}
        for row, (query, label) in enumerate(each.nonzero().T for each in kept)
    ]


def _by_class(listed: Listed, classes: int) -> Tensor:
    # The padding is detections with a score of zero. There is always one, so that no tensor is empty.
    scores = pad(pad_sequence([torch.as_tensor(each["scores"]).float() for each in listed], True), (0, 1))
    labels = pad(pad_sequence([torch.as_tensor(each["labels"]).long() for each in listed], True), (0, 1))
    labels = labels.to(scores.device)
    if ((scores < 0) | (scores > 1 + 1e-6)).any():
        raise InputError("The detector returns scores outside [0, 1]: give probabilities, as a threshold needs them.")
    if (unknown := labels[(labels < 0) | (labels >= classes)]).numel():
        raise InputError(f"The detector returns class {int(unknown[0])}, beyond its {classes}: set model.num_classes.")
    scores, order = scores.sort(descending=True)
    labels, order = labels.gather(1, order).sort(stable=True)
    ranks = torch.arange(labels.shape[1], device=labels.device) - torch.searchsorted(labels, labels)
    slots = torch.where(ranks < PER_CLASS, labels * PER_CLASS + ranks, classes * PER_CLASS)
    logits = scores.new_full((len(scores), classes * PER_CLASS + 1), ABSENT)
    return logits.scatter(1, slots, log_odds(scores.gather(1, order)).clamp(min=ABSENT))[:, :-1]
