"""The user's model as a function from images to logits, and what must be known of it before an attack."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from pinprick.core.outputs import LastSquash, Output, as_logits, look_like_probabilities, scores_in
from pinprick.errors import InputError, ModelError

Model = Callable[[Tensor], Any]


@dataclass(frozen=True, eq=False)
class Classifier:
    model: Model
    device: torch.device
    dtype: torch.dtype  # What the model is fed.
    output: Output = Output.LOGITS
    resolution: float = torch.finfo(torch.float32).eps  # The relative spacing of the numbers that it returns.

    @classmethod
    def of(cls, model: Model, sample: Tensor) -> tuple["Classifier", Tensor]:
        """Find what the model returns, from one pass over a few images. Also gives that pass's logits."""
        home = home_of(model, sample)
        raw = cls(model, home.device, home.dtype)
        with torch.no_grad():
            with LastSquash() as squash:
                scores = raw._scores(sample)
            if squash.produced(scores):
                output = Output.SQUASHED
            elif look_like_probabilities(scores) and raw._stays_in_range(sample[:1]):
                output = Output.PROBABILITIES
            else:
                output = Output.LOGITS
        classifier = replace(raw, output=output, resolution=max(raw.resolution, torch.finfo(scores.dtype).eps))
        return classifier, classifier._read(scores, squash)

    def __call__(self, images: Tensor) -> Tensor:
        """(N, K) float32 logits."""
        with LastSquash() if self.output is Output.SQUASHED else nullcontext() as squash:
            return self._read(self._scores(images), squash)

    def logits(self, images: Tensor, batch_size: int) -> Tensor:
        with torch.no_grad():
            return torch.cat([self(batch) for batch in images.split(batch_size)])

    def _scores(self, images: Tensor) -> Tensor:
        # A copy, because some models normalise their input in place.
        given = images.to(self.device, self.dtype, copy=True)
        with model_failures():
            output = self.model(given)
        return scores_in(output, len(images))

    def _read(self, scores: Tensor, squash: LastSquash | None) -> Tensor:
        if self.output is Output.SQUASHED and squash is not None and squash.before is not None:
            scores = squash.before.reshape(scores.shape)
        return as_logits(scores.to(self.device), probabilities=self.output is Output.PROBABILITIES)

    def _stays_in_range(self, image: Tensor) -> bool:
        """Small logits may look like probabilities, but only probabilities still do on inputs far out of range."""
        try:
            return look_like_probabilities(self._scores(torch.cat([1000 * (image - 0.5), 1000 * (0.5 - image)])))
        except ModelError:
            return True


def home_of(model: Model, images: Tensor) -> Tensor:
    """A tensor on the model's device and in its precision: a weight, or the images if it shows none."""
    owner = getattr(model, "__self__", model)
    weights = chain(owner.parameters(), owner.buffers()) if isinstance(owner, nn.Module) else ()
    return next((weight for weight in weights if weight.is_floating_point()), images)


@contextmanager
def model_failures() -> Iterator[None]:
    """Tell what the user's model raises from faults of our own."""
    try:
        yield
    except (InputError, ModelError, MemoryError):
        raise
    except Exception as error:
        # The CPU allocator raises a plain RuntimeError.
        if isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
            raise MemoryError(str(error)) from error
        raise ModelError(f"{type(error).__name__}: {' '.join(str(error).split())}") from error


@contextmanager
def evaluation_mode(model: Model) -> Iterator[list[nn.Module]]:
    """Put every module that runs in evaluation mode, even one hidden in a closure, and restore it afterwards.

    Yields the list, which grows as modules run, of those that were in training mode.
    """
    switched: list[nn.Module] = []
    thread = threading.get_ident()

    def switch(module: nn.Module, _inputs: object = None) -> None:
        if module.training and threading.get_ident() == thread:
            for part in module.modules():
                if part.training:
                    part.training = False  # Not eval(): an exported program refuses that call.
                    switched.append(part)

    owner = getattr(model, "__self__", model)
    with ExitStack() as stack:
        if isinstance(owner, nn.Module):
            for module in owner.modules():
                switch(module)
        else:
            stack.enter_context(register_module_forward_pre_hook(switch))
        try:
            yield switched
        finally:
            for module in switched:
                module.training = True


def same_draws(device: torch.device) -> AbstractContextManager[None]:
    """After this block, the random numbers that it drew are drawn again."""
    fork: AbstractContextManager[None] = torch.random.fork_rng([device] * (device.type == "cuda"), device_type="cuda")
    return fork


@contextmanager
def isolated(device: torch.device, seed: int) -> Iterator[None]:
    """Seed the random state and set autograd's and autocast's modes, all for the block alone."""
    gpu, cudnn = device.type == "cuda", torch.backends.cudnn
    before = cudnn.deterministic, cudnn.benchmark
    with (
        same_draws(device),
        torch.cuda.device(device if gpu else -1),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
    ):
        torch.default_generator.manual_seed(seed)
        if gpu:
            torch.cuda.manual_seed(seed)
        cudnn.deterministic, cudnn.benchmark = True, False
        try:
            yield
        finally:
            cudnn.deterministic, cudnn.benchmark = before
