"""Turning image files, encoded bytes and arrays into a model's pixel tensors."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from secateurs._errors import SecateursError, summarise
from secateurs._extras import optional
from secateurs._inputs.examples.bit_depth import (
    DecodedImage,
    depth_of,
    infer_white_level,
    to_8_bits,
)
from secateurs._inputs.files.table import IMAGE_ENDINGS, Row, Table, file_in
from secateurs._inputs.models.preprocessing import ImageTransform, Preprocessing

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # Pillow's, by the number of channels
_MOST_ELONGATED = 500  # Resizing a thinner image can take gigabytes.


def is_image_file(cell: Any) -> bool:
    if isinstance(cell, str):
        return cell.lower().endswith(IMAGE_ENDINGS)
    return isinstance(cell, Path | bytes) or (isinstance(cell, dict) and "bytes" in cell)


def is_image_array(cell: Any) -> bool:
    return isinstance(cell, np.ndarray) and cell.dtype == np.uint8 and cell.ndim in (2, 3)


def image_encoder(
    preprocessing: Preprocessing, table: Table, column: str
) -> Callable[[list[Row]], Any]:
    """Return a function from rows to a batch of images. Paths count from the table's folder."""
    transform, folder = as_pixels(preprocessing), table.path.parent
    resizes = (
        preprocessing.processor is not None or (preprocessing.image or ImageTransform()).resize
    )
    first: list[tuple[str, torch.Size]] = []

    @cache
    def white_level(depth: str) -> float:
        rows = table.rows([column])
        return infer_white_level((_decode(at, cell, folder) for at, (cell,) in rows), depth)

    def encode_one(location: str, cell: Any) -> Tensor:
        decoded = _decode(location, cell, folder)
        image = decoded.image
        if resizes and max(image.size) > _MOST_ELONGATED * min(image.size):
            raise SecateursError(
                f"{location} is {image.width:,} by {image.height:,} pixels. An image to be resized "
                f"may be at most {_MOST_ELONGATED} times as long as it is wide. Crop or remove it."
            )
        if decoded.depth:
            image = to_8_bits(decoded, preprocessing.pixel_max or white_level(decoded.depth))
        try:
            pixels = transform(image)
        except (RuntimeError, TypeError, ValueError) as error:
            raise SecateursError(f"{location} cannot be used ({summarise(error)}).") from error
        first[:] = first or [(location, pixels.shape)]
        first_location, first_shape = first[0]
        if pixels.shape != first_shape:
            raise SecateursError(
                f"{location} has {list(pixels.shape[1:])} pixels, but {first_location} has "
                f"{list(first_shape[1:])}. Give the size that the model takes with --image-size."
            )
        return pixels

    return lambda rows: (torch.stack([encode_one(location, cells[0]) for location, cells in rows]),)


def as_pixels(preprocessing: Preprocessing) -> Callable[[Any], Tensor]:
    """Return a function from an 8-bit Pillow image to the tensor that the model takes."""
    if (processor := preprocessing.processor) is not None:
        return lambda image: processor(_convert(image, 3), return_tensors="pt").pixel_values[0]
    steps = preprocessing.image or ImageTransform()
    functional = optional("torchvision.transforms.functional")

    def transform(image: Any) -> Tensor:
        image = _convert(image, steps.channels or 3)
        if steps.resize:
            mode = functional.InterpolationMode(steps.interpolation)
            image = functional.resize(image, steps.resize, mode)
        if steps.crop:
            image = functional.center_crop(image, steps.crop)
        return functional.normalize(functional.to_tensor(image), steps.mean or 0, steps.std or 1)

    return transform


def channels_of(array: np.ndarray) -> int:
    return np.atleast_3d(_channels_last(array)).shape[2]


def _channels_last(array: np.ndarray) -> np.ndarray:
    """Lay out an image as Pillow takes it. A single channel gets no axis."""
    if array.ndim == 3 and array.shape[2] not in _MODES:
        array = array.transpose(1, 2, 0)
    return array[:, :, 0] if array.shape[2:] == (1,) else array


def _convert(image: Any, channels: int) -> Any:
    return (image.convert("RGBA") if image.mode == "P" else image).convert(_MODES[channels])


def _decode(location: str, cell: Any, folder: Path) -> DecodedImage:
    pillow, operations = optional("PIL.Image"), optional("PIL.ImageOps")
    try:
        if isinstance(cell, np.ndarray):
            return DecodedImage(location, pillow.fromarray(_channels_last(cell)), None)
        with pillow.open(file_in(cell, folder)) as file:
            depth = depth_of(file)
            return DecodedImage(location, operations.exif_transpose(file), depth)
    except Exception as error:  # each of Pillow's formats fails in its own way
        raise SecateursError(f"{location} is not a readable image ({summarise(error)}).") from error
