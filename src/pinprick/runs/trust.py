"""Loading a run's model. A RUN may come from a stranger, so its word alone never makes code run.

A .py or .pt2 model is loaded unasked only if this user has attacked that very file before, and it lies outside the run.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from pinprick.errors import InputError
from pinprick.runs.manifest import code_digest, described_model, model_differences
from pinprick.runs.stored import Run
from pinprick.sources.models import LoadedModel, code_in, load_model


def remember(spec: str | None) -> None:
    # Where the cache cannot be written, the user names the model again.
    with suppress(OSError):
        if spec is not None and (note := _note(spec)) is not None:
            note.parent.mkdir(parents=True, exist_ok=True)
            note.touch()


def load_for(run: Run, named: str | None, device: str | None) -> LoadedModel:
    """The model that the user named or, where that is safe, the one that the run names."""
    stored = run.manifest["model"]
    spec = named or stored["spec"]
    if spec is None:
        raise InputError("This run's model was given in Python: name it with --model FILE.py:FUNCTION.")
    if named is None and (code := code_in(spec)) is not None:
        note = None if code[0].is_relative_to(run.folder.resolve()) else _note(spec)
        if note is None or not note.exists():
            raise InputError(
                f"This run's model, {spec}, is code that you have not run from there in its present form. "
                "If you trust it, name it with --model."
            )
    return load_model(spec, device, stored["mean"], stored["std"], stored["size"])


def model_of(run: Run, named: str | None, device: str | None) -> LoadedModel:
    """As `load_for`, and refuses a model that is not the run's."""
    model = load_for(run, named, device)
    if found := model_differences(run.manifest["model"], described_model(model, run.shape)):
        raise InputError(f"{model.name} differs from the run in {'; '.join(found)}: name the right one with --model.")
    return model


def _note(spec: str) -> Path | None:
    if (digest := code_digest(spec)) is None:
        return None
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "pinprick" / "named-models" / hashlib.sha256(os.fsencode(f"{spec}\0{digest}")).hexdigest()
