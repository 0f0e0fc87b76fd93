"""An ONNX graph of unconnected layers, with which ONNX Runtime times them one by one."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from secateurs._runtimes.kernels import Kernel
from secateurs._runtimes.onnxruntime.on_device import EMPTY_LAYERS


def kernel_graph(
    kernels: Sequence[Kernel], empty_layers: int = EMPTY_LAYERS, in_standard_form: bool = False
) -> onnx.ModelProto:
    """In the standard form, an int8 layer is a float one whose inputs are dequantized."""
    kernels = [*kernels, *[Kernel(1, 1, 1)] * empty_layers]
    graph = helper.make_graph([], "kernels", [], [])
    constants = {"scale": np.float32(0.1), "unsigned": np.uint8(0), "signed": np.int8(0)}
    graph.initializer.extend(numpy_helper.from_array(np.array(v), k) for k, v in constants.items())
    for number, kernel in enumerate(kernels):
        # The runtime names a node that it has rewritten after the node or after its output.
        x, weight, output = f"in{number}", f"weight{number}", f"layer:{number}:"
        if in_standard_form and kernel.int8:
            graph.node.extend(_dequantizing(kernel, x, weight, output))
            kind = onnx.TensorProto.FLOAT
        else:
            graph.node.append(_node(kernel, x, weight, output))
            kind = helper.np_dtype_to_tensor_dtype(np.dtype(_input_type(kernel)))
        graph.input.append(helper.make_tensor_value_info(x, kind, kernel.input_shape))
        graph.output.append(helper.make_tensor_value_info(output, kind, None))
        weights = np.ones(kernel.weight_shape, np.int8 if kernel.int8 else np.float32)
        graph.initializer.append(numpy_helper.from_array(weights, weight))
    operators = [helper.make_opsetid("", 18), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=operators, ir_version=9)


def _dequantizing(kernel: Kernel, x: str, weight: str, output: str) -> list[onnx.NodeProto]:
    return [
        helper.make_node("QuantizeLinear", [x, "scale", "unsigned"], [f"{x}_int8"]),
        helper.make_node("DequantizeLinear", [f"{x}_int8", "scale", "unsigned"], [f"{x}_float"]),
        helper.make_node("DequantizeLinear", [weight, "scale", "signed"], [f"{weight}_float"]),
        _node(replace(kernel, int8=False), f"{x}_float", f"{weight}_float", output),
    ]


def _input_type(kernel: Kernel) -> type:
    """Convolutions are quantized statically, and linear layers dynamically."""
    return np.uint8 if kernel.int8 and kernel.form else np.float32


def _node(kernel: Kernel, x: str, weight: str, output: str) -> onnx.NodeProto:
    operator, inputs = "MatMul", [x, weight]
    attributes: dict[str, Any] = {}
    if form := kernel.form:
        operator = "ConvTranspose" if form.transposed else "Conv"
        attributes = {"strides": form.stride, "pads": form.padding * 2}
        attributes |= {"dilations": form.dilation, "group": form.groups}
    if kernel.int8 and form:
        operator = "QLinearConv"
        inputs = [x, "scale", "unsigned", weight, "scale", "signed", "scale", "unsigned"]
    elif kernel.int8:
        operator, inputs = "DynamicQuantizeMatMul", [x, weight, "scale", "signed"]
        attributes = {"domain": "com.microsoft"}
    return helper.make_node(operator, inputs, [output], output, **attributes)
