"""What must agree before figures from different runs may stand in one row, or be set against each other."""

import json
from pathlib import Path
from typing import Any

import msgspec

from pinprick.errors import InputError
from pinprick.runs.manifest import AttackRecord
from pinprick.runs.stored import Run, read_run

# Every other setting of a run is part of its threat. Budgets and structures are too, but are matched one by one.
_NOT_THE_THREAT = ("methods", "seed", "exhaustive", "guide", "explanation", "structure", "budget", "smaller_budgets")


def finished_audit(run: Run | str | Path) -> Run:
    """The run, as it now lies on disk.

    Raises:
        InputError: It is no run, is damaged or unfinished, or holds explanations.
    """
    stored = read_run(run.folder if isinstance(run, Run) else Path(run).expanduser())
    if not stored.manifest.complete:
        raise InputError(f"{stored.folder} is unfinished: give its command again to finish it.")
    if stored.is_explanation:
        raise InputError(
            f"{stored.folder} holds explanations, which have no accuracy: name a run of `pinprick attack`."
        )
    return stored


def threat_of(run: Run) -> dict[str, Any]:
    """What counts as fooled and what may change, by the names in run.json, where it is not the default."""
    first = next(iter(run.attacks.values()))
    parts = {"target": first.target, "confidence": first.confidence} | {
        name: value for name, value in msgspec.to_builtins(run.settings).items() if name not in _NOT_THE_THREAT
    }
    usual = {"space": "input", "max_change": 1}
    return {name: value for name, value in parts.items() if value is not None and value != usual.get(name)}


def threat_words(run: Run) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {in_words(run, name)}" for name in threat_of(run))


def in_words(run: Run, name: str) -> str:
    """One part of the run's threat."""
    value = threat_of(run).get(name)
    if value is None:
        return "input" if name == "space" else "none"
    if name == "target" and not isinstance(value, str):
        return run.class_name(value) if isinstance(value, int) else "for each image"
    if name == "max_change":
        return f"{255 * value:.3g}/255"
    # A mask is known by its hash, of which the beginning is enough.
    return str(getattr(run.settings, name, value))[: 8 if name == "mask" else None]


def search_of(attack: AttackRecord) -> str:
    """It is equal for two attacks that differ in their seeds at most."""
    settings = {key: value for key, value in attack.settings.items() if value is not None}
    return json.dumps([attack.method, attack.structure, settings, attack.code_sha256], sort_keys=True)


def only(run: Run, names: list[str]) -> Run:
    """The run as it would be with these attacks alone."""
    settings = msgspec.structs.replace(run.settings, methods={name: run.attacks[name] for name in names})
    records = [record for record in run.records if record.method in settings.methods]
    return Run(run.folder, msgspec.structs.replace(run.manifest, settings=settings), records)
