"""What a run with a goal claims of the model's decisions, held against those that it makes now."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median

import numpy as np
import torch

from pinprick.core.codec import Pixels, as_photo, as_pixels, through_jpeg
from pinprick.core.decision import Decision, Found
from pinprick.core.goal import Goal
from pinprick.core.goals.tags import Tags
from pinprick.core.guide import PLAIN
from pinprick.core.result import Result
from pinprick.driver.attacker import Attacker
from pinprick.driver.options import Options
from pinprick.driver.photos import PhotoAttacker
from pinprick.errors import InputError
from pinprick.methods.auto import Auto
from pinprick.runs import decision_words
from pinprick.runs.records import Record
from pinprick.runs.stored import Run
from pinprick.sources.models import LoadedModel

# Another device or batch size may move a probability by this much, and a box by this share of its size.
_SLACK = 0.02
_MARGIN_SLACK = 0.1  # The same for a margin, as a share of the run's usual one.


@dataclass(frozen=True)
class Replay:
    """What the model makes of one saved image, under the labels of its row."""

    met: bool  # Whether the goal is met.
    decision: Decision  # Under `Tags`, its class is the row's own.
    prediction: int
    confidence: float

    @property
    def answered(self) -> bool:
        return self.decision.margin != 0


class Replayer:
    """Shows a run's images to a model. An attack with a budget of 0 reads them exactly as the run did."""

    def __init__(self, run: Run, model: LoadedModel, goal: Goal) -> None:
        assert run.settings.goal is not None
        self.run, self.model, self.goal, self.stored = run, model, goal, run.settings.goal
        self.attacker = Attacker(model.probed, form=PLAIN)
        margins = [abs(record.clean_decision.margin) for record in run.records if record.clean_decision]
        self.margin_slack = _MARGIN_SLACK * max(median(margins or [0]), self.stored.kind != "own")

    def replays(self, records: Sequence[Record], images: Sequence[Pixels], jpeg: int | None = None) -> list[Replay]:
        """One for each row and its image, once that has been saved at this JPEG quality."""
        if not records:
            return []
        images = images if jpeg is None else [as_pixels(through_jpeg(as_photo(each), jpeg)) for each in images]
        targets = [record.target or 0 for record in records] if self.run.targeted else None
        options, labels = Options(method=Auto(), goal=self.goal, target=targets, budget=0), self._labels(records)
        if self.run.settings.space == "input":
            batch = torch.from_numpy(np.stack(images)).to(self.model.device)
            results = [(list(range(len(records))), self.attacker.run(batch, labels, options))]
        else:
            photos = PhotoAttacker(self.attacker, self.model.pipeline("file"), None, self.model.device)
            results = [each[:2] for each in photos.run(images, labels, options, list(range(len(records))))]
        found = {at: self._replay(result, row, records[at]) for rows, result in results for row, at in enumerate(rows)}
        return [found[at] for at in range(len(records))]

    def faults(self, records: Sequence[Record], pairs: Sequence[tuple[Pixels, Pixels]]) -> list[list[str]]:
        """For each row, with its original and its result, the claims that do not hold."""
        won, jpeg = [at for at, record in enumerate(records) if record.status == "success"], self.run.settings.jpeg
        cleans, attacks = self.replays(records, [pair[0] for pair in pairs]), [pairs[at][1] for at in won]
        attacked = dict(zip(won, self.replays([records[at] for at in won], attacks), strict=True))
        found = [list(self._faults(row, cleans[at], attacked.get(at, cleans[at]))) for at, row in enumerate(records)]
        for at, coded in (
            zip(won, self.replays([records[at] for at in won], attacks, jpeg), strict=True) if jpeg else ()
        ):
            found[at] += [f"as a JPEG of quality {jpeg}, {fault}" for fault in self._unfooled(coded)]
        return found

    def _faults(self, record: Record, clean: Replay, attacked: Replay) -> Iterator[str]:
        if record.clean_decision is None or record.decision is None:
            yield "the model's decisions are missing"
            return
        if record.status == "success":
            yield from self._unfooled(attacked)
        if self.run.manifest.model.random or record.status == "inconclusive":
            return
        if clean.met != (record.status == "misclassified") and abs(clean.decision.margin) > self.margin_slack / 10:
            yield f"the status is {record.status}, and the original has {self._said(clean.decision)}"
        claimed = (
            (record.original, clean, record.clean_decision, record.clean_prediction, record.clean_confidence),
            (record.adversarial, attacked, record.decision, record.prediction, record.confidence),
        )
        for path, now, decision, prediction, confidence in claimed:
            if not self._agree(decision, now.decision):
                yield f"the model gives {path} {self._said(now.decision)}, not {self._said(decision)}"
            elif self.stored.kind != "own" and not self._predicts(now, prediction, confidence):
                said = f"class {now.prediction} at {now.confidence:.3f}"
                yield f"the model gives {path} {said}, not {prediction} at {confidence:.3f}"

    def _unfooled(self, replay: Replay) -> Iterator[str]:
        if not replay.met:
            yield f"the model is not fooled: it gives {self._said(replay.decision)}"

    def _agree(self, stored: Decision, now: Decision) -> bool:
        """What lies at the very edge of an answer may be in it on one device, and not on another."""
        everything = (*stored.found, *now.found)
        edge = min((each.score for each in everything), default=0) if self.stored.k else self.stored.threshold
        return (
            stored.label == now.label
            and abs((stored.score or 0) - (now.score or 0)) <= _SLACK
            and abs(stored.margin - now.margin) <= max(self.margin_slack, _MARGIN_SLACK * abs(now.margin))
            and all(
                each.score <= edge + _SLACK or any(_same(each, other) for other in others.found)
                for own, others in ((stored, now), (now, stored))
                for each in own.found
            )
        )

    def _predicts(self, now: Replay, prediction: int, confidence: float) -> bool:
        if self.stored.kind == "vanish" and max(confidence, now.confidence) <= self.stored.threshold + _SLACK:
            return True
        leaders = [each.label for each in now.decision.found if abs(each.score - now.confidence) <= _SLACK]
        return prediction in (now.prediction, *leaders) and abs(confidence - now.confidence) <= _SLACK

    def _said(self, decision: Decision) -> str:
        said = decision_words.answer(self.stored, decision, self.run.class_name)
        return said if self.stored.kind == "own" else f"{said} (margin {decision.margin:.3g})"

    def _labels(self, records: Sequence[Record]) -> torch.Tensor:
        if not isinstance(self.goal, Tags):
            return torch.tensor([record.label for record in records])
        every = range(self.run.manifest.classes.count)
        if stray := [record for record in records if not {record.label, *(record.tags or ())} <= set(every)]:
            raise InputError(f"{stray[0].image} has a tag that the model lacks: the run was altered.")
        return torch.tensor([[tag in (record.tags or ()) for tag in every] for record in records])

    def _replay(self, result: Result, row: int, record: Record) -> Replay:
        assert result.clean_decisions is not None
        met, decision = result.status[row] == "misclassified", result.clean_decisions[row]
        if not isinstance(self.goal, Tags):
            return Replay(met, decision, int(result.clean_predictions[row]), float(result.clean_confidences[row]))
        score = float(result.clean_confidences[row, record.label])
        return Replay(met, replace(decision, label=record.label, score=score), record.label, score)


def _same(one: Found, other: Found) -> bool:
    if one.label != other.label or abs(one.score - other.score) > _SLACK:
        return False
    if one.box is None or other.box is None:
        return one.box == other.box
    size = max(one.box[2] - one.box[0], one.box[3] - one.box[1])
    return bool(np.abs(np.subtract(one.box, other.box)).max() <= max(_SLACK * size, 0.5))
