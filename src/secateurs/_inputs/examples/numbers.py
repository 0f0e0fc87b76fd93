"""Turning arrays and columns of numbers into a model's tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from secateurs._errors import SecateursError
from secateurs._inputs.files.table import Row


def stack_column(cells: Sequence[tuple[str, Any]], column: str) -> Tensor:
    """Stack a column's cells. Floats become float32, and integers other than uint8 int64."""
    arrays = [_array(location, cell, column) for location, cell in cells]
    for (location, _), array in zip(cells, arrays, strict=True):
        if array.shape != arrays[0].shape:
            raise SecateursError(
                f"{location} has the shape {list(array.shape)} in '{column}', but "
                f"{cells[0][0]} has {list(arrays[0].shape)}."
            )
    stacked = np.stack(arrays)
    if stacked.dtype not in (np.uint8, np.bool_):
        stacked = stacked.astype(np.float32 if stacked.dtype.kind == "f" else np.int64)
    return torch.from_numpy(stacked)


def by_column(rows: list[Row], columns: list[str]) -> dict[str, Tensor]:
    return {
        column: stack_column([(location, cells[index]) for location, cells in rows], column)
        for index, column in enumerate(columns)
    }


def feature_vectors(rows: list[Row], columns: list[str]) -> tuple[Tensor]:
    """Join columns of single numbers into one vector for each example."""
    tensors = by_column(rows, columns).values()
    return (torch.cat([each.float().reshape(len(rows), -1) for each in tensors], 1),)


def _array(location: str, cell: Any, column: str) -> np.ndarray:
    try:
        array = np.asarray(float(cell) if isinstance(cell, str) else cell)
        if array.dtype.kind in "biuf" and np.isfinite(array).all():
            return array
    except ValueError:
        pass
    shown = "NaN or infinity" if isinstance(cell, np.ndarray) else repr(str(cell)[:60])
    raise SecateursError(
        f"{location} has {shown} in '{column}', where the model needs numbers. Correct it, or name "
        "the model's columns with --input-column and the labels with --label-column."
    )
