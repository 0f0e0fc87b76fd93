"""Evening out the ranges of a CNN's channels, without changing what it computes.

Static int8 gives a whole tensor one range. The channels' ranges differ, around depthwise
convolutions a hundredfold, so the small ones would be lost. Each channel is divided by a scale in
the convolutions that make it, and multiplied by it in those that read it (Nagel et al., 2019).
"""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from secateurs._runtimes.onnxruntime.quantize.channels import ChannelGroup, channel_groups
from secateurs._runtimes.onnxruntime.quantize.editing import (
    add_constant,
    array_of,
    operands,
    scalar,
    stored_shape,
)
from secateurs._runtimes.onnxruntime.quantize.gates import (
    GATES,
    Limits,
    gate_range,
    own_gate,
    scale_for_gate,
)
from secateurs._runtimes.onnxruntime.quantize.layers import FileLayer

_KEEP_SCALES = {"Relu", "LeakyRelu", "MaxPool", "AveragePool", "GlobalAveragePool"}
_INTO_DENSE_LAYERS = 0.4  # the power of the scales, since such a layer's weights share one step
_LEAST_SCALE = 8  # 255ths. A channel that was quiet on the examples may not be on others.


def _is_depthwise(layer: FileLayer) -> bool:
    return layer.weight.is_convolution and layer.weight.values.shape[1] == 1 < layer.weight.rows[0]


def _convolutions(layers: list[FileLayer]) -> dict[ir.Node, FileLayer]:
    """Return those that do not share their weight, by their node."""
    own = (each for each in layers if each.weight.is_convolution and len(each.weight.nodes) == 1)
    return {each.weight.nodes[0]: each for each in own}


def _carried(node: ir.Node) -> list[ir.Value]:
    """Return the inputs whose scales the node's output has too."""
    if node.op_type == "Mul" and len(ungated := [x for x in node.inputs if not _is_gate(x)]) == 1:
        return ungated
    return (
        [*node.inputs] if node.op_type == "Add" else [*node.inputs[: node.op_type in _KEEP_SCALES]]
    )


def _is_gate(value: ir.Value) -> bool:
    """A hard sigmoid may also be written as a clipped sum that is then scaled."""
    scaled, factor = operands(value, "Mul") or (None, None)
    is_written_out = operands(scaled, "Clip") and scalar(factor)
    return bool(is_written_out or any(operands(value, each) for each in GATES))


def find_groups(layers: list[FileLayer]) -> list[ChannelGroup]:
    """Return the groups whose scales convolutions can both apply and undo."""
    convolutions = _convolutions(layers)

    def can_be_scaled(group: ChannelGroup) -> bool:
        others = {node.op_type for node in group.readers if node not in convolutions}
        return (
            all(x in convolutions and all(map(stored_shape, x.inputs[1:])) for x in group.makers)
            and len({len(convolutions[node].weight.values) for node in group.makers}) == 1
            and any(node in convolutions for node in group.readers)
            and others <= {*GATES, "Shape"}
        )

    return [*filter(can_be_scaled, channel_groups([x.outputs[0] for x in convolutions], _carried))]


def equalize(
    layers: list[FileLayer],
    groups: list[ChannelGroup],
    extremes: Mapping[str, np.ndarray],
    costly_gates: Collection[str],
) -> tuple[list[FileLayer], Limits]:
    """Change the graph. Return its new layers, and new limits for the tensors around gates.

    `extremes` holds each channel's least and greatest value, as (2, examples, channels).
    """
    scaled, limits = {each: each for each in layers}, Limits()
    convolutions = _convolutions(layers)
    ends = {x: _ends(extremes[x.name], x) for group in groups for x in group.tensors}
    whole = sum(_noise(convolutions[x], ends).sum() for group in groups for x in group.makers)
    for group in groups:
        makers = [convolutions[node] for node in group.makers]
        readers = [convolutions[node] for node in group.readers if node.op_type == "Conv"]
        sizes = torch.stack([ends[each].abs().amax(0) for each in group.tensors])
        scales = (sizes / sizes.amax(1, keepdim=True).clamp_min(1e-30)).amax(0)
        scales **= 1 if all(map(_is_depthwise, readers)) else _INTO_DENSE_LAYERS
        # A gate's Mul holds these in 8 bits, so they must be exact there.
        scales = (scales * 255).ceil().clamp(_LEAST_SCALE, 255) / 255
        gates = [node for node in group.readers if node.op_type in GATES]
        saved = sum(_noise(each, ends) @ (1 - scales.square()) for each in makers)
        # The further node must save a greater share of the loss than it adds to the activations.
        added = sum(map(_output_size, makers)) / max(sum(map(_output_size, layers)), 1)
        if any(x.op_type in costly_gates for x in gates) and saved <= added * whole:
            continue
        for layer in makers:
            scaled[layer] = _with_outputs_divided(scaled[layer], scales)
        for layer in readers:
            scaled[layer] = _with_inputs_divided(scaled[layer], scales)
        for gate in gates:  # which need the true values
            limits[gate.inputs[0].name] = (ends[gate.inputs[0]][0] / scales).min().item(), np.inf
            scale_for_gate(gate, scales.numpy(), makers[0].weight.values.ndim - 2)
            limits[gate.inputs[0].name] = gate_range(gate)
    for weight in (new.weight for old, new in scaled.items() if new is not old):
        weight.nodes[0].inputs[1].const_value = ir.Tensor(weight.values.numpy())
    return [*scaled.values()], limits


def _output_size(layer: FileLayer) -> float:
    return layer.macs / layer.weight.matrix.shape[2]


def _ends(extremes: np.ndarray, value: ir.Value) -> Tensor:
    """Return (2, channels). Below a ReLU's or a gate's threshold, no value matters."""
    lows, highs = torch.from_numpy(extremes)
    floor = 0 if all(node.op_type == "Relu" for node in value.consumers()) else -np.inf
    if gate := own_gate(value):
        floor = 1.02 * gate_range(gate)[0]
    return torch.stack([lows.amin(0).clamp(min=floor), highs.amax(0).clamp(min=0)])


def _noise(layer: FileLayer, ends: Mapping[ir.Value, Tensor]) -> Tensor:
    """Return each channel's loss from rounding the layer's output, up to a common factor."""
    lows, highs = ends[layer.weight.nodes[0].outputs[0]]
    return layer.output_importance.flatten() * (highs.max() - lows.min()).square()


def _with_outputs_divided(layer: FileLayer, scales: Tensor) -> FileLayer:
    weight, node = layer.weight, layer.weight.nodes[0]
    if len(node.inputs) > 2:
        bias = array_of(node.inputs[2]) / scales.numpy()
        node.replace_input_with(2, add_constant(node.graph, f"{node.name}_scaled_bias", bias))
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
