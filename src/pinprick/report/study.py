"""The rows of `pinprick table`: one for each model and method, over all the runs and seeds that belong together."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from statistics import fmean, median, stdev

import numpy as np

from pinprick.analysis.inference import median_interval
from pinprick.report.series import run_titles
from pinprick.runs.manifest import AttackRecord, ModelRecord
from pinprick.runs.records import Record
from pinprick.runs.stored import Run
from pinprick.runs.summary import budgets_of, counting, interval, size_of, standing, unit_of
from pinprick.runs.threats import only, search_of, threat_of, threat_words
from pinprick.text.words import MISSING

USUAL_BUDGETS = (1, 2, 5, 10)
_SAME_ANSWERS = 2e-3  # Two copies of one model differ by less than this share of their logits' spread.


@dataclass(frozen=True)
class Estimate:
    """A mean over seeds, the ends of its 95% interval over images, and its standard deviation over seeds."""

    value: float
    low: float | None
    high: float | None
    spread: float | None


@dataclass(frozen=True)
class Row:
    names: dict[str, str]  # The text columns.
    images: int
    seeds: int
    clean: Estimate | None  # None without labels.
    accuracy: dict[int, Estimate | None]  # None where the budget was not searched, or every search was inconclusive.
    fooled: Estimate | None
    inconclusive: int  # The most under any one seed.
    size: Estimate | None


@dataclass(frozen=True)
class _Search:
    """One method of one run, with its rows in an order that does not depend on the data's."""

    run: Run
    title: str
    name: str
    records: list[Record]

    @property
    def attack(self) -> AttackRecord:
        return self.run.attacks[self.name]

    @property
    def unit(self) -> str:
        return unit_of(self.run, self.name)

    @property
    def budgets(self) -> list[int]:
        return budgets_of(self.run, self.name)

    @property
    def reach(self) -> float:
        return max(self.budgets, default=np.inf)

    def repeats(self, other: "_Search") -> bool:
        return self.attack.seed == other.attack.seed and (not self.budgets or bool({*self.budgets} & {*other.budgets}))

    def speaks_for(self, budget: int) -> bool:
        statuses = {record.status for record in self.records} - {"misclassified"}
        return budget in (self.budgets or [budget]) and statuses != {"inconclusive"}


@dataclass(frozen=True)
class _Model:
    record: ModelRecord
    title: str  # That of its first run.
    groups: dict[object, list[_Search]]


def study_rows(runs: list[Run], budgets: Sequence[int]) -> list[Row]:
    """Searches share a row if they have the same model, images, threat and settings, whatever the seed or budget."""
    models = list[_Model]()
    for run, title in zip(runs, run_titles(runs), strict=True):
        model = next((each for each in models if _same_model(each.record, run.manifest.model)), None)
        if model is None:
            models.append(model := _Model(run.manifest.model, title, defaultdict(list)))
        for name, attack in run.attacks.items():
            if records := sorted(run.rows(name), key=lambda record: (record.original_sha256, record.truth)):
                # A model that shows no scores can be told from another only by its decisions.
                known = bool(run.manifest.model.answers or run.manifest.model.random)
                images = tuple(
                    (row.original_sha256, row.truth, known or bool(row.decision) or row.clean_prediction)
                    for row in records
                )
                search = _Search(run, title, name, records)
                key = images, repr(threat_of(run)), run.settings.guide, search_of(attack), bool(search.budgets)
                # A search that was made twice gets a second row, since the better of two would flatter the method.
                copy = next(at for at in count() if not any(map(search.repeats, model.groups[key, at])))
                model.groups[key, copy].append(search)
    groups = [(model, searches) for model in models for searches in model.groups.values()]
    rows = [_row(_names(searches, [own for _, own in groups]), searches, budgets) for _, searches in groups]
    namesakes = Counter(model.record.name for model in models)
    for row, (model, _) in zip(rows, groups, strict=True):
        row.names["model"] += f" ({model.title})" * (namesakes[model.record.name] > 1)
    alike = Counter((*row.names.values(), row.images) for row in rows)
    for row, (_, searches) in zip(rows, groups, strict=True):
        row.names["method"] += f" in {searches[0].title}" * (alike[(*row.names.values(), row.images)] > 1)
    return rows


def _same_model(one: ModelRecord, other: ModelRecord) -> bool:
    """Weights inside a function have no hash, and one set of weights may serve two networks, so answers count too."""
    facts = [(each.name, each.sha256, each.mean, each.std, each.preprocessing, each.random) for each in (one, other)]
    if facts[0] != facts[1] or not (one.answers and other.answers):
        return facts[0] == facts[1] and one.code_sha256 == other.code_sha256
    return all(
        len(before) == len(now) and np.abs(np.subtract(before, now)).max() <= _SAME_ANSWERS * np.ptp(before)
        for before, now in zip(one.answers, other.answers, strict=False)
    )


def _names(searches: list[_Search], groups: list[list[_Search]]) -> dict[str, str]:
    """A method is told by its steps, and by any setting in which it differs from its namesakes in the table."""
    search, everything = searches[0], [own[0] for own in groups]
    attack, run = search.attack, search.run
    namesakes = [each.attack for each in everything if each.attack.method == attack.method]
    details = [
        f"{key}={value}"
        for key, value in attack.settings.items()
        if value is not None and (key == "steps" or any(each.settings.get(key) != value for each in namesakes))
    ]
    if attack.code_sha256 and any(each.code_sha256 != attack.code_sha256 for each in namesakes):
        details.append(f"code {attack.code_sha256[:8]}")
    details += [f"guided by {run.settings.guide}"] if run.settings.guide else []
    method = f"own-{attack.method}" if search.name.startswith(f"own-{attack.method}") else attack.method
    names = {
        "model": run.manifest.model.name,
        "method": f"{method} ({', '.join(details)})" if details else method,
        "unit": "pixels in a region" if attack.structure == "region" else f"{search.unit}s",
    }
    if any(each.budgets for each in everything):
        names["searched"] = "any size" if not search.budgets else f"up to {max(each.reach for each in searches):,}"
    if any(threat_of(each.run) for each in everything):
        names["threat"] = threat_words(run) or MISSING
    if len({each.run.manifest.data.name for each in everything}) > 1:
        names["data"] = run.manifest.data.name
    return names


def _row(names: dict[str, str], searches: list[_Search], budgets: Sequence[int]) -> Row:
    first, seeds = searches[0], {search.attack.seed for search in searches}
    images, unit = len(counting(first.run, first.records)), first.unit
    standings = [standing(each.records, unit, filter(each.speaks_for, budgets)) for each in searches]
    # What fell, and to how little, is taken from the searches that were allowed the most.
    furthest = max(search.reach for search in searches)
    widest = [search.records for search in searches if search.reach == furthest]
    won = [[size_of(record, unit) for record in records if record.status == "success"] for records in widest]
    attacked = [sum(record.status != "misclassified" for record in records) for records in widest]
    labelled = first.run.manifest.data.labels is not None
    return Row(
        names,
        images,
        len(seeds),
        _share([(round(only(first.run, [first.name]).figures.clean_accuracy.accuracy * images), images)] * labelled),
        {
            budget: _share([(own[budget], images) for own in standings if budget in own and images])
            for budget in budgets
        },
        _share([(len(own), total) for own, total in zip(won, attacked, strict=True) if total]),
        max(sum(record.status == "inconclusive" for record in search.records) for search in searches),
        _over_seeds([(median(own), median_interval(own)) for own in won if own]),
    )


def _share(counts: list[tuple[int, int]]) -> Estimate | None:
    return _over_seeds([(part / total, interval(part, total)) for part, total in counts])


def _over_seeds(each: list[tuple[float, tuple[float, float] | None]]) -> Estimate | None:
    """Seeds see the same images, so more of them do not narrow the interval: its ends are means too."""
    if not each:
        return None
    values, ends = [value for value, _ in each], [own for _, own in each if own is not None]
    low, high = map(fmean, zip(*ends, strict=True)) if len(ends) == len(each) else (None, None)
    return Estimate(fmean(values), low, high, stdev(values) if len(values) > 1 else None)
