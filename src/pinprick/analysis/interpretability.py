"""The interpretability curve of each method of a run."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pinprick.analysis.replay import model_inputs
from pinprick.analysis.saliency import PERCENTILES, interpretability_score, saliency_map
from pinprick.core.engine import batch_size_for
from pinprick.runs import findings
from pinprick.runs.files import SALIENCY
from pinprick.runs.records import Record
from pinprick.runs.stored import Run
from pinprick.sources.models import LoadedModel

MOST_IMAGES = 200  # This many successes of each method are scored, which gives a mean within about 0.03.
_LARGEST_BATCH = 16


def add_saliency(run: Run, model: LoadedModel) -> None:
    """Store the curves, and for an explanation every map."""
    keep = partial(findings.write_map, run)
    curves = {method: curve for method in run.attacks if (curve := curve_of(run, model, method, keep))}
    findings.write_findings(run, SALIENCY, {"percentiles": PERCENTILES, "methods": curves})


def curve_of(
    run: Run,
    model: LoadedModel,
    method: str,
    take_map: Callable[[Record, NDArray[np.float32]], None],
) -> dict[str, Any] | None:
    """None without successes, gradients or the memory for them. An explanation's maps go to `take_map`."""
    explanation = run.is_explanation
    size = min(model.batch_size or batch_size_for(model.device, run.shape), _LARGEST_BATCH)
    records = [record for record in run.rows(method) if record.status == "success"]
    if run.settings.queries is not None or run.settings.guide is not None:
        return None  # A cap on queries allows no further passes, and a guide's map would not be the model's.
    if run.settings.goal is not None:
        return None  # A saliency map leads from one class to another.
    if not explanation:
        records = random.Random(0).sample(records, min(len(records), MOST_IMAGES))
    parts = [torch.zeros(0, 2, len(PERCENTILES))]
    while batch := records[:size]:
        pairs = [model_inputs(run, model, [run.image(each.original), run.image(each.adversarial)]) for each in batch]
        # A pipeline's output may have each photo's own proportions, and a batch needs one shape.
        batch = batch[: next((at for at, pair in enumerate(pairs) if pair[0].shape != pairs[0][0].shape), size)]
        originals, changed = (torch.stack(each) for each in zip(*pairs[: len(batch)], strict=True))
        changes = changed - originals
        # Without a target, the class that was reached stands for it.
        labels, reached = torch.tensor([(record.label, record.prediction) for record in batch]).T
        try:
            maps = saliency_map(model.probed, originals.to(model.device), labels, reached, batch_size=size).cpu()
        except MemoryError:
            if (size := size // 2) == 0:
                return None  # The audit is complete, so a missing curve must not make it fail.
            continue
        parts.append(torch.stack([interpretability_score(each, maps) for each in (changes, changes * 0 + 1)], 1))
        for record, values in zip(batch, maps, strict=True) if explanation else ():
            take_map(record, values.numpy())
        records = records[len(batch) :]
    scores = torch.cat(parts)
    if not len(scores := scores[scores.isfinite().all(2).all(1)]):
        return None
    own, even = scores.mean(0).tolist()
    return {"images": len(scores), "scores": own, "even_change": even}
