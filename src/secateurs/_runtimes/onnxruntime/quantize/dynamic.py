"""Products and LSTMs in 8 bits, with activation ranges that are found in each call."""

from collections.abc import Collection
from functools import cache

import numpy as np
import onnx_ir as ir

from secateurs._runtimes.onnxruntime.quantize.editing import (
    MICROSOFT,
    GraphWriter,
    add_constant,
    array_of,
    replace_value,
    stored_shape,
)


def top_level(bits: int) -> int:
    """Return the level of each output's largest weight, as in ONNX Runtime's static quantizer."""
    return 127 if bits == 8 else 64


def dynamic_only_nodes(graph: ir.Graph) -> dict[str, str]:
    """Return the LSTMs, and the products in subgraphs, each with the name of its weight.

    They have no statistics, so their weights are rounded to nearest.
    """

    def has_weights(node: ir.Node, count: int, axes: int) -> bool:
        return all(
            len(stored_shape(x)) == axes and x.const_value.dtype == ir.DataType.FLOAT
            for x in node.inputs[1 : 1 + count]
        )

    return {
        node.name: node.inputs[1].name
        for node in graph.all_nodes()
        if (node.op_type == "LSTM" and has_weights(node, 2, 3))
        or (node.op_type == "MatMul" and node.graph is not graph and has_weights(node, 1, 2))
    }


def dynamically(graph: ir.Graph, layers: Collection[str], bits: int) -> None:
    """Quantize the named nodes, in the form that ONNX Runtime fuses into one kernel."""
    write = GraphWriter(graph, "dynamic")

    @cache
    def stored(weight: ir.Value) -> list[ir.Value]:
        """Return its codes, and each output's step and zero point. An LSTM's are transposed."""
        values = array_of(weight)
        values = values.swapaxes(1, 2) if values.ndim == 3 else values
        steps = np.abs(values).max(-2) / np.float32(top_level(bits))
        steps[steps < np.finfo(np.float32).tiny] = 1
        codes = np.rint(values / steps[..., None, :]).astype(np.int8, order="C")
        arrays = {"quantized": codes, "scale": steps, "zero_point": np.zeros_like(steps, np.int8)}
        return [add_constant(graph, f"{weight.name}_{x}", each) for x, each in arrays.items()]

    inputs: dict[tuple[ir.Value, ir.Graph], ir.Node] = {}  # Layers with one input share its codes.
    for node in [each for each in graph.all_nodes() if each.name in layers]:
        x, (weight, *scales), place = node.inputs[0], stored(node.inputs[1]), node.graph
        if node.op_type == "LSTM":
            recurrent, *its_scales = stored(node.inputs[2])
            node.resize_inputs(12)
            for number, value in zip(
                (1, 2, 8, 9, 10, 11), (weight, recurrent, *scales, *its_scales), strict=True
            ):
                node.replace_input_with(number, value)
            node.op_type, node.domain = "DynamicQuantizeLSTM", MICROSOFT
            node.attributes.pop("layout", None)
            continue
        if (key := (x, place)) not in inputs:
            inputs[key] = write.node("DynamicQuantizeLinear", x, outputs=3, graph=place)
        codes, step, zero = inputs[key].outputs
        integers = write("MatMulInteger", codes, weight, zero, scales[1], graph=place)
        floats = write("Cast", integers, to=ir.DataType.FLOAT.value, graph=place)
        both = write("Mul", step, scales[0], graph=place)
        replace_value(node.outputs[0], write("Mul", floats, both, graph=place))
