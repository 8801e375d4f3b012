"""run.json: what a run is made of, and how another model, data or settings differ from that."""

import hashlib
import json
import platform
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import torch

import pinprick
from pinprick.attacker import Attacker
from pinprick.core import diagnostics
from pinprick.errors import InputError
from pinprick.runs.plan import Plan
from pinprick.runs.stored import FORMAT
from pinprick.sources.feed import Feed
from pinprick.sources.models import LoadedModel, code_in

_SCORES_KEPT = 16
_SCORES_TOLERANCE = 0.03  # Of their spread: more than another device or half precision moves them.
_DIFFERENCES_NAMED = 6


def new_manifest(plan: Plan, model: LoadedModel, feed: Feed, batch: int, batch_size: int | None) -> dict[str, Any]:
    return {
        "format_version": FORMAT,
        "complete": False,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": {"pinprick": pinprick.__version__, "torch": torch.__version__, "python": platform.python_version()},
        "model": described_model(model, feed.shape),
        "data": {
            "name": feed.name,
            "images": len(feed),
            "shape": list(feed.shape),
            "sha256": feed.sha256,
            "labels": feed.labels_from,
            "labels_sha256": hashlib.sha256(json.dumps(feed.labels).encode()).hexdigest() if feed.labels else None,
        },
        "settings": plan.described(),
        "batch": batch,
        "batch_size": batch_size,
        "device": model.device.type,
        "form": None,
        "loop": None,
        "diagnostics": [],
        "skipped": [],
        "seal": None,
        "stamped": True,
        "classes": {"count": feed.classes.count, "names": feed.classes.names},
    }


def described_model(model: LoadedModel, shape: tuple[int, int, int]) -> dict[str, Any]:
    return {
        "name": model.name,
        "spec": model.spec,
        "sha256": model.sha256,
        "code_sha256": code_digest(model.spec),
        "scores": _scores(model, shape),
        "mean": model.mean,
        "std": model.std,
        "size": model.size,
        "preprocessing": model.preprocessing.description,
    }


def code_digest(spec: str | None) -> str | None:
    code = None if spec is None else code_in(spec)
    if code is None or not code[0].is_file():
        return None
    with code[0].open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _scores(model: LoadedModel, shape: tuple[int, int, int]) -> list[float] | None:
    """The answer to a fixed picture tells models apart where hashes cannot, as with weights inside a function."""
    picture = (torch.arange(torch.Size(shape).numel()) * 7 // 5 % 251).to(model.device, torch.uint8).view(1, *shape)
    attacker = Attacker(model.network, form="plain")
    try:
        if diagnostics.RANDOM in attacker.attack(picture, budget=0).diagnostics:
            return None
        scores = attacker.logits(picture)[0, :_SCORES_KEPT]
    except InputError:
        return None
    return (scores - scores.mean()).tolist() if scores.isfinite().all() else None


def model_differences(stored: dict[str, Any], present: dict[str, Any]) -> list[str]:
    if None not in (stored["sha256"], present["sha256"]) and stored["sha256"] != present["sha256"]:
        return [f"the model's weights (the run has {stored['name']})"]
    if found := [change for key in ("mean", "std") for change in _changes(key, stored[key], present[key])]:
        return found
    if stored["scores"] and present["scores"]:
        before, now = torch.tensor(stored["scores"]), torch.tensor(present["scores"])
        if before.shape != now.shape or (before - now).abs().max() > _SCORES_TOLERANCE * (before.max() - before.min()):
            return [f"the model's answers (the run has {stored['name']})"]
    return []


def differences(stored: dict[str, Any], present: dict[str, Any]) -> str:
    """What would be mixed if the present job went on in the stored run; empty if it is the same job."""
    found = model_differences(stored["model"], present["model"])
    if not found and stored["model"]["code_sha256"] != present["model"]["code_sha256"]:
        found = [f"the model's code (the run has {stored['model']['name']})"]
    for key in ("size", "preprocessing"):
        found += _changes(key, stored["model"][key], present["model"][key])
    before, now = stored["data"], present["data"]
    if before["images"] != now["images"]:
        found.append(f"the data or --limit ({before['images']:,} images in the run, {now['images']:,} now)")
    elif (before["sha256"], before["shape"]) != (now["sha256"], now["shape"]):
        found.append(f"the data (the run has other images, from {before['name']})")
    elif before.get("labels_sha256") != now["labels_sha256"]:
        found.append("the data's labels")
    found += _changes("", stored["settings"], present["settings"])
    return "; ".join(found[:_DIFFERENCES_NAMED])


def _changes(name: str, before: Any, now: Any) -> Iterator[str]:
    if isinstance(before, dict) and isinstance(now, dict) and (name != "methods" or before.keys() == now.keys()):
        # A setting that one of the two lacks came or went with a release.
        for key in (key for key in before if key in now):
            owner = "" if name in ("", "methods") else name
            yield from _changes(owner if key == "settings" else f"{owner} {key}".strip(), before[key], now[key])
    elif before != now:
        yield f"{name} ({_short(before)} in the run, {_short(now)} now)"


def _short(value: Any) -> str:
    text = ", ".join(value) if isinstance(value, dict) else "none" if value is None else str(value)
    return text if len(text) <= 60 else f"{text[:12]}..."
