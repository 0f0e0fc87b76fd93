"""8-bit weights, and activations with fixed ranges, which ONNX Runtime's quantizer writes."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import onnx
import onnx_ir as ir
import torch
from onnx import helper, numpy_helper
from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantType
from onnxruntime.quantization.calibrate import TensorsData
from onnxruntime.quantization.quant_utils import add_infer_metadata
from torch import Tensor

from secateurs._fit.weight_types import WeightType
from secateurs._graph.onnx.protos import to_ir
from secateurs._runtimes.onnxruntime.on_device import overflows
from secateurs._runtimes.onnxruntime.quantize.control_flow import copy_for_subgraphs
from secateurs._runtimes.onnxruntime.quantize.dynamic import top_level
from secateurs._runtimes.onnxruntime.quantize.editing import GraphWriter, operands, tidy, values_of
from secateurs._runtimes.onnxruntime.quantize.gates import remove_gates, restore_gates
from secateurs._runtimes.onnxruntime.quantize.layers import FileLayer
from secateurs._runtimes.onnxruntime.quantize.padding import pad_channels
from secateurs._runtimes.onnxruntime.quantize.ranges import Ranges

_ACTIVATIONS = {"Relu", "Clip"}
# Operators that have 8-bit kernels or only move numbers, so that a run of layers stays in 8 bits.
_PASS_THROUGH = {
    *_ACTIVATIONS,
    *(
        "Add",
        "Mul",
        "Sigmoid",
        "HardSigmoid",
        "LeakyRelu",
        "Concat",
        "Split",
        "Slice",
        "Pad",
        "Resize",
    ),
    *("MaxPool", "AveragePool", "GlobalAveragePool", "Reshape", "Transpose"),
}


@cache
def products_overflow() -> bool:
    """Return whether this CPU needs 7-bit weights. Without VNNI, x86 adds products in 16 bits."""
    return overflows(overflow_probe())


def overflow_probe() -> bytes:
    """Return an ONNX file with one int8 product, which saturates on such a CPU."""
    x, y = (helper.make_empty_tensor_value_info(name) for name in "xy")
    x.type.tensor_type.elem_type = onnx.TensorProto.UINT8
    weight = numpy_helper.from_array(np.full((64, 64), 127, np.int8), "w")
    node = helper.make_node("MatMulInteger", ["x", "w"], ["y"])
    graph = helper.make_graph([node], "probe", [x], [y], [weight])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    return model.SerializeToString()


def rounded_weights(layer: FileLayer, bits: int, is_tied: bool) -> Tensor:
    """Round a weight to the quantizer's own grid, so that the quantizer keeps our rounding."""
    matrix, levels = layer.weight.matrix, range(-top_level(bits), top_level(bits) + 1)
    kind = WeightType(f"int{bits}", 8, tuple(levels), matrix.shape[2], is_fitted=False)
    # Errors that cancel in a product would not cancel in a row that is looked up.
    rounded = layer.nearest(kind) if is_tied else layer.rounded(kind)
    # The quantizer finds the step from each output's largest weight, so that one must not move.
    largest = matrix.abs().argmax(2, keepdim=True)
    return rounded.values().scatter_(2, largest, matrix.gather(2, largest))


def static_nodes(graph: ir.Graph, layers: set[str]) -> list[ir.Node]:
    """Return the layers and the nodes between them. Post-processing after them stays in float."""
    after, before, chosen = set[ir.Value](), set[ir.Value](), set(layers)
    direct = {value for node in graph if node.name in layers for value in node.outputs}
    for node in graph:
        if node.name in layers or (node.op_type in _PASS_THROUGH and after & {*node.inputs}):
            after.update(node.outputs)
    for node in reversed(graph):
        is_between = node.op_type in _PASS_THROUGH and after.intersection(node.outputs, before)
        if is_between or (node.op_type in _ACTIVATIONS and node.inputs[0] in direct):
            chosen.add(node.name)
        if node.name in chosen:
            before.update(node.inputs)
    return [node for node in graph if node.name in chosen]


def statically(
    model: ir.Model, nodes: Sequence[ir.Node], ranges: Ranges, bits: int, pads: bool = False
) -> ir.Model:
    """Quantize nodes with fixed ranges, unsigned because x86 runs signed ones in float."""
    # A node that computes integers, such as lengths, has no range.
    names, ranges = {node.name for node in nodes if node.outputs[0].name in ranges}, dict(ranges)
    copy_for_subgraphs(graph := model.graph, ranges)
    gates = remove_gates(graph, names, ranges)
    if pads:
        pad_channels(graph, names, ranges)
    model = with_qdq_nodes(model, names, ranges, bits, False, {"ForceQuantizeNoInputCheck": True})
    restore_gates(model.graph, gates)
    _skip_needless_rounding(model.graph, {node.name for node in graph} - names)
    _keep_in_float(model.graph, names)
    return tidy(model)


def with_qdq_nodes(
    model: ir.Model, names: set[str], ranges: Ranges, bits: int, is_signed: bool, options: dict
) -> ir.Model:
    """Round the inputs of the named nodes, and with unsigned activations their outputs too."""
    # The quantizer skips a tensor without a type. To infer those, it would save and load the model.
    for name, value in values_of(graph := tidy(model).graph).items():
        if name in ranges:
            value.dtype = ir.DataType.FLOAT
    add_infer_metadata(written := ir.to_proto(model))
    limits = {name: tuple(np.array(x, np.float32) for x in ends) for name, ends in ranges.items()}
    kinds = sorted({node.op_type for node in graph if node.name in names})
    quantizer = QDQQuantizer(
        written,
        per_channel=True,
        reduce_range=bits < 8,
        weight_qType=QuantType.QInt8,
        activation_qType=QuantType.QInt8 if is_signed else QuantType.QUInt8,
        tensors_range=TensorsData(CalibrationMethod.MinMax, limits),
        nodes_to_quantize=[node.name for node in graph if node.name in names],
        nodes_to_exclude=[],
        op_types_to_quantize=kinds,
        extra_options={
            "OpTypesToExcludeOutputQuantization": kinds if is_signed else ["MatMul"],
            **options,
        },
    )
    return to_ir(quantizer.quantize_model())


def _skip_needless_rounding(graph: ir.Graph, in_float: set[str]) -> None:
    """Let a float node read a float node's output, which the quantizer rounds for all or none."""
    for node in (each for each in graph if each.name in in_float):
        for place, value in enumerate(node.inputs):
            (codes, *_) = operands(value, "DequantizeLinear") or [None]
            (exact, *_) = operands(codes, "QuantizeLinear") or [None]
            if exact and (maker := exact.producer()) and maker.name in in_float:
                node.replace_input_with(place, exact)


def _keep_in_float(graph: ir.Graph, quantized: set[str]) -> None:
    """Put a copy before each float convolution that reads an 8-bit tensor.

    Without it the runtime quantizes that layer as it opens the file, with one step for all outputs.
    """
    write = GraphWriter(graph, "float_input")
    for node in [each for each in graph if each.op_type in ("Conv", "ConvTranspose")]:
        if node.name not in quantized and operands(node.inputs[0], "DequantizeLinear"):
            node.replace_input_with(0, write("Sum", node.inputs[0]))


def rounding_loss(layer: FileLayer, ranges: Ranges, bits: int) -> float:
    """Predict the loss from rounding a layer's weights, inputs and outputs, as uniform noise."""

    def noise(name: str) -> float:
        low, high = ranges.get(name, (0, 0))
        return ((high - low) / 255) ** 2 / 12

    matrix, node, energy = layer.weight.matrix, layer.weight.nodes[0], layer.input_energy
    steps = matrix.abs().amax(2, keepdim=True) / top_level(bits)
    by_output = steps.square() / 12 * energy.sum(1).view(-1, 1, 1)
    # A channel that is smaller than the step is lost, but no more than that.
    by_output += matrix.square() @ torch.clamp(energy, max=noise(node.inputs[0].name))[:, :, None]
    by_output += noise(node.outputs[0].name) if layer.weight.is_convolution else 0
    return (by_output[:, :, 0] * layer.output_importance).sum().item()
