"""The forms in which a model can be searched, and the choice of the quickest. The verdict never uses them."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pinprick.core.classifier import Classifier, Model, model_failures
from pinprick.core.folding import private_copy
from pinprick.core.outputs import operator_name
from pinprick.errors import InputError, ModelError

PLAIN = "plain"
PRECISIONS = {"fused": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
FORMS = (PLAIN, *PRECISIONS)
EXACT = (PLAIN, "fused")

TRIAL_SHARE = 0.02  # Of a job's passes, at most this share goes into choosing a form.
_TRIAL_PASSES = 11  # Three forms, each built, checked and timed twice.
_TRIAL_IMAGES = 16
# A form is taken below this share of the best time so far. Both lie far from what is usual, so noise seldom decides.
_WORTH_SWITCHING = {"fused": 1.15, "bf16": 0.85}
_SMALL_JOB = 1e11  # Multiplications in all forward passes: a few seconds on a CPU.

# Timings are noisy, so a process keeps its first choice for a network: the same seed then gives the same result.
_chosen: dict[tuple[object, ...], str] = {}


@dataclass(frozen=True)
class _Converted:
    model: Model
    dtype: torch.dtype

    def __call__(self, images: Tensor) -> object:
        reduced = self.dtype != torch.float32
        # Autocast's cache of weights must not outlive a CUDA graph's capture.
        with torch.autocast(images.device.type, self.dtype if reduced else None, reduced, cache_enabled=False):
            return self.model(images.contiguous(memory_format=torch.channels_last))


def in_form(classifier: Classifier, form: str, sample: Tensor) -> Classifier:
    if form == PLAIN:
        return classifier
    model = classifier.model
    if isinstance(model, nn.Module):
        with model_failures():
            model = private_copy(model, sample[:1], PRECISIONS[form])
    return replace(classifier, model=_Converted(model, PRECISIONS[form]))


def pinned(classifier: Classifier, form: str, sample: Tensor) -> Classifier:
    if form == PLAIN:
        return classifier
    search = _faithful(classifier, form, sample[:1], _trial_pass(classifier, sample[:1]))
    if search is None:
        raise InputError(f"The model does not compute the same function in form {form!r}: use form {PLAIN!r}.")
    return search


def quickest(classifier: Classifier, sample: Tensor, passes: int) -> tuple[str, Classifier]:
    """The quickest faithful form, for a job of so many passes in all."""
    sample = sample[: min(_TRIAL_IMAGES, int(TRIAL_SHARE * passes / _TRIAL_PASSES))]
    if len(sample) == 0 or classifier.dtype != torch.float32:
        return PLAIN, classifier
    if classifier.device.type == "cpu" and _multiplications(classifier, sample[:1]) * passes < _SMALL_JOB:
        return PLAIN, classifier
    key = (_architecture(classifier.model), classifier.device, sample.shape[1:])
    # A small eager pass on a GPU times its launches, which a graph removes: there the order of forms is known.
    timed = classifier.device.type == "cpu" and key not in _chosen
    forms = [_chosen[key]] if key in _chosen else ["fused", "bf16"] if timed else ["fp16", "fused"]
    best, truth = (PLAIN, classifier), _trial_pass(classifier, sample)
    quickest_time = _seconds(classifier, sample) if timed else math.inf
    for form in forms:
        search = _faithful(classifier, form, sample, truth)
        if search is not None and not timed:
            return form, search
        if search is not None and (seconds := _seconds(search, sample)) < _WORTH_SWITCHING[form] * quickest_time:
            best, quickest_time = (form, search), seconds
    _chosen[key] = best[0]
    return best


class _Multiplications(TorchFunctionMode):
    count = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if operator_name(func) in ("conv2d", "convolution", "linear") and len(args) > 1:
            self.count += result.numel() * args[1].shape[1:].numel()
        return result


def _multiplications(classifier: Classifier, image: Tensor) -> int:
    """Counted and not timed, so that a small job takes the same form on every machine."""
    with _Multiplications() as counter:
        classifier.logits(image, 1)
    return int(counter.count)


def _architecture(model: Model) -> object:
    if isinstance(model, nn.Module):
        return type(model), tuple(weight.shape for weight in model.parameters())
    return getattr(model, "__code__", type(model))


def _faithful(classifier: Classifier, form: str, sample: Tensor, truth: tuple[Tensor, Tensor]) -> Classifier | None:
    """The model in this form, unless it fails there, or its logits or gradients stray from the true ones."""
    true_logits, true_gradient = truth
    try:
        search = in_form(classifier, form, sample)
        logits, gradient = _trial_pass(search, sample, true_logits.argmax(1))
    except ModelError:
        return None
    spread = (true_logits.amax(1) - true_logits.amin(1)).max()
    allowed = 0.005 if form in EXACT else 0.05
    close = (logits - true_logits).abs().max() <= allowed * spread
    aligned = (gradient - true_gradient).norm() <= 0.5 * true_gradient.norm()
    return search if close and aligned else None


def _trial_pass(classifier: Classifier, sample: Tensor, classes: Tensor | None = None) -> tuple[Tensor, Tensor]:
    with torch.enable_grad(), model_failures():
        images = sample.clone().requires_grad_()
        logits = classifier(images)
        lead = logits.gather(1, (logits.argmax(1) if classes is None else classes)[:, None])
        (gradient,) = torch.autograd.grad(64 * lead.sum(), images)  # Scaled clear of fp16's underflow.
    return logits.detach(), gradient


def _seconds(classifier: Classifier, sample: Tensor) -> float:
    """The shorter of two passes, in this thread's own processor time, which other programs do not disturb."""
    times = []
    for _ in range(2):
        start = time.thread_time()
        _trial_pass(classifier, sample)
        times.append(time.thread_time() - start)
    return min(times)
