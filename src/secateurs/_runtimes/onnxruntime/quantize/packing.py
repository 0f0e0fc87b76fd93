"""Writing weights as blocks of small integers.

A 4-bit matrix product becomes a `MatMulNBits`. Any other weight is unpacked by plain operators,
which the runtime folds when it opens the file.
"""

import math
from typing import Any

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from onnx import GraphProto, helper
from torch import Tensor

from secateurs._fit.rounding import nearest
from secateurs._runtimes.onnxruntime.quantize.formats import Format
from secateurs._runtimes.onnxruntime.quantize.graph import (
    ConstantWriter,
    Weight,
    shift_outputs,
)
from secateurs._runtimes.onnxruntime.quantize.layers import FileLayer
from secateurs._runtimes.onnxruntime.quantize.ties import Ties


def pack(graph: GraphProto, formats: dict[FileLayer, Format], ties: Ties, fast: bool) -> None:
    """Store each weight in its format. With `fast`, 4-bit products round inputs to 8 bits."""
    write = ConstantWriter(graph, "packed")
    for layer, form in formats.items():
        weight, grid = layer.weight, form.grid(layer)
        tables = [each.weight for each in ties.get(layer, [])]
        # Errors that cancel in a product would not cancel in a row that is looked up.
        codes = nearest(weight.matrix, grid) if tables or form.bits > 4 else layer.rounded(grid)
        for node in weight.nodes if layer.statistics else ():
            shift_outputs(graph, node.name, layer.mean_effect(weight.matrix - grid.values(codes)))
        blocks = F.pad(codes, (0, -codes.shape[2] % form.block)).unflatten(2, (-1, form.block))
        stored = (
            write.constant(as_bytes(blocks, form.bits)),
            write("Cast", grid.step.flatten(0, 1).half().numpy(), to=onnx.TensorProto.FLOAT),
            write.constant(as_bytes(grid.zero, form.bits)),
        )
        if form.bits == 4 and weight.nodes and not weight.is_convolution:
            _multiply_packed(graph, weight, stored, form, fast)
        else:
            tables = [weight, *tables]
        for each in tables:
            _unpack(write, each, stored, form)
    write.finish()


def as_bytes(codes: Tensor, bits: int) -> np.ndarray:
    """Return codes as bytes. Of two 4-bit codes along the last axis, the first is the low half."""
    codes = codes.flatten(0, 1).to(torch.uint8)
    if bits == 4:
        codes = F.pad(codes, (0, codes.shape[-1] % 2))
        codes = codes[..., ::2] + 16 * codes[..., 1::2]
    return codes.contiguous().numpy()


def as_numbers(write: ConstantWriter, x: str, bits: int) -> str:
    """Undo `as_bytes`, for bytes that are cast to float and have a last axis of length 1."""
    if bits != 4:
        return x
    high = write("Floor", write("Mul", x, np.float32(1 / 16)))
    return write("Concat", write("Sub", x, write("Mul", high, np.float32(16))), high, axis=-1)


def _multiply_packed(
    graph: GraphProto, weight: Weight, stored: tuple[str, str, str], form: Format, fast: bool
) -> None:
    columns, outputs = weight.values.shape
    attributes: dict[str, Any] = {"K": columns, "N": outputs, "bits": 4, "block_size": form.block}
    attributes |= {"accuracy_level": 4 if fast else 0, "domain": "com.microsoft"}
    for node in graph.node:
        if node.input[1:2] == [weight.name]:
            inputs = [node.input[0], *stored]
            node.CopyFrom(
                helper.make_node("MatMulNBits", inputs, node.output, node.name, **attributes)
            )


def _unpack(
    write: ConstantWriter, weight: Weight, stored: tuple[str, str, str], form: Format
) -> None:
    rows = math.prod(weight.rows)
    columns = weight.values.numel() // rows
    blocks = math.ceil(columns / form.block)

    def numbers(name: str, *shape: int) -> str:
        x = write("Cast", write("Reshape", name, [rows, -1, 1]), to=onnx.TensorProto.FLOAT)
        return write("Reshape", as_numbers(write, x, form.bits), [rows, *shape])

    def first(name: str, count: int) -> str:
        return write("Slice", name, [0], [count], [1])

    codes, steps, zeros = stored
    x = write("Sub", numbers(codes, blocks, -1), first(numbers(zeros, -1, 1), blocks))
    x = write("Reshape", write("Mul", x, write("Reshape", steps, [rows, blocks, 1])), [rows, -1])
    x = write("Reshape", first(x, columns), list(weight.values.permute(weight.axes).shape))
    write("Transpose", x, output=weight.name, perm=np.argsort(weight.axes).tolist())
