"""Finding out how a file and a model fit together."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from secateurs._errors import SecateursError
from secateurs._inputs.examples import images, numbers, texts
from secateurs._inputs.examples.batches import FileDataset
from secateurs._inputs.examples.columns import Columns, find_columns, first_row
from secateurs._inputs.examples.labels import match_labels
from secateurs._inputs.files import open_table
from secateurs._inputs.files.table import DataFile, Row, listed
from secateurs._inputs.models.preprocessing import ImageTransform, Preprocessing
from secateurs._inputs.models.signature import (
    InputsRejected,
    Runnable,
    first_output,
    image_shape,
    input_names,
)
from secateurs._inputs.options import ReadOptions
from secateurs._progress import Progress


def open_examples(
    path: Path, model: Runnable, known: Preprocessing, given: ReadOptions, progress: Progress
) -> FileDataset:
    """The model has taken the first examples, and every label has found its class."""
    table, arguments = open_table(path), input_names(model)
    columns = find_columns(table, known, arguments, given)
    for examples in _readings(table, columns, known, model, arguments):
        try:
            output = first_output(model, examples.first(2))
            break
        except InputsRejected as error:
            rejection = error
    else:
        images_read = examples.preprocessing.takes_images
        advice = "Check --image-size." if images_read else "Choose others with --input-column."
        raise SecateursError(f"{rejection} They are {listed(columns.inputs)} of '{path}'. {advice}")

    known = examples.preprocessing
    said = f"Reading '{path}': inputs from {listed(columns.inputs, 4)}"
    if known.image and not (known.image.mean or known.image.std):
        said += " as pixels from 0 to 1 (no --mean or --std)"
    if columns.label is None:
        hint = (
            " (name them with --label-column)" if known.takes_labels and not path.is_dir() else ""
        )
        progress.say(f"{said}, no labels{'' if given.no_labels else hint}")
        return examples
    of_words = known.kind == "tokens"
    outputs = output.shape[-1 if of_words else 1] if output.ndim > 1 else 1
    encode_label, classes = match_labels(table, columns.label, known.classes, outputs, of_words)
    progress.say(f"{said}, labels from '{columns.label}'")
    if classes and not known.classes:
        progress.say(f"Taking the classes in this order (see --classes): {listed(classes)}")
    return replace(
        examples, encode_label=encode_label, preprocessing=replace(known, classes=classes)
    )


def _readings(
    table: DataFile, columns: Columns, known: Preprocessing, model: Runnable, arguments: list[str]
) -> Iterator[FileDataset]:
    """Bytes in an array are pixels, unless the model takes them as they are."""
    names = columns.inputs
    cell = first_row(table, names)[names[0]]
    is_file, is_array = images.is_image_file(cell), images.is_image_array(cell)
    if known.takes_text and not isinstance(cell, np.ndarray):
        yield FileDataset(table, columns, known, lambda rows: texts.encoded(known, rows))
        return
    if known.kind == "language_model":
        raise SecateursError(f"A language model reads text, but '{table.path}' holds numbers.")
    if not is_file and not (is_array and known.takes_images):
        yield FileDataset(table, columns, known, _of_numbers(table, names, arguments, cell))
    if is_file or (is_array and len(names) == 1):
        known = _with_transform(known, model, images.channels_of(cell) if is_array else 3)
        yield FileDataset(table, columns, known, images.image_inputs(known, table.path.parent))


def _of_numbers(
    table: DataFile, names: list[str], arguments: list[str], cell: Any
) -> Callable[[list[Row]], Any]:
    if not (table.of_arrays or isinstance(cell, list)):
        return lambda rows: numbers.features(rows, names)
    if len(names) > 1 and set(names) <= set(arguments):
        return lambda rows: numbers.by_column(rows, names)
    return lambda rows: tuple(numbers.by_column(rows, names).values())


def _with_transform(known: Preprocessing, model: Runnable, channels: int) -> Preprocessing:
    """What no option has said, from the model itself."""
    if known.processor is not None:
        return known
    transform = known.image or ImageTransform()
    taken, height, width = image_shape(model)
    transform = replace(
        transform, channels=transform.channels or (taken if taken in (1, 3, 4) else channels)
    )
    if height and width and not transform.crop:
        resize = [height] if height == width else [height, width]
        transform = replace(transform, resize=resize, crop=[height, width])
    return replace(known, kind=known.kind or "image", image=transform)
