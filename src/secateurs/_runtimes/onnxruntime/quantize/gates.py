"""Hard sigmoids, and so hard-swish, in 8 bits. ONNX Runtime has no kernel for them.

Quantizing a number to the range over which the sigmoid rises already clips it. The same byte, read
with the range from 0 to 1, is then the sigmoid's output.
"""

import numpy as np
from onnx import GraphProto, NodeProto, helper, numpy_helper

from secateurs._graph.onnx.protos import attributes_of, replace_all
from secateurs._runtimes.onnxruntime.quantize.graph import add_constant, users_of
from secateurs._runtimes.onnxruntime.quantize.ranges import Ranges

_SCALES = "_scales"


def gate_range(gate: NodeProto) -> tuple[float, float]:
    """Return the inputs at which a HardSigmoid reaches 0 and 1."""
    given = {"alpha": 0.2, "beta": 0.5} | attributes_of(gate)
    return -given["beta"] / given["alpha"], (1 - given["beta"]) / given["alpha"]


def remove_gates(graph: GraphProto, static: set[str], ranges: Ranges) -> set[str]:
    """Let a Mul with the right range make the output of each static gate, and return those outputs.

    `static` and `ranges` are updated. The graph is wrong until `restore_gates` has run.
    """
    makers, users = {name: node for node in graph.node for name in node.output}, users_of(graph)
    outputs, gone = set(), set()
    for gate in (x for x in graph.node if x.op_type == "HardSigmoid" and x.name in static):
        low, high = gate_range(gate)
        if not (low < 0 < high and all(x.name in static for x in users[gate.output[0]])):
            static.remove(gate.name)
            continue
        maker, name = makers.get(gate.input[0]), gate.output[0]
        is_private = maker and maker.name in static and len(users[gate.input[0]]) == 1
        if maker and is_private and maker.op_type in ("Mul", "Conv"):
            maker.output[0] = name
            gone.add(gate.name)
            if maker.input[1] == f"{gate.name}{_SCALES}":
                _as_depthwise(graph, maker)
        else:
            one = add_constant(graph, f"{name}_one", np.ones((), np.float32))
            gate.CopyFrom(helper.make_node("Mul", [gate.input[0], one], [name], gate.name))
        ranges[name] = low, high
        outputs.add(name)
    replace_all(graph.node, [node for node in graph.node if node.name not in gone])
    return outputs


def scaled_for_gate(graph: GraphProto, gate: NodeProto, scales: np.ndarray, axes: int) -> NodeProto:
    """Make a node that scales each channel of the gate's input. Its place is before the gate."""
    factors = add_constant(graph, f"{gate.name}{_SCALES}", scales.reshape(-1, *[1] * axes))
    name = f"{gate.name}_input"
    product = helper.make_node("Mul", [gate.input[0], factors], [name], name)
    gate.input[0] = name
    return product


def _as_depthwise(graph: GraphProto, product: NodeProto) -> None:
    """Rewrite what `scaled_for_gate` made as a convolution, which is faster in 8 bits."""
    scales = next(each for each in graph.initializer if each.name == product.input[1])
    weight = add_constant(graph, f"{scales.name}_kernel", numpy_helper.to_array(scales)[:, None])
    inputs, width = [product.input[0], weight], scales.dims[0]
    product.CopyFrom(helper.make_node("Conv", inputs, product.output, product.name, group=width))


def restore_gates(graph: GraphProto, outputs: set[str]) -> None:
    """Read the quantized bytes of these tensors with the range from 0 to 1."""
    quantized = {
        x.output[0] for x in graph.node if x.op_type == "QuantizeLinear" and x.input[0] in outputs
    }
    if len(quantized) != len(outputs):
        raise ValueError("a hard sigmoid was left in float")
    step = add_constant(graph, "gate_step", np.array(1 / 255, np.float32))
    zero = add_constant(graph, "gate_zero", np.zeros((), np.uint8))
    for node in graph.node:
        if node.op_type == "DequantizeLinear" and node.input[0] in quantized:
            node.input[1:] = step, zero
