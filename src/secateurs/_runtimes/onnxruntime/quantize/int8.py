"""8-bit weights and activations, written by ONNX Runtime's quantizer."""

from functools import cache

import numpy as np
import onnx
import torch
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper
from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantType, quantize_dynamic
from onnxruntime.quantization.calibrate import TensorsData
from torch import Tensor

from secateurs._data.scratch import Scratch
from secateurs._fit.weight_types import WeightType
from secateurs._graph.onnx.protos import rename_values
from secateurs._runtimes.onnxruntime.on_device import overflows
from secateurs._runtimes.onnxruntime.quantize.control_flow import copy_for_subgraphs
from secateurs._runtimes.onnxruntime.quantize.gates import remove_gates, restore_gates
from secateurs._runtimes.onnxruntime.quantize.graph import shift_outputs
from secateurs._runtimes.onnxruntime.quantize.large_files import is_large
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


def _top_level(bits: int) -> int:
    """Return the level that the quantizer gives each output's largest weight."""
    return 127 if bits == 8 else 64


def rounded_weights(layer: FileLayer, bits: int, is_tied: bool) -> Tensor:
    """Round a weight to the quantizer's own grid, so that the quantizer keeps our rounding."""
    matrix, levels = layer.weight.matrix, range(-_top_level(bits), _top_level(bits) + 1)
    kind = WeightType(f"int{bits}", 8, tuple(levels), matrix.shape[2], is_fitted=False)
    # Errors that cancel in a product would not cancel in a row that is looked up.
    rounded = layer.nearest(kind) if is_tied else layer.rounded(kind)
    # The quantizer finds the step from each output's largest weight, so that one must not move.
    largest = matrix.abs().argmax(2, keepdim=True)
    return rounded.values().scatter_(2, largest, matrix.gather(2, largest))


def set_weights(graph: GraphProto, layer: FileLayer, rounded: Tensor | None) -> None:
    """Store a layer's weight, and correct its bias for the mean effect of any rounding."""
    matrix = layer.weight.matrix if rounded is None else rounded
    tensor = next(each for each in graph.initializer if each.name == layer.weight.name)
    tensor.CopyFrom(numpy_helper.from_array(layer.weight.shaped(matrix), tensor.name))
    for node in layer.weight.nodes if rounded is not None else ():
        shift_outputs(graph, node.name, layer.mean_effect(layer.weight.matrix - matrix))


def static_nodes(graph: GraphProto, layers: set[str]) -> list[NodeProto]:
    """Return the layers and the nodes between them. Post-processing after them stays in float."""
    after, before, chosen = set[str](), set[str](), set(layers)
    direct = {name for node in graph.node if node.name in layers for name in node.output}
    for node in graph.node:
        if node.name in layers or (
            node.op_type in _PASS_THROUGH and after.intersection(node.input)
        ):
            after.update(node.output)
    for node in reversed(graph.node):
        is_between = node.op_type in _PASS_THROUGH and after.intersection(node.output, before)
        if is_between or (node.op_type in _ACTIVATIONS and node.input[0] in direct):
            chosen.add(node.name)
        if node.name in chosen:
            before.update(node.input)
    return [node for node in graph.node if node.name in chosen]


def statically(
    model: ModelProto, nodes: list[NodeProto], ranges: Ranges, bits: int, pads: bool = False
) -> ModelProto:
    """Quantize nodes with fixed ranges, unsigned because x86 runs signed ones in float."""
    # A node that computes integers, such as lengths, has no range.
    names, ranges = {node.name for node in nodes if node.output[0] in ranges}, dict(ranges)
    copy_for_subgraphs(model.graph, ranges)
    gates = remove_gates(model.graph, names, ranges)
    if pads:
        pad_channels(model.graph, names, ranges)
    nodes = [node for node in model.graph.node if node.name in names]
    in_float = {node.name for node in model.graph.node} - names
    limits = {name: tuple(np.array(x, np.float32) for x in ends) for name, ends in ranges.items()}
    quantizer = QDQQuantizer(
        model,
        per_channel=True,
        reduce_range=bits < 8,
        weight_qType=QuantType.QInt8,
        activation_qType=QuantType.QUInt8,
        tensors_range=TensorsData(CalibrationMethod.MinMax, limits),
        nodes_to_quantize=[node.name for node in nodes],
        nodes_to_exclude=[],
        op_types_to_quantize=sorted({node.op_type for node in nodes}),
        extra_options={
            "ForceQuantizeNoInputCheck": True,
            "OpTypesToExcludeOutputQuantization": ["MatMul"],
        },
    )
    quantizer.quantize_model()
    restore_gates(quantizer.model.model.graph, gates)
    _skip_needless_rounding(quantizer.model.model.graph, in_float)
    _keep_in_float(quantizer.model.model.graph, names)
    quantizer.model.topological_sort()
    return quantizer.model.model


def _skip_needless_rounding(graph: GraphProto, in_float: set[str]) -> None:
    """Let a float node read a float node's output, which the quantizer rounds for all or none."""
    makers = {name: node for node in graph.node for name in node.output}
    for node in graph.node:
        for place, name in enumerate(node.input if node.name in in_float else ()):
            if name in makers and makers[name].op_type == "DequantizeLinear":
                packing = makers.get(makers[name].input[0])
                if packing and (maker := makers.get(packing.input[0])) and maker.name in in_float:
                    node.input[place] = packing.input[0]


def _keep_in_float(graph: GraphProto, quantized: set[str]) -> None:
    """Put a copy before each float convolution that reads an 8-bit tensor.

    Without it the runtime quantizes that layer as it opens the file, with one step for all outputs.
    """
    unpacked = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    for node in [each for each in graph.node if each.op_type in ("Conv", "ConvTranspose")]:
        if node.name not in quantized and node.input[0] in unpacked:
            name = f"{node.output[0]}_float_input"
            graph.node.append(helper.make_node("Sum", node.input[:1], [name], name))
            node.input[0] = name


def dynamically(model: ModelProto, layers: set[str], bits: int) -> ModelProto:
    """Quantize the named nodes, with activation ranges that are found in each call."""
    scratch = Scratch()
    taken = {name for node in model.graph.node for name in (node.name, *node.output)}
    quantize_dynamic(
        model,
        file := scratch.path / "dynamic.onnx",
        op_types_to_quantize=["MatMul", "LSTM"],
        per_channel=True,
        reduce_range=bits < 8,
        nodes_to_quantize=sorted(layers),
        use_external_data_format=is_large(model),
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT, "EnableSubgraph": True},
    )
    model = onnx.load(file)
    _rename_new(model.graph, taken)
    return model


def _rename_new(graph: GraphProto, old_names: set[str]) -> None:
    """Rename the dynamic quantizer's nodes and their outputs.

    The static quantizer gives a tensor's scale the same name, which would make a cycle in a graph
    where both read that tensor.
    """
    new = {name for node in graph.node for name in (node.name, *node.output)} - old_names - {""}
    renamed = {name: f"{name}_dynamic" for name in new}
    for node in graph.node:
        node.name = renamed.get(node.name, node.name)
    rename_values(graph, renamed)


def rounding_loss(layer: FileLayer, ranges: Ranges, bits: int) -> float:
    """Predict the loss from rounding a layer's weights, inputs and outputs, as uniform noise."""

    def noise(name: str) -> float:
        low, high = ranges.get(name, (0, 0))
        return ((high - low) / 255) ** 2 / 12

    matrix, node, energy = layer.weight.matrix, layer.weight.nodes[0], layer.input_energy
    steps = matrix.abs().amax(2, keepdim=True) / _top_level(bits)
    by_output = steps.square() / 12 * energy.sum(1).view(-1, 1, 1)
    # A channel that is smaller than the step is lost, but no more than that.
    by_output += matrix.square() @ torch.clamp(energy, max=noise(node.input[0]))[:, :, None]
    by_output += noise(node.output[0]) if layer.weight.is_convolution else 0
    return (by_output[:, :, 0] * layer.output_importance).sum().item()
