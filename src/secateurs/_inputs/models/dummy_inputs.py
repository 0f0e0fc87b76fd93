"""Dummy inputs of the right shape, to inspect or time a model without data."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from secateurs._errors import SecateursError
from secateurs._extras import optional
from secateurs._graph.onnx.graph import OnnxGraph
from secateurs._inputs.examples.images import as_pixels
from secateurs._inputs.models import Models
from secateurs._inputs.models.preprocessing import parse_numbers
from secateurs._runtimes.protocol import DeclaredInput
from secateurs._runtimes.registry import declared_inputs
from secateurs._store.folder import REPORT

_TOKENS, _IMAGE_SIDE = 32, 224
_SHAPE_UNKNOWN = "The shape of the model's input is not known. Give --input-shape or --data."


def dummy_inputs(models: Models, input_shape: str | None, batch_size: int) -> Any:
    shape = parse_numbers("--input-shape", input_shape, int) if input_shape else None
    if shape and min(shape) < 1:
        raise SecateursError(f"--input-shape takes lengths above 0, but got {input_shape!r}.")
    preprocessing = models.preprocessing
    if preprocessing.takes_text:
        length = shape[-1] if shape else min(_TOKENS, preprocessing.max_length or _TOKENS)
        texts = ["a small model " * length] * batch_size
        encoded = preprocessing.processor(
            texts, truncation=True, max_length=length, return_tensors="pt"
        )
        return {name: encoded[name] for name in preprocessing.token_inputs or ()}
    fixes_size = preprocessing.image is None or preprocessing.image.crop
    if not shape and preprocessing.takes_images and fixes_size:
        blank = optional("PIL.Image").new("RGB", (_IMAGE_SIDE, _IMAGE_SIDE))
        shape = list(as_pixels(preprocessing)(blank).shape)
    if files := [each for each in models.each if isinstance(each, Path)]:
        return _for_files(files, shape, batch_size)
    if isinstance(models.first, OnnxGraph):
        return _for_files([models.first.file], shape, batch_size)
    assert isinstance(models.first, nn.Module)
    if not shape:
        raise SecateursError(_SHAPE_UNKNOWN)
    layers = (each for each in models.first.modules() if [*each.parameters(recurse=False)])
    dtype = np.int64 if isinstance(next(layers, None), nn.Embedding) else np.float32
    return (_dummy_array("", [batch_size, *shape], np.dtype(dtype)),)


def _for_files(files: list[Path], shape: list[int] | None, batch_size: int) -> Any:
    """Take each length from `shape`, else from a file that fixes it, else from a report."""
    declared = [declared_inputs(file) for file in files]
    timed = [_shapes_when_timed(file) for file in files]
    inputs = {}
    for index, (name, own) in enumerate(declared[0].items()):
        shapes: list[Any] = [[None, *shape]] if shape else []
        shapes += [_same_input(each, name, index).shape for each in declared if len(each) > index]
        shapes += [[None, *each[index][1:]] for each in timed if len(each) > index]
        same_rank = [each for each in shapes if len(each) == len(own.shape)]
        if shape and index == 0 and len(shape) + 1 != len(own.shape):
            raise SecateursError(f"--input-shape needs {len(own.shape) - 1} numbers for '{name}'.")
        lengths = [next(filter(None, axis), None) for axis in zip(*same_rank, strict=True)]
        if None in lengths[1:]:
            raise SecateursError(_SHAPE_UNKNOWN)
        inputs[name] = _dummy_array(name, [length or batch_size for length in lengths], own.dtype)
    return inputs if len(inputs) > 1 else tuple(inputs.values())


def _same_input(inputs: dict[str, DeclaredInput], name: str, index: int) -> DeclaredInput:
    return inputs.get(name) or list(inputs.values())[index]


def _shapes_when_timed(file: Path) -> list[list[int]]:
    """Read the input shapes at which a saved result was timed from the report beside it."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        described = json.loads(file.with_name(REPORT).read_bytes())["target"]["inputs"]
        return [json.loads(shape) for shape in re.findall(r"\[[\d, ]*\]", described)]
    return []


def _dummy_array(name: str, shape: list[int], dtype: np.dtype) -> np.ndarray:
    if dtype.kind == "f":
        return np.random.default_rng(0).standard_normal(shape).astype(dtype)
    return np.full(shape, "mask" in name, dtype)
