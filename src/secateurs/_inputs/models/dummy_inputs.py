"""Inputs of the right shape, to inspect or time a model without data."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from secateurs._errors import SecateursError
from secateurs._inputs.examples.images import as_pixels
from secateurs._inputs.models import Models
from secateurs._inputs.models.preprocessing import numbers
from secateurs._inputs.models.signature import DeclaredInput, declared_inputs
from secateurs._store.folder import REPORT

_TOKENS, _SIDE = 32, 224
_UNKNOWN = "Nothing says what shape the model's input has. Give --input-shape or --data."


def dummy_inputs(models: Models, input_shape: str | None, batch_size: int) -> Any:
    given = numbers("--input-shape", input_shape, int) if input_shape else None
    if given and min(given) < 1:
        raise SecateursError(f"--input-shape takes lengths above 0, but got {input_shape!r}.")
    known = models.preprocessing
    if known.takes_text:
        length = given[-1] if given else min(_TOKENS, known.max_length or _TOKENS)
        texts = ["a small model " * length] * batch_size
        encoded = known.processor(texts, truncation=True, max_length=length, return_tensors="pt")
        return {name: encoded[name] for name in known.token_inputs or ()}
    if not given and known.takes_images and (known.image is None or known.image.crop):
        noise = np.random.default_rng(0).integers(256, size=(_SIDE, _SIDE, 3), dtype=np.uint8)
        given = list(as_pixels(known)(noise).shape)
    if files := [each for each in models.each if isinstance(each, Path)]:
        return _for_files(files, given, batch_size)
    assert isinstance(models.first, nn.Module)
    if not given:
        raise SecateursError(_UNKNOWN)
    layers = (each for each in models.first.modules() if [*each.parameters(recurse=False)])
    dtype = np.int64 if isinstance(next(layers, None), nn.Embedding) else np.float32
    return (_filled("", [batch_size, *given], np.dtype(dtype)),)


def _for_files(files: list[Path], given: list[int] | None, batch_size: int) -> Any:
    declared = [declared_inputs(file) for file in files]
    timed = [_shapes_when_timed(file) for file in files]
    inputs = {}
    for place, (name, own) in enumerate(declared[0].items()):
        shapes: list[Any] = [[None, *given]] if given else []
        shapes += [_of(each, name, place).shape for each in declared if len(each) > place]
        shapes += [[None, *each[place][1:]] for each in timed if len(each) > place]
        alike = [shape for shape in shapes if len(shape) == len(own.shape)]
        if given and place == 0 and len(given) + 1 != len(own.shape):
            raise SecateursError(f"--input-shape needs {len(own.shape) - 1} numbers for '{name}'.")
        lengths = [next(filter(None, axis), None) for axis in zip(*alike, strict=True)]
        if None in lengths[1:]:
            raise SecateursError(_UNKNOWN)
        inputs[name] = _filled(name, [length or batch_size for length in lengths], own.dtype)
    return inputs if len(inputs) > 1 else tuple(inputs.values())


def _of(inputs: dict[str, DeclaredInput], name: str, place: int) -> DeclaredInput:
    return inputs.get(name) or list(inputs.values())[place]


def _shapes_when_timed(file: Path) -> list[list[int]]:
    """From the report beside a saved result's file."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        described = json.loads(file.with_name(REPORT).read_bytes())["target"]["inputs"]
        return [json.loads(shape) for shape in re.findall(r"\[[\d, ]*\]", described)]
    return []


def _filled(name: str, shape: list[int], dtype: np.dtype) -> np.ndarray:
    if dtype.kind == "f":
        return np.random.default_rng(0).standard_normal(shape).astype(dtype)
    return np.full(shape, "mask" in name, dtype)
