"""Labels as a source gives them: an index, and the names among which it counts."""

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
from torch import Tensor

from pinprick.errors import InputError

UNLABELLED = -1  # Hugging Face and torchvision mark withheld labels so.
_PLAIN_KEYS = ("label", "labels", "fine_label", "class", "target", "tags")
_ROWS = (list, tuple, Set, np.ndarray)
_TERSE_KEYS = ("cls", "y", "targets")


class Naming(Enum):
    """What a legend's names are worth."""

    NOTES = "The source numbers its classes itself, and the names describe them."
    LABELS = "The names are the labels: each must be a class of the model."
    HINTS = "They are the folders in which loose files lie, and are the labels only if each is a class."
    DOUBTFUL = "They describe an inner data set, whose labels the user's own class may have changed."


@dataclass(frozen=True)
class Legend:
    """The names for which a source's labels stand, in index order."""

    names: tuple[str, ...]
    naming: Naming
    subject: str  # A message about one of the names begins with it, as in "The folder".

    def __hash__(self) -> int:
        return hash((self.names[:1], self.subject))  # It is hashed for every image, and may hold thousands of names.


@dataclass(frozen=True, slots=True)
class Label:
    index: int
    legend: Legend | None = None  # Without one, the index is the model's own.
    # A row or a list of labels has these too. Its `index` counts only if it holds exactly one.
    tags: tuple[int, ...] | None = None
    width: int = 0  # The length of a row of 0 and 1.


def label_key(keys: Iterable[Any], with_names: Iterable[str] = ()) -> str | None:
    """The key or column that holds the labels. `with_names` are those that come with class names."""
    present = {str(key).lower(): key for key in keys}
    wanted = (*_PLAIN_KEYS, *map(str.lower, with_names), *_TERSE_KEYS)
    return next((present[key] for key in wanted if key in present), None)


def legend_of(names: Sequence[object] | None, source: str, naming: Naming = Naming.NOTES) -> Legend | None:
    return Legend(tuple(map(str, names)), naming, f"In {source}, the label") if names else None


def as_labels(values: Any, source: str, legend: Legend | None = None) -> list[Label]:
    """From indices, one-hot or multi-hot rows or lists of indices, which `legend` may describe, or from names."""
    values = _off_device(values)
    if (several := _several(values, source, legend)) is not None:
        return several
    labels = np.asarray(values)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and labels.dtype.kind in "biuf" and ((labels != 0).sum(1) == 1).all():
        labels = labels.argmax(1)
    if labels.ndim == 1 and labels.dtype.kind in "US":
        names, labels = np.unique(labels.astype(str), return_inverse=True)
        legend = legend_of(names.tolist(), source, Naming.LABELS)
    if labels.ndim != 1 or labels.dtype.kind not in "biuf" or not (labels % 1 == 0).all():
        raise not_one_class_each(source)
    return [Label(index, legend) for index in labels.astype(np.int64).tolist()]


def not_one_class_each(source: str) -> InputError:
    return InputError(
        f"The labels in {source} are not one class each: give whole indices or names, with none missing. Rows of 0 and "
        "1 are for a model that gives tags; if yours returns their logits, give --threshold 0.5."
    )


def _several(values: Any, source: str, legend: Legend | None) -> list[Label] | None:
    """The labels, if each is a row of 0 and 1 or a list of indices or names; else None."""
    if isinstance(values, np.ndarray) and values.ndim != 2 and values.dtype != object:
        return None
    if not isinstance(values, Sequence | np.ndarray) or not all(isinstance(row, _ROWS) for row in values):
        return None
    rows = [np.array(sorted(row) if isinstance(row, Set) else row) for row in values]
    if any(row.ndim != 1 for row in rows) or all(len(row) == 1 for row in rows):
        return None
    if any(row.dtype.kind in "US" for row in rows):
        names = {name: at for at, name in enumerate(sorted({str(name) for row in rows for name in row}))}
        legend = legend_of(list(names), source, Naming.LABELS)
        return [_label([names[str(name)] for name in row], legend) for row in rows]
    if any(row.dtype.kind not in "biuf" or (row % 1 != 0).any() or (row < 0).any() for row in rows):
        return None
    if len({len(row) for row in rows}) == 1 and len(rows[0]) and all(row.max() <= 1 for row in rows):
        return [_label(np.flatnonzero(row).tolist(), legend, len(row)) for row in rows]
    return [_label(row.astype(np.int64).tolist(), legend) for row in rows]


def _label(tags: list[int], legend: Legend | None, width: int = 0) -> Label:
    return Label(tags[0] if len(tags) == 1 else UNLABELLED, legend, tuple(tags), width)


def _off_device(values: Any) -> Any:
    """NumPy reads no tensor that is on a GPU or in half precision, whether alone or in a list."""
    if isinstance(values, list):
        return [_off_device(value) for value in values]
    return values.tolist() if isinstance(values, Tensor) else values
