"""Whether a model is the one that a run attacked: by its weights, its code, and above all its answers."""

import hashlib
import math

import numpy as np
import torch
from torch import Tensor

from pinprick.analysis.replay import answers
from pinprick.audit.decision_claims import Replayer
from pinprick.core.inputs import as_images
from pinprick.core.outputs import Output
from pinprick.errors import InputError
from pinprick.runs.goals import goal_of
from pinprick.runs.manifest import ModelRecord
from pinprick.runs.records import Record
from pinprick.runs.stored import Run
from pinprick.sources.models import LoadedModel, code_in
from pinprick.text.words import first_few, printable

# Logits may differ by these shares of their spread: on one kind of CPU arithmetic, and on any other device.
SAME_DEVICE, OTHER_DEVICE = 2e-3, 0.03
_MOST_ANSWERS = 1000  # Of an output such as a segmenter's, only this many values are kept.
_SAMPLED_ROWS = 16  # This many of a run's originals are checked, and as many of its successes.


def described_model(model: LoadedModel, shape: tuple[int, int, int]) -> ModelRecord:
    """A local model goes by its file's name alone, since people mail their runs."""
    logits, random = _answers(model, shape)
    return ModelRecord(
        name=model.name,
        spec=model.spec if not model.local else model.name if code_in(model.spec or "") else None,
        sha256=model.sha256,
        code_sha256=code_digest(model.spec),
        answers=logits,
        random=random,
        mean=model.mean,
        std=model.std,
        size=model.size,
        preprocessing=model.preprocessing.description,
        texts=list(model.texts.classes or ()) if model.texts else None,
        prompt=model.texts.prompt if model.texts else None,
    )


def code_digest(spec: str | None) -> str | None:
    code = None if spec is None else code_in(spec)
    if code is None or not code[0].is_file():
        return None
    with code[0].open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def model_difference(stored: ModelRecord, present: ModelRecord, slack: float = OTHER_DEVICE) -> str:
    """What shows the present model to be another than the stored one; empty if nothing does."""
    if None not in (stored.sha256, present.sha256) and stored.sha256 != present.sha256:
        return f"the model's weights (the run has {stored.name})"
    if stored.preprocessing != present.preprocessing:
        return f"preprocessing ({stored.preprocessing} in the run, {present.preprocessing} now)"
    if stored.prompt != present.prompt:
        return f"the prompt ({stored.prompt!r} in the run, {present.prompt!r} now)"
    if stored.texts != present.texts:
        return f"the classes (the run has {printable(first_few(stored.texts or ['none']))})"
    for key, before, now in (("mean", stored.mean, present.mean), ("std", stored.std, present.std)):
        if before != now:
            return f"{key} ({before or 'none'} in the run, {now or 'none'} now)"
    for before, now in zip(stored.answers or [], present.answers or [], strict=False):
        change = np.subtract(before, now[: len(before)]) if len(now) >= len(before) else np.array([0, math.inf])
        if np.abs(change - change.mean()).max() > slack * np.ptp(before):
            return f"the model's answers (the run has {stored.name})"
    return ""


def changed_answer(run: Run, model: LoadedModel, slack: float) -> str:
    """A sampled original or success that the model no longer answers as the run says; empty if there is none."""
    if (goal := goal_of(run, model.goal)) is not None:
        return _changed_decision(run, Replayer(run, model, goal))
    answered = [record for record in run.records if record.clean_prediction >= 0]
    random = run.manifest.model.random
    originals = [] if random else _sample(list({record.index: record for record in answered}.values()))
    claims = [(record.original, record.clean_prediction, record.clean_confidence) for record in originals]
    successes = _sample([record for record in answered if record.status == "success"])
    claims += [(record.adversarial, record.prediction, record.confidence) for record in successes]
    if not claims:
        return ""
    given = [answers(run, model, [run.image(path)])[0] for path, _, _ in claims]
    if random:
        undone = sum(int(logits.argmax()) == record.label for logits, record in zip(given, successes, strict=True))
        return "its answers to the saved attacks" if undone > max(1, len(successes) / 4) else ""
    for (path, prediction, confidence), logits in zip(claims, given, strict=True):
        if not _answers_so(logits, prediction, confidence, slack):
            return f"its answer to {path}"
    return ""


def _changed_decision(run: Run, replayer: Replayer) -> str:
    rows = _sample([record for record in run.records if record.status == "success"])
    rows += _sample([record for record in run.records if record.status != "success"])
    faults = replayer.faults(rows, [(run.image(row.original), run.image(row.adversarial)) for row in rows])
    changed = [row.image for row, found in zip(rows, faults, strict=True) if found]
    return f"its decision on {changed[0]}" if len(changed) > run.manifest.model.random * max(1, len(rows) / 4) else ""


def _answers_so(logits: Tensor, prediction: int, confidence: float, slack: float) -> bool:
    """The odds are compared, since a confident model's probability hardly moves when its logits do."""
    if not (logits.isfinite().all() and prediction < len(logits)):
        return False
    others = logits[torch.arange(len(logits)) != prediction]
    room, odds = slack * (logits.max() - logits.min()), logits[prediction] - others.logsumexp(0)
    within = (odds - room).sigmoid() - 1e-5 <= confidence <= (odds + room).sigmoid() + 1e-5
    return bool(within and logits[prediction] + room >= others.max())


def _sample(records: list[Record]) -> list[Record]:
    return records[:: math.ceil(len(records) / _SAMPLED_ROWS) or 1]


def _answers(model: LoadedModel, shape: tuple[int, int, int]) -> tuple[list[list[float]] | None, bool]:
    """The logits for fixed pictures tell models apart where hashes cannot, as with weights inside a function.

    Also returns whether the model is random, and so has no such answers. Nor has one that gives a class or detections.
    """
    position = torch.arange(math.prod(shape)).view(shape)
    stripes, ramp = position * 7 // 5 % 251, 64 + 128 * position // position.numel()
    # A defence against sparse changes may touch nothing but such specks.
    specks = torch.where(position[0] * 37 % 101 < 3, 255 * (position % 2), ramp)
    pictures = torch.stack([stripes, ramp, specks]).to(model.device, torch.uint8)
    try:
        with model.probed.engine(as_images(pictures)) as engine:
            if engine.judge.draws > 1 or engine.judge.classifier.output in (Output.LABELS, Output.DETECTIONS):
                return None, engine.judge.draws > 1
    except InputError:  # The model refuses these pictures, as it may refuse any image.
        return None, False
    logits = model.probed.logits(pictures, alone=True, unsaturated=True)
    logits = logits[:, :: math.ceil(logits.shape[1] / _MOST_ANSWERS) if model.probed.reading.raw else 1]
    centred = (logits - logits.mean(1, keepdim=True)).tolist()
    return [[float(f"{logit:.6g}") for logit in row] for row in centred] if logits.isfinite().all() else None, False
