"""What a run is to do with each image."""

import re
from collections.abc import Callable, Container, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain, count
from typing import Any

import msgspec
import torch
from torch import Tensor

from pinprick.audit.own_attack import code_digest, own_method
from pinprick.core.codec import Pixels
from pinprick.core.inputs import as_classes, as_count, check_known
from pinprick.core.method import Method
from pinprick.core.structure import Structure
from pinprick.driver.options import TARGET_KINDS, Options, Target, method_with
from pinprick.errors import InputError
from pinprick.methods import METHODS
from pinprick.methods.auto import Auto
from pinprick.methods.exhaustive import Exhaustive
from pinprick.runs.files import checksum
from pinprick.runs.goals import described_goal
from pinprick.runs.manifest import AttackRecord, Settings
from pinprick.runs.png import digest
from pinprick.runs.records import EXHAUSTIVE
from pinprick.sources.feed import Feed
from pinprick.text.words import printable

_MOST_BUDGETS = 100
Attack = str | Method | Callable[..., Tensor]  # A name, FILE.py:NAME, settings, or a function of the user's.


@dataclass(frozen=True)
class Plan:
    attacks: dict[str, Options]  # By their names in the `method` column. They share the first one's limits and seed.
    smaller_budgets: tuple[int, ...] = ()  # They are searched before the attacks' own budget, in rising order.
    limit: int | None = None  # The attacks take so many images. The data has more where the stored run has.
    gate: bool = False  # Whether the run must have `auto` at its default effort on every image.
    space: str = "input"
    jpeg: int | None = None
    queries: int | None = None  # Over all attacks. Each attack's own quota is its share.
    guide: str | None = None

    def __post_init__(self) -> None:
        if EXHAUSTIVE in self.attacks and (self.space == "file" or self.jpeg or self.queries):
            raise InputError(
                "An exhaustive search tries the model's own input: use --space input, with no --jpeg or --queries."
            )
        if self.queries is not None and self.gate:
            raise InputError(
                "--fail-under runs auto at its full effort, which --queries would cut short: give one of them."
            )
        if self.queries is not None and self.smaller_budgets:
            raise InputError("Several budgets would share the cap of --queries: give one budget, in a run of its own.")

    @property
    def first(self) -> Options:
        return next(iter(self.attacks.values()))

    @property
    def mask(self) -> Pixels | None:
        return (255 * self.first.mask.to(torch.uint8)).numpy() if isinstance(self.first.mask, Tensor) else None

    def with_exhaustive(self) -> "Plan":
        if self.first.budget == 0:
            raise InputError("An exhaustive search changes one pixel or element: give a budget of at least 1.")
        elementwise = all(attack.unit is Structure.ELEMENT for attack in self.attacks.values())
        search = replace(self.first, method=Exhaustive(), structure="element" if elementwise else "pixel", budget=1)
        return replace(self, attacks=self.attacks | {EXHAUSTIVE: search})

    def described(self) -> Settings:
        first, asked = self.first, {attack.structure for name, attack in self.attacks.items() if name != EXHAUSTIVE}
        return Settings(
            methods={name: self.described_attack(attack) for name, attack in self.attacks.items()},
            max_change=first.max_change, budget=first.budget, smaller_budgets=list(self.smaller_budgets),
            structure=first.structure and first.unit.value if len(asked) == 1 else None,
            mask=None if self.mask is None else digest(self.mask), seed=first.seed,
            exhaustive=EXHAUSTIVE in self.attacks, space="file" if self.space == "file" else "input", jpeg=self.jpeg,
            queries=self.queries, guide=self.guide, explanation=first.local, goal=described_goal(first.goal),
        )  # fmt: skip

    def described_attack(self, attack: Options) -> AttackRecord:
        method = attack.method
        limited = any(limit is not None for limit in (attack.budget, attack.max_change, attack.mask))
        described = {
            "method": method.name, "structure": attack.unit.value, "target": attack.target,
            "confidence": attack.confidence, "settings": asdict(method), "seed": attack.seed,
            "code_sha256": code_digest(method),
            "full_effort": self.queries is None and type(method) is Auto and method.at_full_effort(limited),
        }  # fmt: skip
        try:
            # Settings may be numpy's or torch's numbers.
            text = msgspec.json.encode(described, enc_hook=lambda number: number.item())
        except (AttributeError, TypeError, ValueError, RuntimeError):
            raise InputError(f"A setting of {method.name} cannot be stored: use numbers, text and lists.") from None
        return msgspec.json.decode(text, type=AttackRecord)


def folder_of(name: str) -> str:
    """Where an attack's images go: its name, made safe and kept distinct."""
    safe = re.sub(r"[^a-z0-9-]+", "-", name.lower())[:60]
    return name if safe == name != "original" else f"{safe}_{checksum(name.encode().hex().encode())[:8]}"


def named_methods(methods: Attack | Sequence[Attack], steps: int | None) -> dict[str, Method]:
    """By their names; a second set of settings for the same method is NAME-2."""
    listed = [methods] if isinstance(methods, str) or not isinstance(methods, Sequence) else methods
    if not listed:
        raise InputError("method is an empty list: name at least one, such as 'auto'.")
    named: dict[str, Method] = {}
    for method in (method_with(own_method(method) or method, steps) for method in dict.fromkeys(listed)):  # type: ignore[arg-type]
        if method not in named.values():
            named[free_name(column_name(method), named)] = method
    return named


def column_name(method: Method) -> str:
    """A user's own attack never passes for one of Pinprick's."""
    borrowed = code_digest(method) is not None and method.name in (*METHODS, EXHAUSTIVE)
    return printable(f"own-{method.name}" if borrowed else method.name)


def free_name(name: str, taken: Container[str]) -> str:
    return next(each for each in chain([name], (f"{name}-{number}" for number in count(2))) if each not in taken)


def budgets_in(budget: int | Sequence[int] | None) -> list[int]:
    """The distinct budgets, in rising order."""
    if budget is None:
        return []
    plain: Any = budget.tolist() if hasattr(budget, "tolist") else budget
    given = plain if isinstance(plain, Sequence) and not isinstance(plain, str) else [plain]
    if not 0 < len(given) <= _MOST_BUDGETS or any(each is None for each in given):
        raise InputError(f"budget takes 1 to {_MOST_BUDGETS} numbers. Without it, one search gives every budget.")
    return sorted({as_count(each, "budget", 0) or 0 for each in given})


def target_for(target: Target | str, feed: Feed) -> str | int | list[int] | None:
    """A kind of target, a class by index, name or WordNet id, or a class for each image of the data."""
    if target is None or (isinstance(target, str) and target.strip().lower() in TARGET_KINDS):
        return target and target.strip().lower()
    if isinstance(target, str):
        try:
            return feed.classes.index(target, "The target")
        except InputError as error:
            raise InputError(f"{error} Or use {', '.join(TARGET_KINDS)}.") from None
    each = check_known(as_classes(target, "target", len(feed)), "target", feed.classes.count)
    return int(each[0]) if (each == each[0]).all() else each.tolist()
