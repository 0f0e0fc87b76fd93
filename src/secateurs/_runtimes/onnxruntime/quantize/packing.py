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
from onnx import GraphProto, NodeProto, helper
from torch import Tensor

from secateurs._calibrate.rounding import nearest
from secateurs._runtimes.onnxruntime.quantize.formats import Format
from secateurs._runtimes.onnxruntime.quantize.graph import (
    Weight,
    add_constant,
    replace_all,
    shift_outputs,
)
from secateurs._runtimes.onnxruntime.quantize.layers import Layer


class _Writer:
    """Nodes that depend on constants alone, and so can stand before all others."""

    def __init__(self, graph: GraphProto) -> None:
        self.graph, self.nodes = graph, list[NodeProto]()
        self._count = 0

    def constant(self, values: np.ndarray) -> str:
        return add_constant(self.graph, self._name(), values)

    def __call__(self, operator: str, *inputs: Any, output: str = "", **settings: Any) -> str:
        names = [x if isinstance(x, str) else self.constant(np.asarray(x)) for x in inputs]
        self.nodes.append(helper.make_node(operator, names, [output or self._name()], **settings))
        return self.nodes[-1].output[0]

    def _name(self) -> str:
        self._count += 1
        return f"packed{self._count}"


def without_ties(layers: list[Layer]) -> dict[Layer, list[Weight]]:
    """Each with the tables that hold the same matrix, as a language model's head has one."""
    tied: dict[Layer, list[Weight]] = {}
    for layer in sorted(layers, key=lambda each: not each.weight.nodes):
        own = layer.weight
        like = (each for each in tied if not own.nodes and each.weight.rows == own.rows)
        if twin := next((x for x in like if torch.equal(x.weight.matrix, own.matrix)), None):
            tied[twin].append(own)
        else:
            tied[layer] = []
    return tied


def pack(
    graph: GraphProto, formats: dict[Layer, Format], tied: dict[Layer, list[Weight]], fast: bool
) -> None:
    """With `fast`, the 4-bit products round their inputs to 8 bits."""
    write, gone = _Writer(graph), set()
    for layer, form in formats.items():
        weight, tables, grid = layer.weight, tied.get(layer, []), form.grid(layer)
        # Errors that cancel in a product would not cancel in a row that is looked up.
        codes = nearest(weight.matrix, grid) if tables or form.bits > 4 else layer.rounded(grid)
        for node in weight.nodes if layer.seen else ():
            shift_outputs(graph, node.name, layer.mean_effect(weight.matrix - grid.values(codes)))
        blocks = F.pad(codes, (0, -codes.shape[2] % form.block)).unflatten(2, (-1, form.block))
        stored = (
            write.constant(_bytes(blocks, form.bits)),
            write("Cast", grid.step.flatten(0, 1).half().numpy(), to=onnx.TensorProto.FLOAT),
            write.constant(_bytes(grid.zero, form.bits)),
        )
        if form.bits == 4 and weight.nodes and not weight.is_convolution:
            _multiply_packed(graph, weight, stored, form, fast)
        else:
            tables = [weight, *tables]
        for each in tables:
            _unpack(write, each, stored, form)
            gone.add(each.name)
    for number in reversed(range(len(graph.initializer))):
        if graph.initializer[number].name in gone:
            del graph.initializer[number]
    replace_all(graph.node, [*write.nodes, *graph.node])


def _bytes(codes: Tensor, bits: int) -> np.ndarray:
    """Along the last axis, the first of a pair in the low half."""
    codes = codes.flatten(0, 1).to(torch.uint8)
    if bits == 4:
        codes = F.pad(codes, (0, codes.shape[-1] % 2))
        codes = codes[..., ::2] + 16 * codes[..., 1::2]
    return codes.contiguous().numpy()


def _multiply_packed(
    graph: GraphProto, weight: Weight, stored: tuple[str, str, str], form: Format, fast: bool
) -> None:
    columns, outputs = weight.values.shape
    settings: dict[str, Any] = {"K": columns, "N": outputs, "bits": 4, "block_size": form.block}
    settings |= {"accuracy_level": 4 if fast else 0, "domain": "com.microsoft"}
    for node in graph.node:
        if node.input[1:2] == [weight.name]:
            inputs = [node.input[0], *stored]
            node.CopyFrom(
                helper.make_node("MatMulNBits", inputs, node.output, node.name, **settings)
            )


def _unpack(write: _Writer, weight: Weight, stored: tuple[str, str, str], form: Format) -> None:
    rows = math.prod(weight.rows)
    columns = weight.values.numel() // rows
    blocks = math.ceil(columns / form.block)

    def numbers(name: str, *shape: int) -> str:
        x = write("Cast", write("Reshape", name, [rows, -1, 1]), to=onnx.TensorProto.FLOAT)
        if form.bits == 4:
            high = write("Floor", write("Mul", x, np.float32(1 / 16)))
            x = write("Concat", write("Sub", x, write("Mul", high, np.float32(16))), high, axis=2)
        return write("Reshape", x, [rows, *shape])

    def first(name: str, count: int) -> str:
        return write("Slice", name, [0], [count], [1])

    codes, steps, zeros = stored
    x = write("Sub", numbers(codes, blocks, -1), first(numbers(zeros, -1, 1), blocks))
    x = write("Reshape", write("Mul", x, write("Reshape", steps, [rows, blocks, 1])), [rows, -1])
    x = write("Reshape", first(x, columns), list(weight.values.permute(weight.axes).shape))
    write("Transpose", x, output=weight.name, perm=np.argsort(weight.axes).tolist())
