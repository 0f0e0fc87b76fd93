"""Folders of images, plain text, JSON Lines and Parquet."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from secateurs._errors import SecateursError
from secateurs._inputs.extras import optional
from secateurs._inputs.files.table import (
    IMAGE_ENDINGS,
    DataFile,
    Row,
    at_line,
    lines,
    listed,
    no_examples,
)

_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}
_ROWS_AT_ONCE = 64


def open_folder(path: Path) -> DataFile:
    """An image's label is the name of the folder at the top that holds it."""
    files = list(_images(path))
    if not files:
        raise SecateursError(f"'{path}' holds no images that end in {', '.join(IMAGE_ENDINGS)}.")
    tops = sorted({file.parts[0] for file in files if len(file.parts) > 1})
    if tops and _SPLITS.issuperset(name.lower() for name in tops):
        raise SecateursError(f"'{path}' holds the splits {listed(tops)}. Name one of them.")

    def read(columns: Sequence[str]) -> Iterator[Row]:
        for file in files:
            cells = {"image": path / file, "label": file.parts[0] if file.parent.parts else None}
            yield f"'{path / file}'", [cells[name] for name in columns]

    return DataFile(path, ["image", "label"] if tops else ["image"], read)


def _images(path: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise error

    for folder, inner, names in os.walk(path, onerror=refuse, followlinks=True):
        inner[:] = sorted(name for name in inner if not name.startswith((".", "__MACOSX")))
        for name in sorted(names):
            if name.lower().endswith(IMAGE_ENDINGS) and not name.startswith("."):
                yield Path(folder, name).relative_to(path)


def open_text(path: Path) -> DataFile:
    def read(columns: Sequence[str]) -> Iterator[Row]:
        for number, line in enumerate(lines(path), 1):
            if line.strip():
                yield at_line(path, number), [line.rstrip("\n")] * len(columns)

    return DataFile(path, ["text"], read)


def open_json_lines(path: Path) -> DataFile:
    def read(columns: Sequence[str]) -> Iterator[Row]:
        for where, record in _records(path):
            if missing := [name for name in columns if name not in record]:
                raise SecateursError(f"{where} has no {listed(missing)}.")
            yield where, [record[name] for name in columns]

    for _, first in _records(path):
        return DataFile(path, list(first), read)
    raise no_examples(path)


def _records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    for where, (line,) in open_text(path).rows(["text"]):
        try:
            record = json.loads(line)
        except (json.JSONDecodeError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise SecateursError(f"{where} is not a whole JSON object ({reason}).") from error
        if not isinstance(record, dict):
            raise SecateursError(f"{where} is not a JSON object with a key for each column.")
        yield where, record


def open_parquet(path: Path) -> DataFile:
    parquet = optional("pyarrow.parquet")

    def read(columns: Sequence[str]) -> Iterator[Row]:
        # With a buffer, it reads page by page. A whole file is often one group of rows.
        with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            parts = file.iter_batches(_ROWS_AT_ONCE, columns=list(columns), use_threads=False)
            records = (record for part in parts for record in part.to_pylist())
            for number, record in enumerate(records, 1):
                yield f"'{path}', row {number}", [record[name] for name in columns]

    schema = parquet.read_schema(path)
    columns = [name for name in schema.names if not name.startswith("__index_level_")]
    return DataFile(path, columns, read, _class_names(schema.metadata or {}))


def _class_names(metadata: dict[bytes, bytes]) -> dict[str, list[str]]:
    """As the `datasets` library notes them, for a label or for a list of labels."""
    features = json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features", {})
    labels = {
        column: feature.get("feature", feature)
        for column, feature in features.items()
        if isinstance(feature, dict)
    }
    return {
        column: label["names"]
        for column, label in labels.items()
        if isinstance(label, dict) and label.get("_type") == "ClassLabel"
    }
