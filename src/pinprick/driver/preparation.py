"""Before a search: the model's clean answers, the tolerance that they call for, and the replay of its steps."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from pinprick.accel import graphs
from pinprick.core.engine import Engine
from pinprick.core.outputs import SATURATED, SURE
from pinprick.core.precision import tf32_drift
from pinprick.core.probing import BATCH_DRIFT, PROBE_IMAGES
from pinprick.core.verdict import tolerance
from pinprick.errors import ModelError


@dataclass
class CleanPass:
    draws: Tensor  # (N, draws, K): the judge's logits; NaN where the model raised.
    # Their mean as the search sees it, which differs with a surrogate, or where probabilities saturate.
    steering: Tensor
    rounding: Tensor  # How far rounding may move a difference of two logits. It rests on this call's images alone.
    crashes: dict[int, str]

    @cached_property
    def logits(self) -> Tensor:
        return self.draws.mean(1)


def clean_pass(engine: Engine, images: Tensor) -> CleanPass:
    draws, crashes = engine.answers(images)
    logits, resolution, drift = draws.mean(1), engine.judge.classifier.resolution, 0.0
    checked = logits.isfinite().all(1).nonzero()[: min(PROBE_IMAGES, engine.batch_size), 0]
    if engine.judge.draws == 1 and len(checked):
        # A full batch may show a dependence that the probes' pair of images did not.
        if len(images) > 1 and engine.judge.classifier.most_batch != 1:
            drift = _batch_drift(engine, images[checked], logits[checked])
        if drift > BATCH_DRIFT:
            engine.show_images_alone()
            return clean_pass(engine, images)
        with suppress(ModelError, MemoryError):
            drift = max(
                2 * drift, tf32_drift(engine.judge.classifier, images[checked], logits[checked].to(engine.judge.device))
            )
    steering = logits.clone()
    saturated = ((logits.amin(1) <= SATURATED) | (logits.amax(1) >= SURE - 1e-3)).nonzero()[:, 0]
    if engine.surrogate is not None:
        steering = engine.surrogate.answers(images, guide=engine.surrogate.plain)[0].mean(1)
    elif engine.plain.under_softmax and len(saturated):
        steering[saturated] = engine.answers(images[saturated], guide=engine.plain)[0].mean(1)
    return CleanPass(draws, steering, tolerance(logits, resolution, drift), crashes)


def prepare_replay(engine: Engine, images: int) -> None:
    """On a GPU, let the engine replay the steps for so many images as CUDA graphs. It keeps those that it has."""
    engine.replayer = (engine.replayer or graphs.Graphs()) if graphs.offered(engine.judge.device) else None
    if isinstance(engine.replayer, graphs.Graphs):
        engine.replayer.expect(images, engine.batch_size)


def _batch_drift(engine: Engine, images: Tensor, together: Tensor) -> float:
    """How far these images' logits move, beyond rounding, when each is alone, over the logits' spread."""
    alone, rounding = (
        engine.answers(images, alone=True)[0][:, 0],
        tolerance(together, engine.judge.classifier.resolution),
    )
    excess = ((together - alone).abs().amax(1) - rounding).nan_to_num(0).clamp(min=0).max()
    return float((excess / (together.amax(1) - together.amin(1)).mean()).nan_to_num(0))
