"""Arrays and columns of numbers as a model's tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from secateurs._errors import SecateursError
from secateurs._inputs.files.table import Row


def stacked(cells: Sequence[tuple[str, Any]], column: str) -> Tensor:
    """One column of some rows. Floats become float32, and whole numbers but bytes int64."""
    arrays = [_array(where, cell, column) for where, cell in cells]
    for (where, _), array in zip(cells, arrays, strict=True):
        if array.shape != arrays[0].shape:
            raise SecateursError(
                f"{where} has the shape {list(array.shape)} in '{column}', but "
                f"{cells[0][0]} has {list(arrays[0].shape)}."
            )
    whole = np.stack(arrays)
    if whole.dtype not in (np.uint8, np.bool_):
        whole = whole.astype(np.float32 if whole.dtype.kind == "f" else np.int64)
    return torch.from_numpy(whole)


def by_column(rows: list[Row], columns: list[str]) -> dict[str, Tensor]:
    return {
        column: stacked([(where, cells[place]) for where, cells in rows], column)
        for place, column in enumerate(columns)
    }


def features(rows: list[Row], columns: list[str]) -> tuple[Tensor]:
    """Columns of single numbers, as one vector an example."""
    tensors = by_column(rows, columns).values()
    return (torch.cat([each.float().reshape(len(rows), -1) for each in tensors], 1),)


def _array(where: str, cell: Any, column: str) -> np.ndarray:
    try:
        array = np.asarray(float(cell) if isinstance(cell, str) else cell)
        if array.dtype.kind in "biuf" and np.isfinite(array).all():
            return array
    except ValueError:
        pass
    shown = "NaN or infinity" if isinstance(cell, np.ndarray) else repr(str(cell)[:60])
    raise SecateursError(
        f"{where} has {shown} in '{column}', where the model needs numbers. Correct it, or name "
        "the model's columns with --input-column and the labels with --label-column."
    )
