"""Choosing each weight's bits and block size, within a limit on the file's size."""

import math
from dataclasses import dataclass

import numpy as np

from secateurs._fit.rounding import Grid, block_grid, nearest
from secateurs._knapsack import knapsack
from secateurs._runtimes.onnxruntime.quantize.layers import FileLayer

_SAMPLED_ROWS = 2048
_UNPACKING_BYTES = 1500  # of the nodes that read one weight


@dataclass(frozen=True)
class Format:
    """A way to store a weight: integers of `bits` bits, with a scale for each `block` of them."""

    bits: int
    block: int

    def grid(self, layer: FileLayer) -> Grid:
        return block_grid(layer.weight.matrix, self.bits, self.block, layer.input_energy)


def in_int8(layer: FileLayer) -> Format:
    """Return the format of a weight that int8 does not multiply by, such as a table."""
    return Format(8, layer.weight.values.shape[1] if layer.weight.is_large_lookup else 128)


_DEFAULT = Format(4, 32)
_FORMATS = (Format(4, 128), _DEFAULT, Format(8, 128), Format(8, 32), None)


def size_in(layer: FileLayer, form: Format | None) -> int:
    """Return the bytes that a weight takes in a format, or with None in float32."""
    count, rows = layer.weight.values.numel(), math.prod(layer.weight.rows)
    if form is None:
        return 4 * count
    blocks = math.ceil(count / rows / form.block)
    each_row = blocks * (form.block * form.bits // 8 + 2) + math.ceil(blocks * form.bits / 8)
    if layer.weight.is_large_lookup:  # which has a whole byte for each zero point
        each_row = blocks * (form.block * form.bits // 8 + 3)
    return rows * each_row + _UNPACKING_BYTES


def choose_formats(layers: list[FileLayer], room: float | None) -> list[Format | None]:
    """Return the formats with the least loss within `room` bytes, or else the smallest.

    Without a limit, the room is that of 4 bits in small blocks. None leaves a weight in float.
    """
    sizes = np.array([[size_in(layer, form) for form in _FORMATS] for layer in layers])
    if room is None:
        room = np.minimum(sizes[:, _FORMATS.index(_DEFAULT)], sizes[:, -1]).sum()
    picks = None
    if room > sizes.min(1).sum():
        # The solver may exceed a limit by its tolerance.
        picks = knapsack(list(_losses(layers)), list(sizes[:, None]), np.array([room * (1 - 1e-5)]))
    return [_FORMATS[pick] for pick in picks or sizes.argmin(1)]


def _losses(layers: list[FileLayer]) -> np.ndarray:
    losses, whole = np.zeros((len(layers), len(_FORMATS))), np.zeros(len(layers))
    for row, layer in enumerate(layers):
        if layer.weight.is_large_lookup:  # Only its relative error counts, which a sample shows.
            rows = layer.weight.values[:: math.ceil(len(layer.weight.values) / _SAMPLED_ROWS)]
            layer = layer.with_rows(rows)
        matrix = layer.weight.matrix
        whole[row] = max(layer.loss_from(matrix), 1e-30)
        for column, form in enumerate(filter(None, _FORMATS)):
            grid = form.grid(layer)
            losses[row, column] = layer.loss_from(grid.values(nearest(matrix, grid)) - matrix)
    # A weight without statistics, such as a table, counts as a rather sensitive layer.
    known = np.array([layer.statistics is not None for layer in layers])
    sensitive = np.quantile(whole[known], 0.75) if known.any() else 1
    return losses * np.where(known, 1, sensitive / whole)[:, None]
