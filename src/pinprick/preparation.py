"""Getting to know a model: its clean answers, its faults and the form in which to search it."""

import math
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from pinprick.core import diagnostics, forms
from pinprick.core.classifier import Classifier, Model, same_draws
from pinprick.core.engine import Engine
from pinprick.core.graphs import Graphs
from pinprick.core.outputs import Output
from pinprick.core.tf32 import tf32_drift
from pinprick.core.verdict import tolerance
from pinprick.errors import InputError, ModelError
from pinprick.search import surviving

# Pixels in a batch: what keeps a CPU's activations in its cache, and what fills a GPU.
_BATCH_PIXELS = {"cpu": 32 * 32 * 32, "cuda": 64 * 224 * 224}
_FEWEST_IMAGES, _MOST_IMAGES = 4, 1024
_LARGEST_BLOCK = 31 * 2**20  # Just under the highest mmap threshold to which glibc's malloc adapts: see mallopt(3).


@dataclass
class CleanPass:
    draws: Tensor  # (N, draws, K)
    logits: Tensor  # Their mean; NaN where the model raised.
    crashes: dict[int, str]


def batch_size_for(device: torch.device, shape: torch.Size) -> int:
    pixels = _BATCH_PIXELS.get(device.type, _BATCH_PIXELS["cpu"])
    return min(max(pixels // (shape[-2] * shape[-1]), _FEWEST_IMAGES), _MOST_IMAGES)


def overhead(engine: Engine, steps: int) -> float:
    """The most steps per image spent outside a method: the probes, the clean pass, the form and the verdict."""
    probes = 7 / 3 if engine.own.output is Output.PROBABILITIES else 5 / 3
    return probes + 2 * engine.draws / 3 + forms.TRIAL_SHARE * steps


def start_engine(model: Model, images: Tensor, batch_size: int | None) -> Engine:
    """Probe the model on the first images that it accepts."""
    # Once it has freed a block, malloc keeps twice as much for reuse. A step's memory is then not paged in anew.
    bytes(_LARGEST_BLOCK)
    first_error: Exception | None = None
    for start in range(min(len(images), diagnostics.PROBE_IMAGES)):
        sample = images[start : start + (1 if start else min(batch_size or _FEWEST_IMAGES, _FEWEST_IMAGES))]
        try:
            own, first = Classifier.of(model, sample)
            second, differentiable = diagnostics.probe(own, sample)
        except (ModelError, MemoryError) as error:
            first_error = first_error or error
            continue
        random = ((first - second).abs().amax(1) > tolerance(first, own.resolution)).any()
        batch_size = batch_size or batch_size_for(own.device, images.shape)
        draws = diagnostics.DRAWS if random else 1
        return Engine(own, own, batch_size, first.shape[1], differentiable=differentiable, draws=draws)
    raise InputError(
        f"The model fails on images of shape {tuple(images.shape[1:])} with {first_error} "
        "(check that they are channels first, of the model's size and on its device)."
    ) from first_error


def choose_form(engine: Engine, form: str | None, images: Tensor, passes: int) -> None:
    if not engine.differentiable or engine.draws > 1:
        if form not in (None, forms.PLAIN):
            raise InputError(f"A model that is random or has no gradients cannot take form {form!r}: use 'plain'.")
        return
    sample = images[: engine.batch_size].to(engine.own.device, torch.float32)
    # The trials vary from run to run, and must not move the search's random numbers.
    with same_draws(sample.device):
        try:
            if form is None:
                engine.form, engine.search = forms.quickest(engine.own, sample, passes)
            else:
                engine.form, engine.search = form, forms.pinned(engine.own, form, sample)
        except (ModelError, MemoryError):
            if form is not None:
                raise
    if engine.form != forms.PLAIN:
        engine.graphs = Graphs()  # Any that were captured hold the plain model.


def clean_pass(engine: Engine, images: Tensor) -> CleanPass:
    draws = images.new_full((len(images), engine.draws, engine.classes), math.nan)

    def classify(rows: Tensor) -> None:
        for draw in range(engine.draws):
            draws[rows, draw] = engine.own.logits(images[rows], engine.batch_size).to(images.device)

    everything = torch.arange(len(images), device=images.device)
    crashes: dict[int, str] = {}
    for rows in everything.split(engine.batch_size):
        crashes |= surviving(engine, rows, classify)
    return CleanPass(draws, draws.mean(1), crashes)


def safe_tolerance(engine: Engine, images: Tensor, clean: CleanPass) -> Tensor:
    """The verdict's tolerance. It rests on this call's images alone, so a continued run repeats an unbroken one."""
    logits, resolution = clean.logits, engine.own.resolution
    if engine.draws > 1:
        leaders = clean.draws.gather(2, logits.topk(2).indices[:, None].expand(-1, engine.draws, -1))
        return tolerance(logits, resolution) + diagnostics.NOISE_DEVIATIONS * leaders.diff(dim=2)[..., 0].std(1)
    rows, drift = logits.isfinite().all(1).nonzero()[: min(diagnostics.PROBE_IMAGES, engine.batch_size), 0], 0.0
    if len(rows):
        with suppress(ModelError, MemoryError):
            drift = tf32_drift(engine.own, images[rows], logits[rows].to(engine.own.device))
    return tolerance(logits, resolution, drift)
