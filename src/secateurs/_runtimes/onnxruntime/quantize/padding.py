"""Padding a CNN's channels with zeros, to the widths that ONNX Runtime's fast int8 kernels need.

At any other width a convolution falls back to a general kernel, which is several times as slow.
"""

import numpy as np
import onnx_ir as ir

from secateurs._runtimes.onnxruntime.quantize.channels import ChannelGroup, channel_groups
from secateurs._runtimes.onnxruntime.quantize.editing import (
    GraphWriter,
    array_of,
    scalar,
    stored_shape,
)
from secateurs._runtimes.onnxruntime.quantize.ranges import Ranges

_DEPTHWISE_STEP, _DENSE_STEP = 16, 4  # of the input channels
_CHANNELWISE = {
    *("Relu", "LeakyRelu", "Clip", "Sigmoid", "HardSigmoid", "Add", "Mul"),
    *("MaxPool", "AveragePool", "GlobalAveragePool"),
}


def pad_channels(graph: ir.Graph, static: set[str], ranges: Ranges) -> None:
    """Widen the inputs of these nodes where that is exact. `ranges` gets any new tensors."""
    write = GraphWriter(graph, "padded")
    convolutions = [node for node in graph if node.name in static and _groups(node)]
    for channels in [*channel_groups([node.inputs[0] for node in convolutions], _carried)]:
        if all(_groups(node) == 1 for node in (*channels.makers, *channels.readers)):
            _widen(write, channels)
    # A stem reads three colours, for which even a Pad in every call is worth its time.
    for node in convolutions:
        x, (_, width, *kernel) = node.inputs[0], stored_shape(node.inputs[1])
        if _groups(node) == 1 and x.name in ranges and width == _DENSE_STEP - 1:
            ends = np.zeros((2, len(kernel) + 2), np.int64)
            ends[1, 1] = 1
            node.replace_input_with(0, padded := write("Pad", x, ends.flatten()))
            ranges[padded.name] = ranges[x.name]
            _pad_operand(write, node, 1, 1, 1)


def _carried(node: ir.Node) -> list[ir.Value]:
    """Return the inputs that have the output's channels, if the node keeps them apart."""
    if (groups := _groups(node)) > 1:
        return [node.inputs[0]] * (stored_shape(node.inputs[1])[:2] == (groups, 1))
    is_channelwise = node.op_type in _CHANNELWISE and len(node.outputs) == 1
    return [x for x in node.inputs if is_channelwise and x and scalar(x) is None]


def _groups(node: ir.Node) -> int:
    """Return 0 unless it is a convolution with stored weights."""
    is_plain = node.op_type == "Conv" and all(map(stored_shape, node.inputs[1:]))
    return node.attributes.get_int("group", 1) if is_plain else 0


def _widen(write: GraphWriter, channels: ChannelGroup) -> None:
    depthwise = [node for node in channels.carriers if node.op_type == "Conv"]
    widths = {stored_shape(node.inputs[1])[0] for node in channels.makers}
    extra = -max(widths) % (_DEPTHWISE_STEP if depthwise else _DENSE_STEP)
    if len(widths) > 1 or not extra:  # A single channel may be broadcast over the others.
        return
    for node in (*channels.makers, *depthwise):
        for place in range(1, len(node.inputs)):
            _pad_operand(write, node, place, 0, extra)
    for node in depthwise:
        node.attributes["group"] = ir.AttrInt64("group", _groups(node) + extra)
    for node in channels.readers:
        _pad_operand(write, node, 1, 1, extra)


def _pad_operand(write: GraphWriter, node: ir.Node, place: int, axis: int, extra: int) -> None:
    """The result is a new constant, since another node may read the old one."""
    values = array_of(node.inputs[place])
    values = np.pad(values, [(0, extra * (each == axis)) for each in range(values.ndim)])
    node.replace_input_with(place, write.constant(values))
