"""Evening out the ranges of a CNN's channels, without changing what it computes.

Static int8 gives a whole tensor one range. The channels' ranges differ, around depthwise
convolutions a hundredfold, so the small ones would be lost. Each channel is divided by a scale in
the convolutions that make it, and multiplied by it in those that read it (Nagel et al., 2019).
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from onnx import GraphProto, NodeProto, numpy_helper
from torch import Tensor

from secateurs._graph.onnx.protos import replace_all
from secateurs._runtimes.onnxruntime.quantize.gates import gate_range, scaled_for_gate
from secateurs._runtimes.onnxruntime.quantize.graph import add_constant, users_of
from secateurs._runtimes.onnxruntime.quantize.layers import FileLayer
from secateurs._runtimes.onnxruntime.quantize.patterns import ChannelGroup, channel_groups

_KEEP_SCALES = {"Relu", "LeakyRelu", "MaxPool", "AveragePool", "GlobalAveragePool"}
_INTO_DENSE_LAYERS = 0.4  # the power of the scales, since such a layer's weights share one step
_LEAST_SCALE = 8  # 255ths. A channel that was quiet on the examples may not be on others.


def _is_depthwise(layer: FileLayer) -> bool:
    return layer.weight.is_convolution and layer.weight.values.shape[1] == 1 < layer.weight.rows[0]


def _convolutions(layers: list[FileLayer]) -> dict[str, FileLayer]:
    """Return those that do not share their weight, by the name of their node."""
    own = (each for each in layers if each.weight.is_convolution and len(each.weight.nodes) == 1)
    return {each.weight.nodes[0].name: each for each in own}


def find_groups(graph: GraphProto, layers: list[FileLayer]) -> list[ChannelGroup]:
    """Return the groups whose scales convolutions can both apply and undo."""
    convolutions, stored = _convolutions(layers), {each.name for each in graph.initializer}
    gates = {node.output[0] for node in graph.node if node.op_type == "HardSigmoid"}

    def carried(node: NodeProto) -> list[str]:
        """Return the inputs whose scales the node's output has too."""
        if node.op_type == "Mul" and len(others := [x for x in node.input if x not in gates]) == 1:
            return others
        return [*node.input] if node.op_type in (*_KEEP_SCALES, "Add") else []

    def can_be_scaled(group: ChannelGroup) -> bool:
        others = {node.op_type for node in group.readers if node.name not in convolutions}
        return (
            all(x.name in convolutions and stored >= {*x.input[1:]} for x in group.makers)
            and len({len(convolutions[node.name].weight.values) for node in group.makers}) == 1
            and any(node.name in convolutions for node in group.readers)
            and others <= {"HardSigmoid", "Shape"}
        )

    outputs = [layer.weight.nodes[0].output[0] for layer in convolutions.values()]
    return [*filter(can_be_scaled, channel_groups(graph, outputs, carried))]


def equalize(
    graph: GraphProto,
    layers: list[FileLayer],
    groups: list[ChannelGroup],
    extremes: Mapping[str, np.ndarray],
) -> tuple[list[FileLayer], dict[str, float]]:
    """Change the graph. Return its new layers, and the least value that matters in some tensors.

    `extremes` holds each channel's least and greatest value, as (2, examples, channels).
    """
    scaled, floors = {each: each for each in layers}, {}
    before: dict[str, NodeProto] = {}  # by the name of a gate, the Mul that precedes it
    users, convolutions = users_of(graph), _convolutions(layers)
    for group in groups:
        makers = [convolutions[node.name] for node in group.makers]
        readers = [convolutions[node.name] for node in group.readers if node.op_type == "Conv"]
        ends = {name: _ends(extremes[name], users[name]) for name in group.tensors}
        sizes = torch.stack([each.abs().amax(0) for each in ends.values()])
        scales = (sizes / sizes.amax(1, keepdim=True).clamp_min(1e-30)).amax(0)
        scales **= 1 if all(map(_is_depthwise, readers)) else _INTO_DENSE_LAYERS
        # A gate's Mul holds these in 8 bits, so they must be exact there.
        scales = (scales * 255).ceil().clamp(_LEAST_SCALE, 255) / 255
        for layer in makers:
            scaled[layer] = _with_outputs_divided(graph, scaled[layer], scales)
        for layer in readers:
            scaled[layer] = _with_inputs_divided(scaled[layer], scales)
        # A hard sigmoid needs the true values.
        for gate in (node for node in group.readers if node.op_type == "HardSigmoid"):
            floors[gate.input[0]] = (ends[gate.input[0]][0] / scales).min().item()
            axes = makers[0].weight.values.ndim - 2
            before[gate.name] = scaled_for_gate(graph, gate, scales.numpy(), axes)
    stored = {each.name: each for each in graph.initializer}
    for weight in (new.weight for old, new in scaled.items() if new is not old):
        stored[weight.name].CopyFrom(numpy_helper.from_array(weight.values.numpy(), weight.name))
    replace_all(graph.node, [x for node in graph.node for x in (before.get(node.name), node) if x])
    return [*scaled.values()], floors


def _ends(extremes: np.ndarray, users: list[NodeProto]) -> Tensor:
    """Return (2, channels). Below a ReLU's or a hard-swish's threshold, no value matters."""
    lows, highs = torch.from_numpy(extremes)
    gates = [node for node in users if node.op_type == "HardSigmoid"]
    floor = 0 if all(node.op_type == "Relu" for node in users) else -np.inf
    if len(gates) == 1 and len(users) == 2 and any(gates[0].output[0] in x.input for x in users):
        floor = 1.02 * gate_range(gates[0])[0]
    return torch.stack([lows.amin(0).clamp(min=floor), highs.amax(0).clamp(min=0)])


def _with_outputs_divided(graph: GraphProto, layer: FileLayer, scales: Tensor) -> FileLayer:
    weight, node = layer.weight, layer.weight.nodes[0]
    if len(node.input) > 2:
        bias = next(each for each in graph.initializer if each.name == node.input[2])
        values = numpy_helper.to_array(bias) / scales.numpy()
        node.input[2] = add_constant(graph, f"{node.name}_scaled_bias", values)
    weight = replace(
        weight, values=weight.values / scales.view(-1, *[1] * (weight.values.ndim - 1))
    )
    gains = None if layer.gains is None else layer.gains / scales.view(weight.rows)
    return replace(layer, weight=weight, gains=gains)


def _with_inputs_divided(layer: FileLayer, scales: Tensor) -> FileLayer:
    weight = layer.weight
    by_column = scales.view(weight.rows[0], -1).repeat(1, weight.kernel_size)
    values = torch.from_numpy(weight.shaped(weight.matrix * by_column[:, None]))
    return replace(layer, weight=replace(weight, values=values), input_scales=by_column)
