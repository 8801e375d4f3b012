"""Parquet files in the Hugging Face layout: a column of encoded images and one of labels."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from pinprick.errors import InputError
from pinprick.sources.labels import UNLABELLED, Label, as_labels, label_key, legend_of
from pinprick.sources.photos import UnreadableError
from pinprick.sources.samples import Sample, Source
from pinprick.text.words import one_line

_ROWS_AT_ONCE = 32


def parquet_source(path: Path, name: str) -> Source:
    with _opened(path) as file:
        schema = file.schema_arrow
        features = json.loads((schema.metadata or {}).get(b"huggingface", b"{}")).get("info", {}).get("features", {})
        images = [column.name for column in schema if _holds_images(column.type)]
        images = [column for column in images if column.lower() in ("image", "img")] or images
        if len(images) != 1:
            raise InputError(f"{name} has the columns {schema.names}: one, named 'image', must hold encoded images.")
        names = {column: found for column in schema.names if (found := _class_names(features.get(column, {})))}
        key = label_key(schema.names, names)
        legend, values = legend_of(names.get(key), name), [] if key is None else file.read([key]).column(0).to_pylist()
        labels = as_labels(values, name, legend) if any(value is not None for value in values) else None

    def samples() -> Iterator[Sample]:
        with _opened(path) as file:
            batches = file.iter_batches(_ROWS_AT_ONCE, columns=images, use_threads=False)
            cells = (cell for batch in batches for cell in batch.column(0).to_pylist())
            for row, cell in enumerate(cells):
                yield Sample(
                    f"{name}[{row}]", _encoded(cell), Label(UNLABELLED, legend) if labels is None else labels[row]
                )

    return Source(name, samples, name)


def _class_names(feature: Any) -> list[str] | None:
    """Those of a `ClassLabel`, or of a list of them."""
    inner = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
    return inner.get("names") if isinstance(inner, dict) and isinstance(inner.get("names"), list) else None


def _encoded(cell: Any) -> bytes | UnreadableError:
    """A path in a cell is not followed, or a stranger's file could bring any picture on this machine into a report."""
    encoded: bytes | None = cell["bytes"] if isinstance(cell, dict) else cell
    if not encoded and isinstance(cell, dict) and cell.get("path"):
        return UnreadableError("its row has a path and no bytes; embed the images, or name the photos themselves")
    return encoded or UnreadableError("its row holds no image")


def _holds_images(kind: Any) -> bool:
    if pa.types.is_struct(kind):
        return bool(kind.get_field_index("bytes") >= 0)
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        # With a buffer, a row group is read page by page, not whole.
        with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError, json.JSONDecodeError) as error:
        raise InputError(f"{path} is not a readable Parquet file ({one_line(error)}).") from None
