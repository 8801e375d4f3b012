"""A model's classes, and the index that a folder name, a label or a target stands for."""

import math
import re
import unicodedata
from collections.abc import Sequence
from difflib import get_close_matches
from functools import cache, cached_property

from pinprick.errors import InputError
from pinprick.text.words import class_name, printable

IMAGENET_CLASSES = 1000
_NUMBER = re.compile(r"\+?[0-9]{1,15}([.,][0-9]+)?([eE][+-][0-9]{2})?")  # 3 may be saved as 3.0, 3,00 or 3e+00.
_GROUPED = re.compile(r"[1-9][0-9]{0,2}[.,\s'][0-9]{3}")
_WORDNET_ID = re.compile(r"n[0-9]{8}")


@cache
def imagenet(count: int = IMAGENET_CLASSES) -> dict[str, str]:
    """The WordNet id and the synonyms of each class, in index order, of the ImageNet that has so many; else empty."""
    from timm.data.imagenet_info import ImageNetInfo, infer_imagenet_subset

    if (subset := infer_imagenet_subset({"num_classes": count})) is None:
        return {}
    info = ImageNetInfo(subset)
    return {synset: info.label_name_to_description(synset) for synset in info.label_names()}


@cache
def _first_names() -> dict[str, str]:
    return {synset: names.split(",")[0] for synset, names in imagenet().items()}


def is_wordnet_id(text: str) -> bool:
    return _WORDNET_ID.fullmatch(text.strip().lower()) is not None


def whole_number(text: str) -> int | None:
    number = float(text.replace(",", ".")) if _NUMBER.fullmatch(text.strip()) else math.nan
    return int(number) if number.is_integer() else None


def _readings(text: str) -> list[int]:
    """1,000 is one or a thousand."""
    grouped = int(re.sub(r"\D", "", text)) if _GROUPED.fullmatch(text.strip()) else None
    return [number for number in (whole_number(text), grouped) if number is not None]


def _plain(name: str) -> str:
    return " ".join(re.split(r"[\s_-]+", unicodedata.normalize("NFKC", name).casefold())).strip()


class UnknownClassError(InputError):
    """A name stands for none of the model's classes, or for several."""


class ClassNames:
    def __init__(self, count: int, names: Sequence[str] | None = None) -> None:
        if names is not None and len(names) != count:
            raise InputError(f"There are {len(names)} class names, but the model has {count} classes: give one each.")
        self.count = count
        self._given_names = [] if names is None else [str(name) for name in names]
        self._full_names = [
            (imagenet(count) or _first_names()).get(name, name) if is_wordnet_id(name) else name
            for name in self._given_names
        ]

    @cached_property
    def names(self) -> list[str] | None:
        """For showing: of ImageNet's lists of synonyms, the first alone."""
        if not self._full_names:
            return None
        listed = self.count >= IMAGENET_CLASSES
        return [printable(name.split(", ")[0] if listed else name) for name in self._full_names]

    def name(self, index: int) -> str:
        return class_name(index, self.names)

    def index(self, text: str, what: str = "The class") -> int:
        """The class with this name, index or WordNet id."""
        found = self.matches(text)
        if len(found) == 1:
            return found[0]
        if found:
            raise UnknownClassError(
                f"{what} {text!r} could be class {' or '.join(map(str, found))}: use its plain index."
            )
        near = get_close_matches(_plain(text), [_plain(name) for name in self.names or []], 1)
        names = (
            "name the classes with --classes" if self.names is None else f"a name such as {(near or self.names)[0]!r}"
        )
        raise UnknownClassError(
            f"{what} {text!r} is no class of the model: use an index from 0 to {self.count - 1}, or {names}."
        )

    def matches(self, text: str) -> list[int]:
        for table in self._tables:
            if _plain(text) in table:
                return table[_plain(text)]
        if numbers := _readings(text):
            return [number for number in numbers if number < self.count]
        if is_wordnet_id(text) and _plain(text) in imagenet(self.count):
            return [list(imagenet(self.count)).index(_plain(text))]
        if is_wordnet_id(text) and _plain(text) in imagenet():
            # The model has some of ImageNet's classes by their names, as a zero-shot model may.
            words = [imagenet()[_plain(text)], *imagenet()[_plain(text)].split(",")]
            return next(filter(None, (self._tables[0].get(_plain(word)) for word in words)), [])
        return []

    @cached_property
    def _tables(self) -> list[dict[str, list[int]]]:
        """Names as given, whole names, first synonyms, then any synonym: the first table that knows a word decides."""
        tables: list[dict[str, list[int]]] = [{}, {}, {}, {}]
        for index, (given, name) in enumerate(zip(self._given_names, self._full_names, strict=True)):
            synonyms = name.split(",")
            for table, words in zip(tables, ([given], [name], synonyms[:1], synonyms), strict=True):
                for word in {_plain(word) for word in words}:
                    table.setdefault(word, []).append(index)
        return tables
