"""Choosing each weight's bits and block size, within a limit on the file's size."""

import math

import numpy as np

from secateurs._fit.weight_types import WeightType
from secateurs._knapsack import knapsack
from secateurs._runtimes.onnxruntime.quantize.blocks import block_type, code_bits
from secateurs._runtimes.onnxruntime.quantize.layers import FileLayer

_SAMPLED_ROWS = 2048
_UNPACKING_BYTES = 1500  # of the nodes that read one weight


def in_int8(layer: FileLayer) -> WeightType:
    """Return the type of a weight that int8 does not multiply by, such as a table."""
    return block_type(8, layer.weight.values.shape[1] if layer.weight.is_large_lookup else 128)


_DEFAULT = block_type(4, 32)
_TYPES = (block_type(4, 128), _DEFAULT, block_type(8, 128), block_type(8, 32), None)


def size_in(layer: FileLayer, kind: WeightType | None) -> int:
    """Return the bytes that a weight takes in a type, or with None in float32."""
    count, rows = layer.weight.values.numel(), math.prod(layer.weight.rows)
    if kind is None:
        return 4 * count
    blocks, bits = math.ceil(count / rows / kind.block), code_bits(kind)
    each_row = blocks * (kind.block * bits // 8 + 2) + math.ceil(blocks * bits / 8)
    return rows * each_row + _UNPACKING_BYTES


def choose_types(layers: list[FileLayer], room: float | None) -> list[WeightType | None]:
    """Return the types with the least loss within `room` bytes, or else the smallest.

    Without a limit, the room is that of 4 bits in small blocks. None leaves a weight in float.
    """
    sizes = np.array([[size_in(layer, kind) for kind in _TYPES] for layer in layers])
    if room is None:
        room = np.minimum(sizes[:, _TYPES.index(_DEFAULT)], sizes[:, -1]).sum()
    picks = None
    if room > sizes.min(1).sum():
        # The solver may exceed a limit by its tolerance.
        picks = knapsack(list(_losses(layers)), list(sizes[:, None]), np.array([room * (1 - 1e-5)]))
    return [_TYPES[pick] for pick in picks or sizes.argmin(1)]


def _losses(layers: list[FileLayer]) -> np.ndarray:
    losses, whole = np.zeros((len(layers), len(_TYPES))), np.zeros(len(layers))
    for row, layer in enumerate(layers):
        if layer.weight.is_large_lookup:  # Only its relative error counts, which a sample shows.
            rows = layer.weight.values[:: math.ceil(len(layer.weight.values) / _SAMPLED_ROWS)]
            layer = layer.with_rows(rows)
        matrix = layer.weight.matrix
        whole[row] = max(layer.loss_from(matrix), 1e-30)
        for column, kind in enumerate(filter(None, _TYPES)):
            losses[row, column] = layer.loss_from(layer.nearest(kind).values() - matrix)
    # A weight without statistics, such as a table, counts as a rather sensitive layer.
    known = np.array([layer.statistics is not None for layer in layers])
    sensitive = np.quantile(whole[known], 0.75) if known.any() else 1
    return losses * np.where(known, 1, sensitive / whole)[:, None]
