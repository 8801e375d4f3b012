"""One batch through every attack of a plan, into rows and images."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, cast

from torch import Tensor

from pinprick.audit.plan import Plan, folder_of
from pinprick.core.codec import Pixels
from pinprick.core.decision import Box, Decision, Found
from pinprick.core.goals.tags import Tags
from pinprick.core.result import Result
from pinprick.core.threat import to_bytes
from pinprick.driver.attacker import Attacker
from pinprick.driver.exhaustive import with_bounds
from pinprick.driver.options import Options
from pinprick.driver.photos import PhotoAttacker
from pinprick.runs.manifest import Skipped
from pinprick.runs.png import digest
from pinprick.runs.records import DOUBTED, EXHAUSTIVE, SIZES, Record
from pinprick.runs.store import Part, Work
from pinprick.runs.stored import Run
from pinprick.sources.feed import Batch
from pinprick.sources.models import LoadedModel
from pinprick.text.words import printable

_LONGEST_NOTE = 500
_SETTLED = ("success", "misclassified")  # A larger budget would change nothing for these.
_FOLDERS = re.compile(r"""(?<![\w./])(?:[A-Za-z]:)?[/\\](?:[^/\\'"\s][^/\\'"\n]*[/\\]+)+""")
Progress = Callable[[float], None]


class Worker:
    def __init__(self, plan: Plan, model: LoadedModel, attacker: Attacker, work: Work, stored: Run) -> None:
        self.plan, self.model, self.attacker, self.missing = plan, model, attacker, work.missing
        self.proofs = {record.index: record for record in stored.rows(EXHAUSTIVE)}
        self.attacks = work.manifest.settings.methods
        self.remarks = list(model.remarks)  # They join the diagnostics of every batch.

    def count(self, indices: Iterable[int]) -> int:
        """How many of these images some attack has yet to take."""
        return sum(any(index in missing for missing in self.missing.values()) for index in indices)

    def work(self, batch: Batch, progress: Progress) -> tuple[Part, dict[str, Pixels]]:
        """The rows that the batch lacks, as a part, and their images by path."""
        part = Part([], [Skipped(index, name, str(error)) for index, name, error in batch.skipped], [*self.remarks], {})
        records, images = dict[tuple[int, str], Record](), dict[str, Pixels]()
        # Each budget gets the very search that a run of its own would make, random draws included, so no accuracy can
        # be higher than there. That costs little, because an image that fell at a smaller budget soon falls again.
        stages = [
            (name, replace(options, budget=budget))
            for name, options in self.plan.attacks.items()
            if not self.missing[name].isdisjoint(batch.indices)
            for budget in (*(() if name == EXHAUSTIVE else self.plan.smaller_budgets), options.budget)
        ]
        for stage, (name, options) in enumerate(stages):
            self.attacker.progress = lambda share, stage=stage: progress((stage + share) / len(stages))  # type: ignore[misc]
            wanted, found = _only(batch, self.missing[name].intersection(batch.indices)), dict[str, Pixels]()
            for record in self._searched(name, wanted, options, part, found):
                records[record.index, name] = _after(records.get((record.index, name)), record)
            images = found | images
        return part.holding([self._bounded(record) for record in records.values()]), images

    def _searched(
        self, name: str, batch: Batch, options: Options, part: Part, images: dict[str, Pixels]
    ) -> Iterator[Record]:
        """The rows of one search. What else it gives is added to `part` and `images`."""
        if not batch.indices:
            return
        if isinstance(options.target, list):
            options = replace(options, target=[options.target[index] for index in batch.indices])
        for rows, result, files in self._attacked(batch, options):
            records = self._rows(name, result, batch, rows, files, images)
            part.diagnostics += map(_for_storing, result.diagnostics)
            if name == EXHAUSTIVE:
                searched = with_bounds(result, options)
                for record, bound, ruled_out in zip(
                    records, searched.lower_bound.tolist(), searched.ruled_out, strict=True
                ):
                    self.proofs[record.index] = replace(record, lower_bound=bound, ruled_out=ruled_out)
            elif result.forwards.any():
                self.attacker.form = result.form  # The whole run has one form, as when it is continued.
                part.search = {"device": self.model.device.type, "form": result.form, "loop": _for_storing(result.loop)}
            yield from records

    def _bounded(self, record: Record) -> Record:
        proof = self.proofs.get(record.index)
        return record if proof is None else record.bounded_by(proof, self.attacks[EXHAUSTIVE].structure)

    def _attacked(self, batch: Batch, options: Options) -> Iterator[tuple[list[int], Result, list[Pixels]]]:
        """For each group of images that were attacked together: their rows in the batch, result and files."""
        if self.plan.space == "file" or self.plan.jpeg is not None:
            photos = PhotoAttacker(
                self.attacker, self.model.pipeline(self.plan.space), self.plan.jpeg, self.model.device
            )
            yield from photos.run(batch.pixels, batch.labels, options, batch.indices)
        else:
            result = self.attacker.run(batch.images.to(self.model.device), batch.labels, options, batch.indices)
            yield list(range(len(result))), result, list(to_bytes(result.adversarial).cpu().numpy())

    def _rows(
        self, name: str, result: Result, batch: Batch, rows: list[int], files: list[Pixels], images: dict[str, Pixels]
    ) -> list[Record]:
        """The result as rows. The images that they name are added to `images`."""
        values = _answers(result) | {name: _listed(getattr(result, name)) for name in ("forwards", "backwards", *SIZES)}
        targets = [None] * len(result) if result.targets is None else result.targets.tolist()
        records = []
        for row, at in enumerate(rows):
            index = batch.indices[at]
            original = f"images/original/{index:06d}.png"
            changed = f"images/{folder_of(name)}/{index:06d}.png" if result.status[row] == "success" else original
            images |= {changed: files[row], original: batch.pixels[at]}
            record = Record(
                **{column: value[row] for column, value in values.items()},
                index=index, image=batch.names[at], method=name, status=result.status[row], target=targets[row],
                original=original, original_sha256=digest(images[original]),
                adversarial=changed, adversarial_sha256=digest(images[changed]),
                seconds=_rounded(result.seconds / len(result)), form=result.form,
                note=_for_storing(result.notes[row]), lower_bound=None, ruled_out="", proved_minimal=False,
            )  # fmt: skip
            records.append(record)
        return records


def _answers(result: Result) -> dict[str, list[Any]]:
    """The fields of each row that hold the model's answers. Under `Tags`, they are about the tag that flipped."""
    columns = {
        "label": result.labels, "prediction": result.predictions, "confidence": result.confidences,
        "clean_prediction": result.clean_predictions, "clean_confidence": result.clean_confidences,
    }  # fmt: skip
    if result.decisions is None or result.clean_decisions is None:
        return {column: _listed(values) for column, values in columns.items()}
    before, after = ([_short(each) for each in side] for side in (result.clean_decisions, result.decisions))
    decisions: dict[str, list[Any]] = {"clean_decision": before, "decision": after}
    if not isinstance(result.goal, Tags):
        return decisions | {column: _listed(values) for column, values in columns.items()}
    return decisions | {
        **{column: [each.label for each in after] for column in ("label", "prediction", "clean_prediction")},
        "confidence": [each.score for each in after],
        "clean_confidence": [each.score for each in before],
        "tags": [tuple(row.nonzero()[:, 0].tolist()) for row in result.labels],
    }


def _short(decision: Decision) -> Decision:
    """Without the digits that mean nothing."""
    found = [
        Found(each.label, _rounded(each.score), each.box and cast(Box, tuple(round(edge, 2) for edge in each.box)))
        for each in decision.found
    ]
    return Decision(decision.label, _rounded(decision.score), _rounded(decision.margin), tuple(found))


def _listed(values: Tensor) -> list[Any]:
    return [_rounded(value) for value in values.tolist()]


def _only(batch: Batch, indices: set[int]) -> Batch:
    rows = [row for row, index in enumerate(batch.indices) if index in indices]
    return replace(
        batch,
        indices=[batch.indices[row] for row in rows],
        names=[batch.names[row] for row in rows],
        pixels=[batch.pixels[row] for row in rows],
        labels=None if batch.labels is None else batch.labels[rows],
    )


def _after(earlier: Record | None, record: Record) -> Record:
    """One row for an image's searches at rising budgets: the first success or the last miss, with all their costs."""
    if earlier is None:
        return record
    doubted = record.status == "success" and earlier.status == "inconclusive"
    kept = earlier if earlier.status in _SETTLED else record
    return replace(
        kept,
        forwards=earlier.forwards + record.forwards,
        backwards=earlier.backwards + record.backwards,
        seconds=_rounded(earlier.seconds + record.seconds),
        note=DOUBTED + earlier.note if doubted else kept.note,
    )


def _for_storing(text: str) -> str:
    """A model's error may name its files, and people mail their runs, so each path is cut down to its last part."""
    return printable(_FOLDERS.sub("", text))[:_LONGEST_NOTE]


def _rounded(value: Any) -> Any:
    """To the digits that float32 has."""
    return float(f"{value:.7g}") if isinstance(value, float) else value
