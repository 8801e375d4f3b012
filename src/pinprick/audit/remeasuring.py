"""What saliency.json, the saliency maps and detection.json claim, held against a new measurement."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pinprick.analysis.detection import detect
from pinprick.analysis.interpretability import curve_of
from pinprick.analysis.saliency import PERCENTILES
from pinprick.audit.claims import Unchecked, first_difference
from pinprick.errors import InputError
from pinprick.runs import findings
from pinprick.runs.checksums import altered
from pinprick.runs.files import DETECTION, REGIONS, SALIENCY
from pinprick.runs.records import Record
from pinprick.runs.stored import Run
from pinprick.sources.models import LoadedModel

_DRIFT = 0.02  # Another device or batch size may move a mean by this much, plus one image that crosses a threshold.
_MAP_DRIFT = 0.2  # This share of a map's norm may differ, since rounding that switches a ReLU changes a gradient a lot.
Progress = Callable[[float], None]


def findings_faults(run: Run, model: LoadedModel, progress: Progress) -> Iterator[str]:
    """For a run whose rows hold. `progress` gets the share of the detectors' work that is done."""
    if altered(run.folder, (REGIONS,)):  # Like any search, those in other regions are not repeated.
        yield f"{REGIONS} was altered after it was written."
    for name, faults in {SALIENCY: _saliency_faults, DETECTION: _detection_faults}.items():
        try:
            if (stored := findings.read_findings(run, name, _with_methods)) is None:
                continue
            if altered(run.folder, (name,)):
                yield f"{name} was altered after it was written."
            elif run.manifest.model.random:
                yield Unchecked(f"{name} was not measured again, because the model is random.")
            else:
                yield from faults(run, model, stored, progress)
        except InputError as error:
            yield str(error)


def _with_methods(stored: dict[str, Any]) -> dict[str, Any]:
    """Raises unless `methods` is a mapping."""
    return stored | {"methods": {**stored["methods"]}}


def _saliency_faults(run: Run, model: LoadedModel, stored: dict[str, Any], progress: Progress) -> Iterator[str]:
    wrong_maps = []

    def compare(record: Record, saliency: NDArray[np.float32]) -> None:
        if (run.folder / (path := findings.map_path(run, record))).exists():
            true = np.square(findings.map_levels(saliency), dtype=np.float32)
            if np.linalg.norm(findings.read_map(run, record) - true) > _MAP_DRIFT * np.linalg.norm(true):
                wrong_maps.append(f"{path} is not the model's saliency map.")

    if stored.get("percentiles") != list(PERCENTILES):
        yield _unfounded(SALIENCY, ".percentiles")
    for method, curve in stored["methods"].items():
        if not any(record.status == "success" for record in run.rows(method)):
            yield _unfounded(SALIENCY, f".methods.{method}")
        elif (true := curve_of(run, model, method, compare)) is None:
            yield Unchecked(f"The curve of {method} in {SALIENCY} was not measured again: it needs the gradients.")
        elif where := first_difference(curve, true, _slack(true["images"])):
            yield _unfounded(SALIENCY, f".methods.{method}{where}")
    yield from wrong_maps


def _detection_faults(run: Run, model: LoadedModel, stored: dict[str, Any], progress: Progress) -> Iterator[str]:
    true = detect(run, model, progress=progress)
    methods, correct = (
        true.pop("methods"),
        {row.original_sha256 for row in run.records if row.status != "misclassified"},
    )

    def difference(found: Any, own: dict[str, Any], images: int, counts: dict[str, int]) -> str:
        each = (first_difference(found, {key: part}, _slack(counts.get(key, images))) for key, part in own.items())
        return next(filter(None, each), "")

    if where := difference(stored, true, true["clean_images"], {"clean_spoilt": len(correct)}):
        yield _unfounded(DETECTION, where)
    for method, found in stored["methods"].items():
        own = methods.get(method)
        if where := "." if own is None else difference(found, own, own["scored"], {"survive": own["attacks"]}):
            yield _unfounded(DETECTION, f".methods.{method}{where}")


def _slack(images: int) -> float:
    return _DRIFT + 1 / max(images, 1)


def _unfounded(name: str, where: str) -> str:
    return f"{name} does not follow from the saved images at {where.strip('.')}."
