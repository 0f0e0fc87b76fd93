"""Sigmoids that gate their own input, as in SiLU and hard-swish, in 8 bits.

ONNX Runtime has no kernel for a hard sigmoid. Quantizing a number to the range over which that
rises already clips it. The same byte, read with the range from 0 to 1, is then its output.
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

GATES = "HardSigmoid", "Sigmoid"
_SCALES = "_scales"
_SATURATED = 7.0  # Beyond it, a sigmoid is within half a step of 0 or 1.

Limits = dict[str, tuple[float, float]]  # beyond which a tensor's values make no difference


def gate_range(gate: ir.Node) -> tuple[float, float]:
    """Return the inputs at which a gate reaches 0 and 1."""
    if gate.op_type == "Sigmoid":
        return -_SATURATED, _SATURATED
    alpha, beta = gate.attributes.get_float("alpha", 0.2), gate.attributes.get_float("beta", 0.5)
    return -beta / alpha, (1 - beta) / alpha


def own_gate(value: ir.Value) -> ir.Node | None:
    """Return the gate, if the value is only multiplied by a gate of itself."""
    users = value.consumers()
    gate = next((node for node in users if node.op_type in GATES), None)
    is_gated = gate and any(x.op_type == "Mul" and gate.outputs[0] in x.inputs for x in users)
    return gate if is_gated and len(users) == 2 and is_inner(value) else None


def gate_limits(graph: ir.Graph) -> Limits:
    gated = ((x, own_gate(x)) for node in graph if node.op_type in GATES for x in node.inputs)
    return {x.name: (1.02 * gate_range(gate)[0], np.inf) for x, gate in gated if gate}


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
