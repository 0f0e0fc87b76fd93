"""Opening a data file for one model: choosing its columns, its encoding and its classes."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from secateurs._errors import SecateursError, option_name
from secateurs._inputs.chats import with_rendered_chats
from secateurs._inputs.examples import images, numbers, texts
from secateurs._inputs.examples.batches import FileDataset
from secateurs._inputs.examples.columns import Columns, find_columns
from secateurs._inputs.examples.labels import match_labels
from secateurs._inputs.files import open_table
from secateurs._inputs.files.table import Row, Table, listed
from secateurs._inputs.models.preprocessing import ImageTransform, Preprocessing, same_preprocessing
from secateurs._inputs.models.signature import (
    InputsRejected,
    Runnable,
    first_output,
    image_shape,
    input_names,
)
from secateurs._inputs.options import ReadOptions
from secateurs._inputs.task_files.audio import open_speech
from secateurs._inputs.task_files.coco import open_detection
from secateurs._inputs.task_files.pairs import open_pairs
from secateurs._inputs.task_files.squad import open_questions
from secateurs._progress import Progress


def open_examples(
    path: Path,
    model: Runnable,
    preprocessing: Preprocessing,
    options: ReadOptions,
    progress: Progress,
) -> FileDataset:
    """Open a data file, and check that the model takes its inputs and knows all its labels.

    To read a second file in the same way, pass the `preprocessing` of the first one's dataset.
    """
    if options.query_column and not preprocessing.takes_text:
        raise SecateursError("--query-column is for hf: models that read pairs of texts.")
    if preprocessing.kind == "speech":
        return open_speech(path, model, preprocessing, options, progress)
    if preprocessing.kind == "detection" or options.annotations or options.metric == "map":
        return open_detection(path, model, preprocessing, options, progress)
    table = open_table(path)
    if preprocessing.kind == "question_answering":
        return open_questions(table, preprocessing, options, progress)
    if pairs := open_pairs(table, preprocessing, options, progress):
        return pairs
    if preprocessing.kind == "language_model" and not options.input_column:
        table = with_rendered_chats(table, preprocessing.processor)
    columns = find_columns(table, preprocessing, input_names(model), options)
    preprocessing = replace(preprocessing, columns=_names_to_keep(columns, preprocessing))
    dataset, output = _first_accepted(table, columns, preprocessing, model)
    preprocessing = dataset.preprocessing

    message = f"Reading '{path}': inputs from {listed(columns.inputs, 4)}"
    if preprocessing.image and not (preprocessing.image.mean or preprocessing.image.std):
        message += " as pixels from 0 to 1 (no --mean or --std)"
    if columns.label is None:
        could_name = preprocessing.takes_labels and not (path.is_dir() or options.no_labels)
        progress.say(f"{message}, no labels{' (name them with --label-column)' * could_name}")
        return dataset

    per_word = preprocessing.kind == "tokens"
    outputs = output.shape[-1 if per_word else 1] if output.ndim > 1 else 1
    encoder, classes = match_labels(table, columns.label, preprocessing.classes, outputs, per_word)
    progress.say(f"{message}, labels from '{columns.label}'")
    if classes and not preprocessing.classes:
        progress.say(f"Taking the classes in this order (see --classes): {listed(classes)}")
    preprocessing = replace(preprocessing, classes=classes)
    return replace(dataset, encode_label=encoder, preprocessing=preprocessing)


def with_candidate(dataset: FileDataset, model: Runnable, own: Preprocessing) -> FileDataset:
    """Add how a second model reads the file, with its own tokenizer or image preprocessing."""
    usual = dataset.preprocessing
    is_alike = not usual.takes_text and same_preprocessing(
        usual, replace(own, classes=usual.classes)
    )
    if is_alike or not dataset.is_raw or usual.kind in ("language_model", "speech", "detection"):
        return dataset
    found, _ = _first_accepted(dataset.table, dataset.columns, own, model)
    labelled = replace(dataset, preprocessing=found.preprocessing, encode=found.encode)
    return replace(dataset, for_candidate=labelled)


def require_applicable(options: ReadOptions, datasets: Iterable[FileDataset | None]) -> None:
    """Refuse an option that none of these files was read with."""

    def ignored(dataset: FileDataset) -> set[str]:
        own, columns = dataset.preprocessing, dataset.columns
        applies = {
            ("image_size", "mean", "std", "pixel_max"): dataset.is_raw and own.takes_images,
            ("max_length",): dataset.is_raw and own.takes_text,
            ("label_column",): columns.label or options.no_labels,
            ("subgroup_column",): columns.subgroup,
            ("query_column",): getattr(dataset, "query", None),
            ("annotations",): own.kind != "speech",
            ("classes",): own.kind in ("text", "tokens") or not own.takes_text,
        }
        return {name for names, does in applies.items() if not does for name in names}

    files = [*filter(None, datasets)]
    for name in sorted(set.intersection(*map(ignored, files))):
        if getattr(options, name) is not None:
            raise SecateursError(
                f"{option_name(name)} does not apply to what this model reads from "
                f"'{files[0].table.path}'. Leave it out."
            )


def _names_to_keep(columns: Columns, preprocessing: Preprocessing) -> list[str]:
    """The input columns to look for in later files. One array does not replace several names."""
    earlier = preprocessing.columns or []
    return earlier if len(columns.inputs) == 1 < len(earlier) else columns.inputs


def _first_accepted(
    table: Table, columns: Columns, preprocessing: Preprocessing, model: Runnable
) -> tuple[FileDataset, Tensor]:
    """Return the first encoding of the file that the model runs on, and the model's output."""
    for dataset in _possible_encodings(table, columns, preprocessing, model):
        try:
            return dataset, first_output(model, dataset.first(2))
        except InputsRejected as error:
            rejection = error
    has_images = dataset.preprocessing.takes_images
    advice = "Check --image-size." if has_images else "Choose others with --input-column."
    raise SecateursError(
        f"{rejection} They are {listed(columns.inputs)} of '{table.path}'. {advice}"
    )


def _possible_encodings(
    table: Table, columns: Columns, preprocessing: Preprocessing, model: Runnable
) -> Iterator[FileDataset]:
    """Yield the ways to encode the inputs. Only `uint8` arrays have two: raw, or as images."""
    names = columns.inputs
    cell = table.first_row(names)[names[0]]
    is_file, is_array = images.is_image_file(cell), images.is_image_array(cell)
    if preprocessing.takes_text and not isinstance(cell, np.ndarray):
        yield FileDataset(table, columns, preprocessing, partial(texts.tokenize, preprocessing))
        return
    if preprocessing.kind == "language_model":
        raise SecateursError(f"A language model reads text, but '{table.path}' holds numbers.")
    if not is_file and not (is_array and preprocessing.takes_images):
        encode = _number_encoder(table, names, input_names(model), cell)
        yield FileDataset(table, columns, preprocessing, encode, is_raw=False)
    if is_file or (is_array and len(names) == 1):
        channels = images.channels_of(cell) if is_array else 3
        preprocessing = _with_image_transform(preprocessing, model, channels)
        encode = images.image_encoder(preprocessing, table, names[0])
        yield FileDataset(table, columns, preprocessing, encode)


def _number_encoder(
    table: Table, names: list[str], arguments: list[str], first_cell: Any
) -> Callable[[list[Row]], Any]:
    """Encode single numbers as one feature vector, and arrays as one argument each."""
    if not (table.of_arrays or isinstance(first_cell, list)):
        return lambda rows: numbers.feature_vectors(rows, names)
    if len(names) > 1 and set(names) <= set(arguments):
        return lambda rows: numbers.by_column(rows, names)
    return lambda rows: tuple(numbers.by_column(rows, names).values())


def _with_image_transform(
    preprocessing: Preprocessing, model: Runnable, channels: int
) -> Preprocessing:
    """Take the channels and the image size from the model, where no option has given them."""
    if preprocessing.processor is not None:
        return preprocessing
    transform = preprocessing.image or ImageTransform()
    model_channels, height, width = image_shape(model)
    if not transform.channels:
        usable = model_channels in (1, 3, 4)
        transform = replace(transform, channels=model_channels if usable else channels)
    if height and width and not transform.crop:
        resize = [height] if height == width else [height, width]
        transform = replace(transform, resize=resize, crop=[height, width])
    return replace(preprocessing, kind=preprocessing.kind or "image", image=transform)
