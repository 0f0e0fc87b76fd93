"""The examples that the candidate harms most."""

import base64
import struct
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from secateurs._audit.outputs.measurements import Measurements, loss
from secateurs._data import trees
from secateurs._data.calls import Call
from secateurs._errors import SecateursError
from secateurs._report.figures import WorstExample

_THUMBNAIL, _MOST_CHARACTERS, _MOST_VALUES = 96, 400, 24


def read_shown(given: Any) -> bool | list[Any]:
    """Validate `show_examples=`."""
    if given is None or isinstance(given, bool):
        return bool(given)
    if isinstance(given, str | bytes | Mapping) or not hasattr(given, "__len__"):
        raise SecateursError(
            "show_examples must be True, False or a list with a text for each example, "
            f"but got a {type(given).__name__}."
        )
    return list(given)


def worst_examples(measurements: Measurements, shown: bool | list[Any]) -> tuple[WorstExample, ...]:
    old, new, entries = measurements.original, measurements.candidate, []
    if isinstance(shown, list) and len(shown) != measurements.index.max() + 1:
        raise SecateursError(
            f"show_examples has {len(shown):,} texts, but the data has "
            f"{measurements.index.max() + 1:,} examples."
        )
    for row, inputs in measurements.worst:
        index = int(measurements.index[row])
        if "answer" in old:
            confidence = new["confidence"][row] if "confidence" in new else None
            entry = WorstExample(
                index, int(old["answer"][row]), int(new["answer"][row]), confidence
            )
        else:
            added_error = (loss(new)[row] - loss(old)[row]) / old["count"][row]
            entry = WorstExample(index, added_error=added_error)
        if isinstance(shown, list):
            entry = replace(entry, text=str(shown[index])[:_MOST_CHARACTERS])
        elif shown and inputs:
            with suppress(Exception):  # inputs that cannot be pictured cost only the picture
                entry = _with_inputs(entry, inputs)
        entries.append(entry)
    return tuple(entries)


def _with_inputs(entry: WorstExample, inputs: Call) -> WorstExample:
    """Add a thumbnail if the first input looks like an image, and otherwise its first values."""
    example = next(each for each in trees.tensors(inputs) if each.ndim)[0].cpu()
    if example.ndim == 3 and example.shape[0] not in (1, 3):
        example = example.permute(2, 0, 1) if example.shape[2] in (1, 3) else example[:1]
    if example.ndim in (2, 3) and min(example.shape[-2:]) > 1:
        image = example.reshape(-1, *example.shape[-2:]).float()
        return replace(entry, thumbnail=_thumbnail(image))
    values = example.flatten()[:_MOST_VALUES].tolist()
    text = " ".join(f"{value:.3g}" if isinstance(value, float) else str(value) for value in values)
    return replace(entry, text=text + (" …" if example.numel() > _MOST_VALUES else ""))


def _thumbnail(image: Tensor) -> str:
    """Encode an image as a base-64 PNG, stretching its range because its scale is unknown."""
    if (scale := _THUMBNAIL / max(image.shape[1:])) < 1:
        image = F.adaptive_avg_pool2d(image, [max(1, round(n * scale)) for n in image.shape[1:]])  # type: ignore[arg-type]
    image = (image - image.min()) / (image.max() - image.min()).clamp(min=1e-12)
    pixels = (255 * image).to(torch.uint8).expand(3, -1, -1).permute(1, 2, 0)
    height, width, _ = pixels.shape
    lines = F.pad(pixels.reshape(height, -1), (1, 0))  # each starts with 0, for "not filtered"
    chunks = (
        b"IHDR" + struct.pack(">2I5B", width, height, 8, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(lines.numpy().tobytes()),
        b"IEND",
    )
    framed = (struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)
    return base64.b64encode(b"\x89PNG\r\n\x1a\n" + b"".join(framed)).decode()
