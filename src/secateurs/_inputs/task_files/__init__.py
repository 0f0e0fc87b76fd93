"""The command line's readers for speech, detection and pairs of texts."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

from secateurs._errors import SecateursError
from secateurs._inputs.examples.batches import FileDataset
from secateurs._inputs.files import open_table
from secateurs._inputs.files.table import name_key
from secateurs._inputs.models.preprocessing import Preprocessing
from secateurs._inputs.models.signature import Runnable
from secateurs._inputs.options import ReadOptions
from secateurs._inputs.task_files.audio import open_speech
from secateurs._inputs.task_files.coco import open_detection
from secateurs._inputs.task_files.pairs import TextPairs, open_pairs
from secateurs._progress import Progress


def open_task_file(
    path: Path,
    model: Runnable,
    preprocessing: Preprocessing,
    options: ReadOptions,
    progress: Progress,
) -> FileDataset | None:
    """Open a file for one of these jobs, or return None if the job is another."""
    if options.query_column and not preprocessing.takes_text:
        raise SecateursError("--query-column is for hf: models that read pairs of texts.")
    if preprocessing.kind == "speech":
        return open_speech(path, model, preprocessing, options, progress)
    if preprocessing.kind == "detection" or options.annotations or options.metric == "map":
        return open_detection(path, model, preprocessing, options, progress)
    if preprocessing.kind in ("text", "text_without_labels"):
        return open_pairs(path, model, preprocessing, options, progress)
    return None


def for_calibration(options: ReadOptions, path: Path) -> ReadOptions:
    """Return the options for --data beside --eval-data, which alone needs boxes and queries."""
    if options.subgroup_column and name_key(options.subgroup_column) not in map(
        name_key, open_table(path).columns
    ):
        options = replace(options, subgroup_column=None)
    if options.annotations:
        return replace(options, no_labels=True)
    if options.query_column and not path.is_dir():
        columns = map(name_key, open_table(path).columns)
        if name_key(options.query_column) not in columns:
            return replace(options, query_column=None, metric="mrr")
    return options


def as_data(dataset: FileDataset | None) -> Any:
    """Return the file in the form in which `audit` and `shrink` take it."""
    return dataset.texts_and_labels() if isinstance(dataset, TextPairs) else dataset


def task_arguments(dataset: FileDataset) -> dict[str, Any]:
    """Return `queries=` and `tokenizer=` for the file that the report is measured on."""
    preprocessing = dataset.preprocessing
    if not isinstance(dataset, TextPairs):
        decodes = preprocessing.kind in ("speech", "tokens")
        return {"tokenizer": preprocessing.processor if decodes else None}
    tokenizer = copy.copy(preprocessing.processor)
    tokenizer.model_max_length = preprocessing.max_length
    return {"tokenizer": tokenizer, "queries": dataset.queries()}
