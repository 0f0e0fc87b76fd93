"""Hard sigmoids, and so hard-swish, in 8 bits. ONNX Runtime has no kernel for them.

Quantizing a number to the range over which the sigmoid rises already clips it. The same byte, read
with the range from 0 to 1, is then the sigmoid's output.
"""

import numpy as np
import onnx_ir as ir

from secateurs._runtimes.onnxruntime.quantize.editing import (
    add_constant,
    array_of,
    is_inner,
    operands,
    replace_value,
)
from secateurs._runtimes.onnxruntime.quantize.ranges import Ranges

_SCALES = "_scales"


def gate_range(gate: ir.Node) -> tuple[float, float]:
    """Return the inputs at which a HardSigmoid reaches 0 and 1."""
    alpha, beta = gate.attributes.get_float("alpha", 0.2), gate.attributes.get_float("beta", 0.5)
    return -beta / alpha, (1 - beta) / alpha


def remove_gates(graph: ir.Graph, static: set[str], ranges: Ranges) -> set[str]:
    """Let a Mul with the right range make the output of each static gate, and return those outputs.

    `static` and `ranges` are updated. The graph is wrong until `restore_gates` has run.
    """
    outputs = set()
    for gate in [x for x in graph if x.op_type == "HardSigmoid" and x.name in static]:
        (low, high), x, y = gate_range(gate), gate.inputs[0], gate.outputs[0]
        if not (low < 0 < high and is_inner(y) and all(n.name in static for n in y.consumers())):
            static.remove(gate.name)
            continue
        ranges[y.name], maker = (low, high), x.producer()
        outputs.add(y.name)
        is_private = maker and maker.name in static and len(x.uses()) == 1 and is_inner(x)
        if is_private and maker.op_type in ("Mul", "Conv"):
            replace_value(y, x)
            if maker.inputs[1].name == f"{gate.name}{_SCALES}":
                _as_depthwise(maker)
        else:
            gate.op_type = "Mul"
            gate.attributes.clear()
            gate.resize_inputs(2)
            gate.replace_input_with(
                1, add_constant(graph, f"{y.name}_one", np.ones((), np.float32))
            )
    return outputs


def scale_for_gate(gate: ir.Node, scales: np.ndarray, axes: int) -> None:
    """Scale each channel of the gate's input."""
    factors = add_constant(gate.graph, f"{gate.name}{_SCALES}", scales.reshape(-1, *[1] * axes))
    scaled = ir.val(name := f"{gate.name}_input")
    gate.prepend(ir.node("Mul", [gate.inputs[0], factors], outputs=[scaled], name=name))
    gate.replace_input_with(0, scaled)


def _as_depthwise(product: ir.Node) -> None:
    """Rewrite what `scale_for_gate` made as a convolution, which is faster in 8 bits."""
    name, scales = product.inputs[1].name, array_of(product.inputs[1])
    product.replace_input_with(1, add_constant(product.graph, f"{name}_kernel", scales[:, None]))
    product.op_type, product.attributes["group"] = "Conv", ir.AttrInt64("group", len(scales))


def restore_gates(graph: ir.Graph, outputs: set[str]) -> None:
    """Read the quantized bytes of these tensors with the range from 0 to 1."""
    step = add_constant(graph, "gate_step", np.array(1 / 255, np.float32))
    zero, left = add_constant(graph, "gate_zero", np.zeros((), np.uint8)), set(outputs)
    for node in (each for each in graph if each.op_type == "DequantizeLinear"):
        if (source := operands(node.inputs[0], "QuantizeLinear")) and source[0].name in outputs:
            node.replace_input_with(1, step)
            node.replace_input_with(2, zero)
            left.discard(source[0].name)
    if left:
        raise ValueError("a hard sigmoid was left in float")
