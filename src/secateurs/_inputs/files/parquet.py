"""Parquet files, including those that the `datasets` library writes."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from secateurs._extras import optional
from secateurs._inputs.files.table import Row, Table

_ROWS_AT_ONCE = 64


def open_parquet(path: Path) -> Table:
    parquet = optional("pyarrow.parquet")

    def read(columns: Sequence[str]) -> Iterator[Row]:
        # A buffer makes it read page by page, which matters when the file is one row group.
        with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            parts = file.iter_batches(_ROWS_AT_ONCE, columns=list(columns), use_threads=False)
            records = (record for part in parts for record in part.to_pylist())
            for number, record in enumerate(records, 1):
                yield f"'{path}', row {number}", [record[name] for name in columns]

    schema = parquet.read_schema(path)
    columns = [name for name in schema.names if not name.startswith("__index_level_")]
    return Table(path, columns, read, _class_names(schema.metadata or {}))


def _class_names(metadata: dict[bytes, bytes]) -> dict[str, list[str]]:
    """Read the class names that `datasets` stores for columns of labels or lists of labels."""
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
