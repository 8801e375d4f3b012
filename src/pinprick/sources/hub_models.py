"""Zero-shot models and detectors from transformers, wrapped so that they take images and nothing else."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from pinprick.core.detections import Queries
from pinprick.errors import InputError
from pinprick.sources.classes import imagenet
from pinprick.text.progress import progress_bar
from pinprick.text.words import counted

USUAL_PROMPT = "This is a photo of {}."  # transformers.pipeline has the same, so both give the same answers.
ZERO_SHOT_TYPES = ("clip", "siglip", "siglip2", "metaclip_2", "altclip", "chinese_clip")
MOST_TEXTS = 100_000
_TEXTS_AT_ONCE = 64
_SIGLIP_TOKENS = 64  # SigLIP reads its last token, so its texts must be padded to the length that it was trained on.


@dataclass(frozen=True)
class Texts:
    """What a zero-shot model chooses among: each class's name, written into the prompt."""

    classes: Sequence[str] | None = None
    prompt: str | None = None

    def checked(self, model: str) -> "Texts":
        """With the usual prompt in the place of none."""
        classes = [] if self.classes is None else [str(name) for name in self.classes]
        prompt = USUAL_PROMPT if self.prompt is None else self.prompt
        if not 2 <= len(classes) <= MOST_TEXTS:
            raise InputError(
                f"{model} is a zero-shot model, and was given {len(classes):,} classes: name from 2 to {MOST_TEXTS:,} "
                "with --classes, as in --classes cat,dog or in a file with one name on each line."
            )
        if not isinstance(prompt, str) or "{}" not in prompt:
            raise InputError(f"--prompt is {prompt!r}: put {{}} where a class's name goes, as in 'a photo of a {{}}'.")
        return Texts(classes, prompt)

    @property
    def sentences(self) -> list[str]:
        """A WordNet id would mean nothing to the model, so its first name stands for it."""
        names = [imagenet()[name].split(",")[0] if name in imagenet() else name for name in self.classes or ()]
        return [(self.prompt or USUAL_PROMPT).replace("{}", name) for name in names]


class ZeroShot(nn.Module):
    """The image tower of a CLIP-like model, with the classes' texts encoded once. It gives `logits_per_image`."""

    texts: Tensor

    def __init__(self, network: Any, texts: Tensor) -> None:
        super().__init__()
        self.network = network
        # They differ in their last bits from one machine to another, so they are kept out of the weights' hash.
        self.register_buffer("texts", texts, persistent=False)
        del network.text_model

    def forward(self, *images: Tensor) -> Tensor:
        embeddings = _pooled(self.network.get_image_features(*images))
        # The similarities are scaled up about a hundredfold, so half precision would blur them.
        with torch.autocast(embeddings.device.type, enabled=False):
            similarities = normalize(embeddings.to(self.texts.dtype)) @ self.texts.T
            logits: Tensor = similarities * self.network.logit_scale.exp() + getattr(self.network, "logit_bias", 0)
        return logits


def encoded(network: Any, tokenizer: Any, sentences: list[str]) -> Tensor:
    """The sentences' embeddings, of length 1."""
    siglip = "siglip" in network.config.model_type
    padding = {"padding": "max_length", "max_length": _SIGLIP_TOKENS} if siglip else {"padding": True}
    parts, title = [], f"Encoding {counted(len(sentences), 'text')}"
    with torch.no_grad(), progress_bar(title, len(sentences), shown=len(sentences) > _TEXTS_AT_ONCE) as show:
        for start in range(0, len(sentences), _TEXTS_AT_ONCE):
            show(start)
            tokens = tokenizer(
                sentences[start : start + _TEXTS_AT_ONCE], return_tensors="pt", truncation=True, **padding
            )
            parts.append(normalize(_pooled(network.get_text_features(**tokens.to(network.device)))))
    return torch.cat(parts)


def _pooled(features: Any) -> Tensor:
    """transformers 4 returns the embeddings themselves, and transformers 5 an object that holds them."""
    embeddings: Tensor = getattr(features, "pooler_output", features)
    return embeddings


class Detector(nn.Module):
    """A detector with its processor's own post-processing, which judges every result."""

    def __init__(self, network: nn.Module, processor: Any) -> None:
        super().__init__()
        self.network, self.post_process = network, processor.post_process_object_detection

    def forward(self, images: Tensor) -> Queries:
        output = self.network(images)
        every_detection = partial(self.post_process, output, 0.0, [tuple(images.shape[2:])] * len(images))
        return Queries(output.logits, output.pred_boxes, every_detection)
