"""The adversarial saliency map (Papernot et al., 2016) and the interpretability score (Xu et al., 2019)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from pinprick.core.classifier import Classifier, Model, evaluation_mode, home_of, isolated, model_failures
from pinprick.errors import ModelError
from pinprick.preparation import batch_size_for

PERCENTILES = (0, 10, 20, 30, 40, 50, 60, 70, 80, 90)


def saliency_map(
    model: Model,
    images: Tensor,
    labels: Tensor,
    targets: Tensor,
    *,
    signed: bool = False,
    batch_size: int | None = None,
) -> Tensor:
    """(N, C, H, W): how much raising each value moves the model from the label to the target.

    With g_t and g_y the gradients of the two logits, it is g_t·|g_y| where g_t ≥ 0 and g_y ≤ 0, and 0 elsewhere.
    `signed` keeps the product everywhere, as the GSE authors' code does. NaN if the model gives no gradients.
    """
    if len(images) == 0:
        return images.float()
    device = home_of(model, images).device
    batch_size = batch_size or batch_size_for(device, images.shape)
    with isolated(device, 0), evaluation_mode(model):
        # Copies, because autograd refuses tensors that were made in inference mode.
        batches = [tensor.clone().split(batch_size) for tensor in (images, labels, targets)]
        try:
            classifier, _ = Classifier.of(model, batches[0][0][:2])
            gradients = torch.cat([_gradients(classifier, *batch) for batch in zip(*batches, strict=True)], 1)
        except ModelError:
            return torch.full_like(images, math.nan, dtype=torch.float32)
        of_target, of_label = gradients.unbind()
        product = of_target * of_label.abs()
        return product if signed else product.masked_fill((of_target < 0) | (of_label > 0), 0)


def interpretability_score(change: Tensor, saliency: Tensor, percentiles: Sequence[float] = PERCENTILES) -> Tensor:
    """(N, P): ‖B ⊙ change‖₂ / ‖change‖₂, where B marks the values whose saliency exceeds each percentile.

    Percentiles are per image, by nearest rank over the map's non-zero entries and one zero, as in the GSE paper.
    NaN where nothing changed, or the map is all zero or not finite.
    """
    scores = torch.full((len(change), len(percentiles)), math.nan)
    for row, (amounts, values) in enumerate(zip(change.flatten(1), saliency.flatten(1), strict=True)):
        if values.isfinite().all() and values.any():
            ranked = torch.cat([values[values != 0], values.new_zeros(1)]).sort().values
            thresholds = ranked[[max(math.ceil(percent * len(ranked) / 100) - 1, 0) for percent in percentiles]]
            scores[row] = ((amounts * (values > thresholds[:, None])).norm(dim=1) / amounts.norm()).clamp(max=1)
    return scores


def _gradients(classifier: Classifier, images: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    """(2, N, C, H, W): of each image's own target logit, and of its own label's."""
    with torch.enable_grad(), model_failures():
        given = images.float().detach().requires_grad_()
        logits = classifier(given)
        chosen = logits.gather(1, torch.stack([targets, labels], 1).to(logits.device)).sum(0)
        return torch.stack([torch.autograd.grad(logit, given, retain_graph=True)[0] for logit in chosen])
