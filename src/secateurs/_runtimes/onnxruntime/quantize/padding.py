"""Padding a CNN's channels with zeros, to the widths that ONNX Runtime's fast int8 kernels need.

At any other width a convolution falls back to a general kernel, which is several times as slow.
"""

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from secateurs._graph.onnx.protos import attributes_of
from secateurs._runtimes.onnxruntime.quantize.graph import ConstantWriter, add_constant
from secateurs._runtimes.onnxruntime.quantize.patterns import ChannelGroup, channel_groups
from secateurs._runtimes.onnxruntime.quantize.ranges import Ranges

_DEPTHWISE_STEP, _DENSE_STEP = 16, 4  # of the input channels
_CHANNELWISE = {
    *("Relu", "LeakyRelu", "Clip", "Sigmoid", "HardSigmoid", "Add", "Mul"),
    *("MaxPool", "AveragePool", "GlobalAveragePool"),
}


def pad_channels(graph: GraphProto, static: set[str], ranges: Ranges) -> None:
    """Widen the inputs of these nodes where that is exact. `ranges` gets any new tensors."""
    stored = {each.name: each for each in graph.initializer}

    def carried(node: NodeProto) -> list[str]:
        """Return the inputs that have the output's channels, if the node keeps them apart."""
        if (groups := _groups(node, stored)) > 1:
            return node.input[:1] * (stored[node.input[1]].dims[:2] == [groups, 1])
        if node.op_type not in _CHANNELWISE or len(node.output) > 1:
            return []
        scalars = {x for x in node.input if x in stored and np.prod(stored[x].dims) == 1}
        return [x for x in node.input if x and x not in scalars]

    inputs = [node.input[0] for node in graph.node if node.name in static and _groups(node, stored)]
    for channels in [*channel_groups(graph, inputs, carried)]:
        if all(_groups(node, stored) == 1 for node in (*channels.makers, *channels.readers)):
            _widen(graph, channels, stored)
    _pad_narrow_inputs(graph, static, ranges, stored)


def _pad_narrow_inputs(
    graph: GraphProto, static: set[str], ranges: Ranges, stored: dict[str, TensorProto]
) -> None:
    """A stem reads three colours, for which even a Pad in every call is worth its time."""
    write = ConstantWriter(graph, "padded_input")
    for node in write.rewriting():
        if node.name in static and _groups(node, stored) == 1 and node.input[0] in ranges:
            _, width, *kernel = stored[node.input[1]].dims
            if width == _DENSE_STEP - 1:
                ends = np.zeros((2, len(kernel) + 2), np.int64)
                ends[1, 1] = 1
                name = write("Pad", node.input[0], ends.flatten())
                # The quantizer skips a tensor whose type is not declared.
                declared = helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
                graph.value_info.append(declared)
                ranges[name], node.input[0] = ranges[node.input[0]], name
                _pad_operand(graph, node, 1, 1, 1, stored)


def _groups(node: NodeProto, stored: dict[str, TensorProto]) -> int:
    """Return 0 unless it is a convolution with stored weights."""
    is_plain = node.op_type == "Conv" and stored.keys() >= {*node.input[1:]}
    return attributes_of(node).get("group", 1) if is_plain else 0


def _widen(graph: GraphProto, channels: ChannelGroup, stored: dict[str, TensorProto]) -> None:
    depthwise = [node for node in channels.carriers if node.op_type == "Conv"]
    widths = {stored[node.input[1]].dims[0] for node in channels.makers}
    extra = -max(widths) % (_DEPTHWISE_STEP if depthwise else _DENSE_STEP)
    if len(widths) > 1 or not extra:  # A single channel may be broadcast over the others.
        return
    for node in (*channels.makers, *depthwise):
        for place in range(1, len(node.input)):
            _pad_operand(graph, node, place, 0, extra, stored)
    for node in depthwise:
        next(each for each in node.attribute if each.name == "group").i += extra
    for node in channels.readers:
        _pad_operand(graph, node, 1, 1, extra, stored)


def _pad_operand(
    graph: GraphProto,
    node: NodeProto,
    place: int,
    axis: int,
    extra: int,
    stored: dict[str, TensorProto],
) -> None:
    """The result gets a new name, since another node may read the old one."""
    values = numpy_helper.to_array(stored[node.input[place]])
    values = np.pad(values, [(0, extra * (each == axis)) for each in range(values.ndim)])
    node.input[place] = add_constant(graph, f"{node.name}_padded_{place}_{axis}", values)
    stored[node.input[place]] = graph.initializer[-1]
