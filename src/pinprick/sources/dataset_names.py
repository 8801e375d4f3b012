"""The class names of data given in Python, found through the loaders, subsets and chains around it."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

from torch.utils.data import ChainDataset, ConcatDataset, DataLoader, Subset

from pinprick.errors import InputError
from pinprick.sources.labels import Legend, Naming, as_labels, label_key, legend_of

THE_DATA = "the data"


def legends_of(data: Any) -> list[Legend | None]:
    """One legend for each image in turn, or a single one that serves them all."""
    if isinstance(data, Subset | DataLoader):
        inner = legends_of(data.dataset)
        if len(inner) == 1:
            return inner
        if isinstance(data, Subset):
            return [inner[row] for row in data.indices]
        return [inner[row] for row in chain.from_iterable(data.batch_sampler or [list(data.sampler)])]
    if isinstance(data, ConcatDataset | ChainDataset):
        datasets: list[Any] = list(data.datasets)
        parts = [legends_of(dataset) for dataset in datasets]
        if len(distinct := set(chain(*parts))) <= 1:
            return list(distinct) or [None]
        if isinstance(data, ChainDataset):
            raise InputError("The streams in this ChainDataset name other classes each: attack them apart.")
        return [
            part[row % len(part)] for part, dataset in zip(parts, datasets, strict=True) for row in range(len(dataset))
        ]
    if (own := _own_legend(data)) is not None:
        return [own if _keeps_indices(data, len(own.names)) else None]
    if hasattr(data, "dataset"):
        return [legend and replace(legend, naming=Naming.DOUBTFUL) for legend in legends_of(data.dataset)]
    return [None]


def named_columns(data: Any) -> dict[str, list[str]]:
    """The `ClassLabel` columns of a Hugging Face data set, or of the one inside `data`, with their names."""
    if isinstance(features := getattr(data, "features", None), Mapping):
        # A column of tags is a list of such labels.
        kinds: dict[str, Any] = {column: getattr(kind, "feature", kind) for column, kind in features.items()}
        return {column: kind.names for column, kind in kinds.items() if isinstance(getattr(kind, "names", None), list)}
    inner = [data.dataset] if hasattr(data, "dataset") else getattr(data, "datasets", [])
    return {column: names for dataset in inner for column, names in named_columns(dataset).items()}


def _own_legend(data: Any) -> Legend | None:
    if isinstance(features := getattr(data, "features", None), Mapping):
        columns = named_columns(data)
        return legend_of(columns.get(label_key(features, columns) or ""), THE_DATA)
    # torchvision's ImageNet and Imagenette keep tuples of synonyms as their classes, and the folders' names apart.
    names = getattr(data, "wnids", None) or getattr(data, "classes", None)
    if not isinstance(names, list | tuple):
        return None
    if not _is_folder(data):
        return legend_of(names, THE_DATA)
    stock = type(data).__getitem__.__module__.startswith("torchvision.")
    return legend_of(names, THE_DATA, Naming.LABELS if stock else Naming.DOUBTFUL)


def _keeps_indices(data: Any, count: int) -> bool:
    """Whether label i still stands for name i. A user who has numbered the classes anew did so for the model."""
    if _is_folder(data) and any(data.class_to_idx.get(name, index) != index for index, name in enumerate(data.classes)):
        return False
    if (transform := getattr(data, "target_transform", None)) is None:
        return True
    try:
        labels = [as_labels([transform(index)], THE_DATA)[0] for index in range(count)]
        return all((label.index, label.legend) == (index, None) for index, label in enumerate(labels))
    except Exception:  # A transform that looks its labels up may know only the classes that are in use.
        return False


def _is_folder(data: Any) -> bool:
    """Whether it is torchvision's `ImageFolder` or its like, which numbers the folders that it happens to find."""
    return hasattr(data, "find_classes") and hasattr(data, "class_to_idx")
