"""The forms in which a model can be searched, and the choice of the quickest. The verdict never uses them."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pinprick.core import onednn
from pinprick.core.classifier import Classifier, Model, model_failures
from pinprick.core.folding import private_copy
from pinprick.core.outputs import operator_name
from pinprick.errors import InputError, ModelError

PLAIN = "plain"
PRECISIONS = {"fused": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
FORMS = (PLAIN, *PRECISIONS)
EXACT = (PLAIN, "fused")

TRIAL_SHARE = 0.02  # Of a job's passes, at most this share goes into choosing a form.
_CHECK_PASSES = 7 / 3  # One form, built and checked.
_TRIAL_PASSES = 11  # Three forms, each built, checked and timed twice.
_TRIAL_IMAGES = 16
# A form is taken below this share of the best time so far. Both lie far from what is usual, so noise seldom decides.
_WORTH_SWITCHING = {"fused": 1.15, "bf16": 0.85}
# Multiplications in all forward passes: those of a CPU job that repays a copy of the model, and that repays timing.
_WORTH_COPYING, _WORTH_TIMING = 2e9, 1e11

# Timings are noisy, so a process keeps its first choice for a network: the same seed then gives the same result.
_chosen: dict[tuple[object, ...], str] = {}


@dataclass(frozen=True)
class _Converted:
    model: Model
    dtype: torch.dtype

    def __call__(self, images: Tensor) -> object:
        images = images.contiguous(memory_format=torch.channels_last)
        if self.dtype == torch.float32:
            return self.model(images)
        # Autocast's cache of weights must not outlive a CUDA graph's capture.
        with torch.autocast(images.device.type, self.dtype, cache_enabled=False):
            return self.model(images)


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
    spare = TRIAL_SHARE * passes
    if spare < _CHECK_PASSES or classifier.dtype != torch.float32:
        return PLAIN, classifier
    sample = sample[: min(max(int(spare / _TRIAL_PASSES), 1), _TRIAL_IMAGES)]
    if classifier.device.type != "cpu":
        # A small eager pass on a GPU times its launches, which a graph removes: there the order of forms is known.
        return first_faithful(classifier, ["fp16", "fused"][: int(spare / _CHECK_PASSES)], sample)
    work = _multiplications(classifier, sample[:1]) * passes
    if work < _WORTH_COPYING:
        return PLAIN, classifier
    if work < _WORTH_TIMING or spare < _TRIAL_PASSES:
        return first_faithful(classifier, ["fused"], sample[:1])
    key = (_architecture(classifier.model), sample.shape[1:])
    if key in _chosen:
        return first_faithful(classifier, [_chosen[key]], sample)
    _chosen[key], search = _by_the_clock(classifier, sample)
    return _chosen[key], search


def first_faithful(classifier: Classifier, forms: list[str], sample: Tensor) -> tuple[str, Classifier]:
    truth = _trial_pass(classifier, sample)
    for form in forms:
        if search := _faithful(classifier, form, sample, truth):
            return form, search
    return PLAIN, classifier


def _by_the_clock(classifier: Classifier, sample: Tensor) -> tuple[str, Classifier]:
    truth = _trial_pass(classifier, sample)
    best, quickest_time = (PLAIN, classifier), _seconds(classifier, sample)
    for form, share in _WORTH_SWITCHING.items():
        # Emulated bf16 is so slow that its trial alone would outlast a short job.
        if form == "fused" or onednn.supported(sample.device, PRECISIONS[form]):
            search = _faithful(classifier, form, sample, truth)
            if search and (seconds := _seconds(search, sample)) < share * quickest_time:
                best, quickest_time = (form, search), seconds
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
