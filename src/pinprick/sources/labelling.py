"""From a source's own labels, or a file of labels, to the model's class indices."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from pinprick.errors import InputError
from pinprick.sources.arrays import read_array
from pinprick.sources.classes import IMAGENET_CLASSES, Classes, imagenet, is_wordnet_id, whole_number
from pinprick.sources.label_file import read_labels
from pinprick.sources.samples import Naming, Source, class_indices
from pinprick.sources.words import read_text


def read_class_names(path: Path) -> list[str]:
    return [line.strip() for line in read_text(path, "--classes").splitlines() if line.strip()]


def named_after(classes: Classes, names: list[str] | None, in_index_order: bool) -> Classes:
    """A model without class names takes the data's, if they name all its classes or are WordNet ids."""
    if classes.names is not None or not names:
        return classes
    if classes.count == IMAGENET_CLASSES and all(map(is_wordnet_id, names)):
        return Classes(classes.count, list(imagenet().values()))
    if len(names) != classes.count or any(whole_number(name) is not None for name in names):
        return classes
    # Sorted as text is the order of torchvision's ImageFolder, with which such a model was most likely trained.
    return Classes(classes.count, names if in_index_order else sorted(names))


def translation(source: Source, classes: Classes) -> Callable[[int], int | None]:
    """What each of the source's labels is to the model; None if they turn out not to be labels."""
    names = source.class_names or []
    if source.naming is Naming.LABELS:
        what = "The folder" if source.labels_from == "folder names" else f"In {source.name}, the label"
        try:
            return [classes.index(name, what) for name in names].__getitem__
        except InputError as error:
            raise InputError(f"{error} Or give --labels, or name the image files themselves.") from None
    found = [classes.matches(name) for name in names]
    if source.naming is Naming.HINTS:
        if not all(found):
            return lambda label: None
        return [classes.index(name, "The folder") for name in names].__getitem__
    # A subset such as Imagenette numbers its own classes, and names them as the model does.
    if all(len(indices) == 1 for indices in found) and all(whole_number(name) is None for name in names):
        return lambda label: found[label][0] if 0 <= label < len(found) else label
    return lambda label: label


def given_labels(labels: Any, images: list[str], whole: bool, classes: Classes) -> tuple[list[int], Classes]:
    """From --labels, or a sequence in Python. The images are the whole of the data, or its beginning."""
    path = Path(labels) if isinstance(labels, str | Path) else None
    if path is not None and path.suffix.lower() != ".npy":
        entries = read_labels(path, images, whole, classes)
        classes = named_after(classes, sorted({entry.label for entry in entries}), in_index_order=False)
        return [classes.index(entry.label, f"In line {entry.line} of {path}, the label") for entry in entries], classes
    values = read_array(path) if path is not None else labels.tolist() if hasattr(labels, "tolist") else labels
    indices, names = class_indices(values, str(path or "labels"))
    if len(indices) < len(images) or (whole and len(indices) > len(images)):
        raise InputError(f"There are {len(indices)} labels for {len(images)} images: give one label each.")
    classes = named_after(classes, names, in_index_order=False)
    indices = indices[: len(images)]
    return indices if names is None else [classes.index(names[index], "The label") for index in indices], classes
