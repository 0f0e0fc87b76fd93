"""A matrix of small integers in blocks, as `MatMulNBits` stores it, and the nodes that read it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import torch.nn.functional as F
from torch import Tensor

from secateurs._fit.weight_types import Rounded, WeightType
from secateurs._runtimes.onnxruntime.quantize.editing import MICROSOFT, GraphWriter

_IN_INT8 = 4  # MatMulNBits' accuracy level at which it rounds each block of its input to 8 bits


def block_type(bits: int, block: int) -> WeightType:
    """Return the type with a 16-bit step and a zero point for each block."""
    each_weight, levels = bits + (16 + bits) / block, tuple(range(2**bits))
    return WeightType(f"int{bits}/{block}", each_weight, levels, block, "zero point")


def code_bits(kind: WeightType) -> int:
    return len(kind.levels).bit_length() - 1


def stored_arrays(matrix: Rounded) -> list[np.ndarray]:
    """Return the codes, the steps and the zero points, each with one row for each output."""
    kind = matrix.type
    codes, steps, offsets = (x.flatten(0, -2) for x in (matrix.codes, *matrix.scales[:2]))
    stored = _as_bytes(kind.in_blocks(codes), kind), steps.half(), _as_bytes(-offsets, kind)
    return [each.contiguous().numpy() for each in stored]


def _as_bytes(codes: Tensor, kind: WeightType) -> Tensor:
    """Of two 4-bit codes along the last axis, the first is the low half of their byte."""
    if code_bits(kind) == 8:
        return codes.byte()
    codes = F.pad(codes.byte(), (0, codes.shape[-1] % 2))
    return codes[..., ::2] + 16 * codes[..., 1::2]


@dataclass(frozen=True)
class StoredMatrix:
    """Writes the nodes that read a matrix, whose `stored_arrays` are in the graph."""

    write: GraphWriter
    arrays: Sequence[ir.Value]
    type: WeightType
    rows: int
    columns: int

    def multiply(self, x: ir.Value, rounds_inputs: bool) -> ir.Value:
        codes, steps, zeros = self.arrays
        return self.write(
            "MatMulNBits",
            *(x, codes, self._as_float(steps), zeros),
            domain=MICROSOFT,
            N=self.rows,
            K=self.columns,
            bits=code_bits(self.type),
            block_size=self.type.block,
            accuracy_level=_IN_INT8 if rounds_inputs else 0,
        )

    def look_up(self, ids: ir.Value) -> ir.Value:
        """Unpack only the rows with these ids."""
        write = self.write
        codes, steps, zeros = (self._as_float(write("Gather", each, ids)) for each in self.arrays)
        if code_bits(self.type) == 8 and self.type.block == self.columns:
            # A row is one block, so nothing is reshaped and the runtime can still infer the shapes.
            return write("Mul", write("Sub", write("Squeeze", codes, [-2]), zeros), steps)
        shape = write("Concat", write("Shape", ids), [self.columns], axis=0)
        return write("Reshape", self._values(codes, steps, zeros), shape)

    def unpack(self) -> ir.Value:
        """Compute the whole matrix, which the runtime does once as it opens the file."""
        return self._values(*map(self._as_float, self.arrays))

    def _values(self, codes: ir.Value, steps: ir.Value, zeros: ir.Value) -> ir.Value:
        write, block = self.write, self.type.block
        blocks = stored_zeros = math.ceil(self.columns / block)
        if code_bits(self.type) == 4:
            codes, zeros = self._halves(codes), self._halves(zeros)
            stored_zeros += blocks % 2
        zeros = write("Slice", write("Reshape", zeros, [-1, stored_zeros, 1]), [0], [blocks], [1])
        levels = write("Sub", write("Reshape", codes, [-1, blocks, block]), zeros)
        values = write("Mul", levels, write("Reshape", steps, [-1, blocks, 1]))
        values = write("Reshape", values, [-1, blocks * block])
        return write("Slice", values, [0], [self.columns], [1]) if self.columns % block else values

    def _halves(self, x: ir.Value) -> ir.Value:
        write = self.write
        x = write("Unsqueeze", x, [-1])
        high = write("Floor", write("Mul", x, np.float32(1 / 16)))
        return write("Concat", write("Sub", x, write("Mul", high, np.float32(16))), high, axis=-1)

    def _as_float(self, x: ir.Value) -> ir.Value:
        return self.write("Cast", x, to=ir.DataType.FLOAT.value)
