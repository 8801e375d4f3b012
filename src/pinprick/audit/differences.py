"""The manifest of the present job, and what makes its model or threat another than a stored run's."""

import platform
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Any

import torch

import pinprick
from pinprick.audit.alignment import described_data
from pinprick.audit.identity import OTHER_DEVICE, SAME_DEVICE, changed_answer, described_model, model_difference
from pinprick.audit.plan import Plan
from pinprick.errors import InputError
from pinprick.runs.files import inside
from pinprick.runs.manifest import ClassesRecord, Manifest, Settings
from pinprick.runs.stored import Run
from pinprick.sources.feed import Feed
from pinprick.sources.models import LoadedModel

_DIFFERENCES_NAMED = 6
# A run holds one value of each other setting for all its attacks, so a command must give the same.
_SHARED_BY_ATTACKS = [
    name
    for name in Settings.__struct_fields__
    if name not in ("methods", "seed", "exhaustive", "structure", "explanation", "budget", "smaller_budgets")
]


def new_manifest(plan: Plan, model: LoadedModel, feed: Feed, batch: int) -> Manifest:
    return Manifest(
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        versions={
            "pinprick": pinprick.__version__,
            "torch": str(torch.__version__),
            "python": platform.python_version(),
        },
        model=described_model(model, feed.shape),
        data=described_data(feed),
        settings=plan.described(),
        batch=batch,
        batch_size=model.probed.batch_size,
        device=model.device.type,
        classes=ClassesRecord(feed.classes.count, feed.classes.names),
    )


def check_reusable(run: Run, present: Manifest, model: LoadedModel) -> None:
    """Refuse a stored run unless it has the present model and limits, is whole, and the model repeats its answers."""
    slack = SAME_DEVICE if run.manifest.device == present.device == "cpu" else OTHER_DEVICE
    refuse(run, _differences(run.manifest, present, slack))
    for path in {path for record in run.records for path in (record.original, record.adversarial)}:
        if not inside(run.folder, path).is_file():
            raise InputError(f"{run.folder} is damaged: it has lost {path}. Restore it, or name another --out.")
    if changed := changed_answer(run, model, slack):
        raise InputError(f"{run.folder} holds a run of another model, which differs in {changed}. Name another --out.")


def _differences(stored: Manifest, present: Manifest, slack: float) -> Iterator[str]:
    if difference := model_difference(stored.model, present.model, slack):
        yield difference
    elif stored.model.code_sha256 != present.model.code_sha256:
        yield f"the model's code (the run has {stored.model.name})"
    yield from changes("size", stored.model.size, present.model.size)
    yield from changes("the data's shape", stored.data.shape, present.data.shape)
    before, now = stored.settings, present.settings
    if before.explanation != now.explanation:
        yield f"its kind (the run is an {'explanation' if before.explanation else 'audit'})"
    yield from changes("budget", before.budgets, now.budgets)
    for name in _SHARED_BY_ATTACKS:
        yield from changes(name, getattr(before, name), getattr(now, name))


def refuse(run: Run, differences: Iterable[str]) -> None:
    """Raise if there is any difference."""
    if found := list(dict.fromkeys(differences))[:_DIFFERENCES_NAMED]:
        raise InputError(f"{run.folder} holds a run that differs in {'; '.join(found)}. Name another --out.")


def changes(name: str, before: Any, now: Any) -> Iterator[str]:
    if before != now:
        yield f"{name} ({_short(before)} in the run, {_short(now)} now)"


def _short(value: Any) -> str:
    text = "none" if value in (None, []) else ",".join(map(str, value)) if isinstance(value, list) else str(value)
    return text if len(text) <= 60 else f"{text[:12]}..."
