"""What a model's outputs are: logits, probabilities, independent scores for tags, or something that is no decision."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from pinprick.core.outputs import LOG_SIGMOIDS, OWN_GOAL, SIGMOIDS, SOFTMAXES, Output, Reading
from pinprick.errors import InputError

_EMBEDDING = (
    "The model returns embeddings ({}), and is no classifier: choose one with a classification head, or give a "
    "function that turns the embeddings into class scores. To undo a match of embeddings, subclass pinprick.Goal."
)
# timm stores the image projection of a CLIP-style model as its head. These are all of its widths.
_PROJECTIONS = (384, 512, 640, 768, 1024, 1152, 1280)
_CONTRASTIVE = ("clip", "vit_pe_")


def output_kind(
    scores: Tensor,
    activations: list[tuple[str, Tensor, Tensor]],
    far_out: Callable[[], Tensor | None],
    reading: Reading,
    modules: Iterable[nn.Module],
) -> Output:
    """From the scores of a few images, the activations that ran on the first, and the scores far out of range.

    Raises:
        InputError: The scores are embeddings, or otherwise no decision that this reading knows.
    """
    several, whole = scores.shape[1] > 1, not scores.is_floating_point()
    if reading.raw:
        return Output.LABELS if whole and not several and scores.dtype != torch.bool else Output.RAW
    tags = _declares_tags(list(modules), scores.shape[1]) or reading.threshold is not None
    if whole:
        binary = scores.dtype == torch.bool or bool(scores.max() <= 1 and scores.min() == 0)
        if binary and (tags or (several and (scores.sum(1) != 1).any())):
            return Output.TAG_PROBABILITIES
        if several and not binary:
            raise InputError(
                "The model returns several whole numbers for an image: return its class, or scores as floats. "
                + OWN_GOAL
            )
        if tags:
            raise InputError("The model returns only its class, and a threshold needs scores: let it return those.")
        return Output.PROBABILITIES if several else Output.LABELS
    scores = scores.float()
    name, _, last = activations[-1] if activations else ("", scores, scores[None])
    is_last = bool(activations) and torch.allclose(last[-1, 0].to(scores), scores[0], equal_nan=True)
    scores = scores[scores.isfinite().all(1)]
    if (several or tags) and is_last and name not in SOFTMAXES:
        return Output.TAG_LOG_PROBABILITIES if name in LOG_SIGMOIDS else Output.TAG_PROBABILITIES
    if several and (scores < 0).any() and ((scores.norm(dim=1) - 1).abs() < 1e-3).all():
        raise InputError(_EMBEDDING.format("they have length 1"))
    # Small logits may look like probabilities, but only probabilities still do on inputs far out of range.
    if _in_range(scores) and not is_last and (extremes := far_out()) is not None:
        scores = torch.cat([scores, extremes[extremes.isfinite().all(1)].float()])
    if not _in_range(scores):
        normalised = several and bool((scores.logsumexp(1).abs() < 1e-4).all())
        return Output.LOGITS if not tags else Output.TAG_LOG_PROBABILITIES if normalised else Output.TAG_LOGITS
    if not tags and (not several or ((scores.sum(1) - 1).abs() < 0.01).all()):
        return Output.PROBABILITIES
    # Cosine similarities stay in range too, but come near neither end of it.
    if tags or name in SIGMOIDS or (not activations and scores.min() < 0.02 and scores.max() > 0.9):
        return Output.TAG_PROBABILITIES
    return Output.LOGITS


def _declares_tags(modules: list[nn.Module], outputs: int) -> bool:
    """Whether the model's own configuration, from transformers or timm, says that its outputs are tags.

    Raises:
        InputError: It says that they are neither tags nor classes.
    """
    tags = False
    for module in modules:
        config, published = getattr(module, "config", None), getattr(module, "pretrained_cfg", None)
        problem = getattr(config, "problem_type", None) if getattr(config, "num_labels", None) == outputs else None
        tags |= problem == "multi_label_classification" and outputs > 1
        if problem == "regression":
            raise InputError(
                f"The model's problem_type is regression, so it has no classes: give a classifier. {OWN_GOAL}"
            )
        if isinstance(published, dict) and _ends_in_features(module, published, outputs):
            heads = [each for each in modules if isinstance(each, nn.Linear) and each.out_features == outputs]
            if set(heads) <= set(module.modules()):
                raise InputError(_EMBEDDING.format(f"{published.get('architecture')} ends in {outputs} features"))
    return tags


def _ends_in_features(module: nn.Module, published: dict[str, object], outputs: int) -> bool:
    classes = getattr(module, "num_classes", None)
    if classes == 0:
        return outputs in (getattr(module, "head_hidden_size", None), getattr(module, "num_features", None))
    name = f"{published.get('architecture')}.{published.get('tag')}"
    contrastive = any(word in name for word in _CONTRASTIVE) and not published.get("label_names")
    return contrastive and classes == outputs == published.get("num_classes") and outputs in _PROJECTIONS


def _in_range(scores: Tensor) -> bool:
    return bool(((scores >= 0) & (scores <= 1 + 1e-6)).all())
