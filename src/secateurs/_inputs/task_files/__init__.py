"""The command line's readers for speech, detection and pairs of texts."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

from secateurs._inputs.examples.batches import FileDataset
from secateurs._inputs.files import open_table
from secateurs._inputs.options import ReadOptions
from secateurs._inputs.task_files.pairs import TextPairs
from secateurs._inputs.task_files.squad import Questions


def for_calibration(options: ReadOptions, path: Path) -> ReadOptions:
    """Return the options for --data beside --eval-data, which alone needs boxes and queries."""
    if options.subgroup_column and not open_table(path).find(options.subgroup_column):
        options = replace(options, subgroup_column=None)
    if options.annotations:
        return replace(options, no_labels=True)
    if options.query_column and path.is_file() and not open_table(path).find(options.query_column):
        return replace(options, query_column=None, metric="mrr")
    return options


def as_data(dataset: FileDataset | None) -> Any:
    """Return the file in the form in which `audit` and `shrink` take it."""
    return dataset.texts_and_labels() if isinstance(dataset, TextPairs | Questions) else dataset


def task_arguments(dataset: FileDataset) -> dict[str, Any]:
    """Return `queries=` and `tokenizer=` for the file that the report is measured on."""
    preprocessing = dataset.preprocessing
    if not isinstance(dataset, TextPairs | Questions):
        decodes = preprocessing.kind in ("speech", "tokens")
        return {"tokenizer": preprocessing.processor if decodes else None}
    tokenizer = copy.copy(preprocessing.processor)
    tokenizer.model_max_length = preprocessing.max_length
    queries = dataset.queries() if isinstance(dataset, TextPairs) else None
    return {"tokenizer": tokenizer, "queries": queries}
