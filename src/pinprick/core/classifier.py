"""A model as a function from any number of images to (N, K) logits, read from what it returns."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from pinprick.core import detections
from pinprick.core.decision import Found
from pinprick.core.model_state import ModelState, module_of
from pinprick.core.outputs import Output, Reading, as_logits, scores_in
from pinprick.errors import InputError, ModelError

Model = Callable[[Tensor], Any]
USUAL_THRESHOLD = 0.5


@dataclass(frozen=True, eq=False)
class Classifier:
    model: Model
    state: ModelState
    device: torch.device
    dtype: torch.dtype  # What the model is fed.
    reading: Reading = Reading()
    output: Output = Output.LOGITS
    classes: int = 0  # How many there are. For class indices and lists of detections, it may be only an upper bound.
    shape: tuple[int, ...] = ()  # That of one image's output, where it is read raw.
    resolution: float = torch.finfo(torch.float32).eps  # The relative spacing of the numbers that it returns.
    least_batch: int = 1  # Smaller batches are padded to this size.
    most_batch: int | None = None  # Larger ones are split.

    def __call__(self, images: Tensor) -> Tensor:
        """(N, K) float32 logits."""
        return self.in_batches(images, lambda batch: as_logits(self.scores(batch), self.output, self.classes))

    def logits(self, images: Tensor, batch_size: int) -> Tensor:
        with torch.no_grad():
            return torch.cat([self(batch) for batch in images.split(batch_size)])

    def in_batches(self, images: Tensor, read: Callable[[Tensor], Tensor]) -> Tensor:
        """What `read` gives for these images, in batches of a size that the model takes."""
        if self.least_batch <= len(images) <= (self.most_batch or len(images)):
            return read(images)
        parts = []
        for part in images.split(self.most_batch or len(images)):
            padding = part[:1].detach().expand(max(self.least_batch - len(part), 0), *part.shape[1:])
            parts.append(read(torch.cat([part, padding]))[: len(part)])
        return torch.cat(parts)

    def scores(self, batch: Tensor, *, steering: bool = False) -> Tensor:
        """What one call of the model returns, as (N, K). `steering` spares a detector its post-processing."""
        output = self.answer(batch)
        if (found := self.detected(output)) is None:
            return scores_in(output, len(batch), self.reading.raw).to(self.device)
        read = detections.steering_logits if steering else detections.judging_logits
        with model_failures():
            logits = read(found, self._detector_classes(found), self.threshold).to(self.device)
        if len(logits) != len(batch):
            raise InputError(
                f"The detector returns {len(logits)} results for {len(batch)} images: return one for each."
            )
        # Empty lists of detections do not depend on the images, and autograd would take that for an error.
        return logits + 0 * batch[:, 0, 0, :1].to(logits) if batch.requires_grad else logits

    def objects_in(self, image: Tensor) -> tuple[Found, ...]:
        """What a detector finds in one (C, H, W) image, at or above the threshold."""
        found = self.detected(self.answer(image.expand(self.least_batch, -1, -1, -1)))
        assert found is not None
        with model_failures():
            return detections.detections(found, self.classes, self.threshold, image.shape[1:])[0]

    def answer(self, batch: Tensor) -> object:
        """What one call of the model returns."""
        # The model gets a copy, because some normalise their input in place.
        given = batch.to(self.device, self.dtype, copy=True)
        with self.state.forward_pass(), model_failures():
            return self.model(given)

    def detected(self, output: object) -> detections.Queries | detections.Listed | None:
        """The output, if it is read as detections. A goal of the user's own gets the logits of queries as they are."""
        found = detections.detector_output(output)
        return None if self.reading.raw and isinstance(found, detections.Queries) else found

    @property
    def threshold(self) -> float:
        return self.reading.threshold or USUAL_THRESHOLD

    def _detector_classes(self, found: detections.Queries | detections.Listed) -> int:
        """Until the model has been probed, they follow from its answer."""
        if self.output is not Output.DETECTIONS and isinstance(found, detections.Queries):
            return detections.classes_of(found, self.state.modules)
        return self.classes or detections.ROOM_FOR_CLASSES


def home_of(model: Model, images: Tensor) -> Tensor:
    """A tensor on the model's device and in its precision: a weight, or the images if it shows none."""
    owner = module_of(model)
    weights = chain(owner.parameters(), owner.buffers()) if owner is not None else ()
    return next((weight for weight in weights if weight.is_floating_point()), images)


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU's allocator raises a plain RuntimeError.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)


@contextmanager
def model_failures() -> Iterator[None]:
    """Tell what the user's model raises from faults of our own."""
    try:
        yield
    except (InputError, ModelError, MemoryError):
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise MemoryError(str(error)) from error
        raise ModelError(f"{type(error).__name__}: {' '.join(str(error).split())}") from error
