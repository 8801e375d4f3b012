"""A step recorded as a CUDA graph, once per shape, and replayed."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pinprick.core.rows import Rows

Step = Callable[[Any, Any], None]

_FREE_ROWS = 32  # Up to here a GPU takes about as long for any number of images.
_MOST_PADDING = 3  # A graph serves batches down to a third of its own.
_MOST_GRAPHS = 16


@dataclass
class _Recording:
    graph: torch.cuda.CUDAGraph
    buffers: list[Tensor]  # The graph reads all of these, and writes some.
    written: list[int]

    def __len__(self) -> int:
        return len(self.buffers[0])


def offered(device: torch.device) -> bool:
    return device.type == "cuda"


class Graphs:
    def __init__(self) -> None:
        self._recordings: dict[tuple[object, ...], list[_Recording]] = {}
        self._stream: torch.cuda.Stream | None = None
        self.refusal: str | None = None  # Why the model runs eagerly, if it does.
        self.replayed = False

    @property
    def description(self) -> str:
        return f"eager: {self.refusal}" if self.refusal else "cuda graph" if self.replayed else "eager"

    def advance(self, step: Step, problem: Rows, state: Rows, steps: int) -> int:
        """Take up to so many steps, in place. Returns how many: 0 if this model cannot be captured."""
        if self.refusal is not None:
            return 0
        live = problem.tensors() + state.tensors()
        count = len(live[0])
        # Bound methods compare their objects by identity, but equal settings take equal steps.
        key = (getattr(step, "__func__", step), getattr(step, "__self__", None), problem.signature(), state.signature())
        largest = max(_FREE_ROWS, _MOST_PADDING * count)
        fitting = [known for known in self._recordings.get(key, []) if count <= len(known) <= largest]
        if not fitting:
            return self._record(key, step, problem, state)

        recording = min(fitting, key=len)
        # Spare rows repeat real ones, since stale values could index out of range.
        rows = torch.arange(len(recording), device=live[0].device) % count
        for buffer, tensor in zip(recording.buffers, live, strict=True):
            buffer.copy_(tensor if len(recording) == count else tensor[rows])
        for _ in range(steps):
            recording.graph.replay()
        for at in recording.written:
            live[at].copy_(recording.buffers[at][:count])
        self.replayed = True
        return steps

    def _record(self, key: tuple[object, ...], step: Step, problem: Rows, state: Rows) -> int:
        """Take one real step, which loads the kernels and exposes any wait for the host, then capture the next."""
        stream = self._stream = self._stream or torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream):
                with _synchronisations() as waits:
                    step_in_place(step, problem, state)
                if waits:
                    self.refusal = "the model waits for the host"
                else:
                    self._capture(key, step, problem.map(torch.clone), state.map(torch.clone))
        finally:
            torch.cuda.current_stream().wait_stream(stream)
        return 1

    def _capture(self, key: tuple[object, ...], step: Step, problem: Rows, state: Rows) -> None:
        if sum(map(len, self._recordings.values())) >= _MOST_GRAPHS:
            del self._recordings[next(iter(self._recordings))]
        graph = torch.cuda.CUDAGraph()
        # Replays never overlap and leave their results in the buffers, so all graphs can share one pool.
        pool = next((known[0].graph.pool() for known in self._recordings.values()), None)
        collecting = gc.isenabled()
        gc.disable()  # Collecting an old graph would break this capture.
        try:
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                written = step_in_place(step, problem, state)
            finally:
                graph.capture_end()
        except (RuntimeError, MemoryError) as error:
            self.refusal = str(error).partition("\n")[0] or "the capture failed"
            _end_capture_mode()
        else:
            self._recordings.setdefault(key, []).append(_Recording(graph, problem.tensors() + state.tensors(), written))
        finally:
            if collecting:
                gc.enable()


def _end_capture_mode() -> None:
    """A broken capture leaves CUDA's random generator refusing to run until another capture has ended."""
    graph = torch.cuda.CUDAGraph()
    with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
        graph.capture_begin(capture_error_mode="thread_local")
        graph.capture_end()


def step_in_place(step: Step, problem: Rows, state: Rows) -> list[int]:
    """Take a step that rebinds fields, and leave its results in the tensors as given. Returns which those are."""
    before = problem.tensors() + state.tensors()
    versions = [tensor._version for tensor in before]
    problem, state = problem.map(lambda tensor: tensor), state.map(lambda tensor: tensor)
    step(problem, state)
    after = problem.tensors() + state.tensors()
    rebound = [at for at, tensor in enumerate(after) if tensor is not before[at]]
    # `previous = current` leaves a field on another's old tensor, which is about to be overwritten.
    old = {tensor.untyped_storage().data_ptr() for tensor in before}
    sources = [after[at].clone() if after[at].untyped_storage().data_ptr() in old else after[at] for at in rebound]
    for at, source in zip(rebound, sources, strict=True):
        before[at].copy_(source)
    return [at for at, tensor in enumerate(before) if tensor._version != versions[at]]


@contextmanager
def _synchronisations() -> Iterator[list[warnings.WarningMessage]]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", "called a synchronizing")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield caught
        finally:
            torch.cuda.set_sync_debug_mode(before)
