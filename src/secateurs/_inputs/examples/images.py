"""Image files, bytes and arrays as a model's pixels."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from secateurs._errors import SecateursError, summarise
from secateurs._inputs.extras import optional
from secateurs._inputs.files.table import IMAGE_ENDINGS, Row
from secateurs._inputs.models.preprocessing import ImageTransform, Preprocessing

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def is_image_file(cell: Any) -> bool:
    if isinstance(cell, str):
        return cell.lower().endswith(IMAGE_ENDINGS)
    return isinstance(cell, Path | bytes) or (isinstance(cell, dict) and "bytes" in cell)


def is_image_array(cell: Any) -> bool:
    return isinstance(cell, np.ndarray) and cell.dtype == np.uint8 and cell.ndim in (2, 3)


def image_inputs(known: Preprocessing, beside: Path) -> Callable[[list[Row]], Any]:
    """Paths in a table are taken from the folder `beside`, which holds the table."""
    pixels = as_pixels(known)
    first: list[tuple[str, torch.Size]] = []

    def one(where: str, cell: Any) -> Tensor:
        if isinstance(cell, dict):
            cell = cell.get("bytes") or cell.get("path")
        try:
            image = pixels(beside / cell.replace("\\", "/") if isinstance(cell, str) else cell)
        except SecateursError:
            raise
        except Exception as error:  # each of Pillow's formats fails in its own way
            raise SecateursError(
                f"{where} is not a readable image ({summarise(error)})."
            ) from error
        first[:] = first or [(where, image.shape)]
        if image.shape != first[0][1]:
            raise SecateursError(
                f"{where} has {list(image.shape[1:])} pixels, but {first[0][0]} has "
                f"{list(first[0][1][1:])}. Give the size that the model takes with --image-size."
            )
        return image

    return lambda rows: (torch.stack([one(where, cells[0]) for where, cells in rows]),)


def as_pixels(known: Preprocessing) -> Callable[[Any], Tensor]:
    if known.processor is not None:
        return lambda cell: known.processor(_decoded(cell, 3), return_tensors="pt").pixel_values[0]
    transform = known.image or ImageTransform()
    transforms = optional("torchvision.transforms.functional")

    def pixels(cell: Any) -> Tensor:
        image = _decoded(cell, transform.channels or 3)
        if transform.resize:
            mode = transforms.InterpolationMode(transform.interpolation)
            image = transforms.resize(image, transform.resize, mode)
        if transform.crop:
            image = transforms.center_crop(image, transform.crop)
        return transforms.normalize(
            transforms.to_tensor(image), transform.mean or 0, transform.std or 1
        )

    return pixels


def channels_of(array: np.ndarray) -> int:
    return 1 if array.ndim == 2 else _channels_last(array).shape[2]


def _channels_last(array: np.ndarray) -> np.ndarray:
    return array if array.shape[2] in _MODES else array.transpose(1, 2, 0)


def _decoded(cell: Any, channels: int) -> Any:
    pillow = optional("PIL.Image")
    if isinstance(cell, np.ndarray):
        array = cell if cell.ndim == 2 else _channels_last(cell)
        image = pillow.fromarray(
            array.reshape(array.shape[:2]) if channels_of(cell) == 1 else array
        )
    else:
        with pillow.open(io.BytesIO(cell) if isinstance(cell, bytes) else cell) as file:
            image = optional("PIL.ImageOps").exif_transpose(file)
    if image.mode.startswith("I"):  # 16 bits, which a conversion would clip
        image = pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return (image.convert("RGBA") if image.mode == "P" else image).convert(_MODES[channels])
