"""The interpretability curve of each method of a run."""

import random
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pinprick.analysis import findings
from pinprick.analysis.saliency import PERCENTILES, interpretability_score, saliency_map
from pinprick.core.limits import from_bytes
from pinprick.preparation import batch_size_for
from pinprick.runs.stored import Run
from pinprick.sources.models import LoadedModel

MOST_IMAGES = 200  # Of each method: enough for a mean within about 0.03.
_LARGEST_BATCH = 16


def add_saliency(run: Run, model: LoadedModel, batch_size: int | None = None) -> None:
    """Store the curves, and for an explanation every map. A model without gradients gets no curve."""
    explanation, curves = findings.is_explanation(run), {}
    batch_size = min(batch_size or batch_size_for(model.device, torch.Size(run.shape)), _LARGEST_BATCH)
    for method in run.methods:
        records = [record for record in run.rows(method) if record.status == "success"]
        if not explanation:
            records = random.Random(0).sample(records, min(len(records), MOST_IMAGES))
        parts = [torch.zeros(0, 2, len(PERCENTILES))]
        for start in range(0, len(records), batch_size):
            batch = records[start : start + batch_size]
            originals = _images(run, [record.original for record in batch]).to(model.device)
            changes = _images(run, [record.adversarial for record in batch]) - originals.cpu()
            # Without a target, the class that was reached stands for it.
            labels, reached = torch.tensor([(record.label, record.prediction) for record in batch]).T
            try:
                maps = saliency_map(model.network, originals, labels, reached, batch_size=batch_size).cpu()
            except MemoryError:  # The audit is done, and must not fail for want of a curve.
                continue
            parts.append(torch.stack([interpretability_score(each, maps) for each in (changes, changes * 0 + 1)], 1))
            for record, values in zip(batch, maps, strict=True) if explanation else ():
                findings.write_map(run, record, values.numpy())
        scores = torch.cat(parts)
        if len(scores := scores[scores.isfinite().all(2).all(1)]):
            own, even = scores.mean(0).tolist()
            curves[method] = {"images": len(scores), "scores": own, "even_change": even}
    findings.write_findings(run, findings.SALIENCY, {"percentiles": PERCENTILES, "methods": curves})


def _images(run: Run, paths: Sequence[str]) -> Tensor:
    return from_bytes(torch.from_numpy(np.stack([run.image(path) for path in paths])))
