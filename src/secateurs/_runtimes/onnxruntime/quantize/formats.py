"""Choosing for each weight how many bits it gets, within a size."""

import math
from dataclasses import dataclass

import numpy as np

from secateurs._allocate.knapsack import knapsack
from secateurs._calibrate.rounding import Grid, block_grid, nearest
from secateurs._runtimes.onnxruntime.quantize.layers import Layer

_UNPACKING_BYTES = 1500  # of the nodes that read one weight


@dataclass(frozen=True)
class Format:
    bits: int
    block: int

    def grid(self, layer: Layer) -> Grid:
        return block_grid(layer.weight.matrix, self.bits, self.block, layer.input_energy)


TABLES_IN_INT8 = Format(8, 128)
_FINE = Format(4, 32)
_FORMATS = (Format(4, 128), _FINE, Format(8, 128), Format(8, 32), None)


def size_in(layer: Layer, form: Format | None) -> int:
    count, rows = layer.weight.values.numel(), math.prod(layer.weight.rows)
    if form is None:
        return 4 * count
    blocks = math.ceil(count / rows / form.block)
    each_row = blocks * (form.block * form.bits // 8 + 2) + math.ceil(blocks * form.bits / 8)
    return rows * each_row + _UNPACKING_BYTES


def choose_formats(layers: list[Layer], room: float | None) -> list[Format | None]:
    """The least loss in so many bytes, or else the smallest. None leaves a weight in float."""
    sizes = np.array([[size_in(layer, form) for form in _FORMATS] for layer in layers])
    if room is None:
        room = np.minimum(sizes[:, _FORMATS.index(_FINE)], sizes[:, -1]).sum()
    picks = None
    if room > sizes.min(1).sum():
        # The solver may exceed a limit by its tolerance.
        picks = knapsack(list(_losses(layers)), list(sizes[:, None]), np.array([room * (1 - 1e-5)]))
    return [_FORMATS[pick] for pick in picks or sizes.argmin(1)]


def _losses(layers: list[Layer]) -> np.ndarray:
    losses, whole = np.zeros((len(layers), len(_FORMATS))), np.zeros(len(layers))
    for row, layer in enumerate(layers):
        matrix = layer.weight.matrix
        whole[row] = max(layer.loss_from(matrix), 1e-30)
        for column, form in enumerate(filter(None, _FORMATS)):
            grid = form.grid(layer)
            losses[row, column] = layer.loss_from(grid.values(nearest(matrix, grid)) - matrix)
    # No gradient was taken for a table. It counts as one of the more sensitive layers does.
    known = np.array([layer.seen is not None for layer in layers])
    sensitive = np.quantile(whole[known], 0.75) if known.any() else 1
    return losses * np.where(known, 1, sensitive / whole)[:, None]
