"""Storing a large embedding table as small integers, of which a call unpacks only its own rows."""

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from onnx import GraphProto, NodeProto

from secateurs._fit.rounding import nearest
from secateurs._graph.onnx.protos import replace_all
from secateurs._runtimes.onnxruntime.quantize.formats import Format
from secateurs._runtimes.onnxruntime.quantize.graph import ConstantWriter
from secateurs._runtimes.onnxruntime.quantize.layers import FileLayer
from secateurs._runtimes.onnxruntime.quantize.packing import as_bytes, as_numbers

_ROWS_AT_ONCE = 8192


def pack_lookups(graph: GraphProto, table: FileLayer, form: Format) -> None:
    """Replace every Gather from the table, which the graph does not hold."""
    name, width = table.weight.name, table.weight.values.shape[1]
    write = ConstantWriter(graph, f"{name}_rows")
    parts = [_packed(table, rows, form) for rows in table.weight.values.split(_ROWS_AT_ONCE)]
    codes, steps, zeros = (
        write.constant(np.concatenate(each)) for each in zip(*parts, strict=True)
    )

    def as_float(stored: str, ids: str) -> str:
        return write("Cast", write("Gather", stored, ids), to=onnx.TensorProto.FLOAT)

    nodes: list[NodeProto] = []
    for node in graph.node:
        if node.input[:1] != [name]:
            nodes.append(node)
            continue
        ids, output = node.input[1], node.output[0]
        x = as_float(codes, ids)
        if form.block == width and form.bits == 8:
            x = write("Sub", x, as_float(zeros, ids))
            write("Mul", x, as_float(steps, ids), output=output)
        else:
            x = write("Reshape", x, [-1, 1])
            x = write("Reshape", as_numbers(write, x, form.bits), [-1, form.block])
            x = write("Sub", x, write("Reshape", as_float(zeros, ids), [-1, 1]))
            x = write("Mul", x, write("Reshape", as_float(steps, ids), [-1, 1]))
            x = write(
                "Reshape",
                x,
                write("Concat", write("Shape", ids), [width + -width % form.block], axis=0),
            )
            write("Slice", x, [0], [width], [-1], output=output)
        nodes += write.take_nodes()
    replace_all(graph.node, nodes)


def _packed(table: FileLayer, rows: torch.Tensor, form: Format) -> tuple[np.ndarray, ...]:
    part = table.with_rows(rows)
    grid = form.grid(part)
    codes = F.pad(nearest(part.weight.matrix, grid), (0, -rows.shape[1] % form.block))
    return as_bytes(codes, form.bits), grid.step[0].half().numpy(), grid.zero[0].byte().numpy()
