"""Padding a CNN's channels with zeros, to the widths that ONNX Runtime's fast int8 kernels need.

At any other width a convolution falls back to a general kernel, which is several times as slow.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from secateurs._graph.onnx.protos import attributes_of, replace_all
from secateurs._runtimes.onnxruntime.quantize.graph import add_constant, users_of
from secateurs._runtimes.onnxruntime.quantize.ranges import Ranges

_DEPTHWISE_STEP, _DENSE_STEP = 16, 4  # of the input channels
_CHANNELWISE = {
    *("Relu", "LeakyRelu", "Clip", "Sigmoid", "HardSigmoid", "Add", "Mul"),
    *("MaxPool", "AveragePool", "GlobalAveragePool"),
}


@dataclass
class _Channels:
    """Tensors that must all have the same width, and the convolutions around them."""

    tensors: list[str]
    makers: list[NodeProto] = field(default_factory=list)
    readers: list[NodeProto] = field(default_factory=list)
    depthwise: list[NodeProto] = field(default_factory=list)
    is_closed: bool = True  # Nothing else depends on the width.


def pad_channels(graph: GraphProto, static: set[str], ranges: Ranges) -> None:
    """Widen the inputs of these nodes where that is exact. `ranges` gets any new tensors."""
    stored = {each.name: each for each in graph.initializer}
    for channels in [*_channel_groups(graph, static, stored)]:
        if channels.is_closed:
            step = _DEPTHWISE_STEP if channels.depthwise else _DENSE_STEP
            _widen(graph, channels, -stored[channels.makers[0].input[1]].dims[0] % step, stored)
    _pad_narrow_inputs(graph, static, ranges, stored)


def _pad_narrow_inputs(
    graph: GraphProto, static: set[str], ranges: Ranges, stored: dict[str, TensorProto]
) -> None:
    """A stem reads three colours, for which even a Pad in every call is worth its time."""
    nodes: list[NodeProto] = []
    for node in graph.node:
        if node.name in static and _groups(node, stored) == 1 and node.input[0] in ranges:
            _, width, *kernel = stored[node.input[1]].dims
            if width == _DENSE_STEP - 1:
                name, ends = f"{node.name}_padded", np.zeros((2, len(kernel) + 2), np.int64)
                ends[1, 1] = 1
                pads = add_constant(graph, f"{name}_by", ends.flatten())
                nodes.append(helper.make_node("Pad", [node.input[0], pads], [name], name))
                # The quantizer skips a tensor whose type is not declared.
                declared = helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
                graph.value_info.append(declared)
                ranges[name], node.input[0] = ranges[node.input[0]], name
                _pad_operand(graph, node, 1, 1, 1, stored)
        nodes.append(node)
    replace_all(graph.node, nodes)


def _groups(node: NodeProto, stored: dict[str, TensorProto]) -> int:
    """Return 0 unless it is a convolution with stored weights."""
    is_plain = node.op_type == "Conv" and stored.keys() >= {*node.input[1:]}
    return attributes_of(node).get("group", 1) if is_plain else 0


def _channel_groups(
    graph: GraphProto, static: set[str], stored: dict[str, TensorProto]
) -> Iterator[_Channels]:
    makers, users = {name: node for node in graph.node for name in node.output}, users_of(graph)
    outputs, seen = {each.name for each in graph.output}, set[str]()

    def operands(node: NodeProto) -> list[str]:
        """Return the inputs that have the output's channels, if the node keeps them apart."""
        if (groups := _groups(node, stored)) > 1:
            return node.input[:1] * (stored[node.input[1]].dims[:2] == [groups, 1])
        scalars = {x for x in node.input if x in stored and np.prod(stored[x].dims) == 1}
        return [x for x in node.input if x and x not in scalars] * (node.op_type in _CHANNELWISE)

    def grown(first: str) -> _Channels:
        found = _Channels([first])
        for name in found.tensors:
            linked = operands(maker := makers.get(name, NodeProto()))
            if _groups(maker, stored) == 1:
                found.makers.append(maker)
            elif linked and maker.op_type == "Conv":
                found.depthwise.append(maker)
            elif not linked:
                found.is_closed = False
            for node in users[name]:
                if _groups(node, stored) == 1:
                    found.readers.append(node)
                elif name in operands(node) and len(node.output) == 1:
                    linked.append(node.output[0])
                else:
                    found.is_closed = False
            found.tensors += [each for each in dict.fromkeys(linked) if each not in found.tensors]
        # A single channel may be broadcast over the others.
        widths = {stored[each.input[1]].dims[0] for each in found.makers}
        found.is_closed &= len(widths) == 1 and outputs.isdisjoint(found.tensors)
        return found

    for node in graph.node:
        if node.name in static and _groups(node, stored) and node.input[0] not in seen:
            seen.update((channels := grown(node.input[0])).tensors)
            yield channels


def _widen(
    graph: GraphProto, channels: _Channels, extra: int, stored: dict[str, TensorProto]
) -> None:
    if not extra:
        return
    for node in (*channels.makers, *channels.depthwise):
        for place in range(1, len(node.input)):
            _pad_operand(graph, node, place, 0, extra, stored)
    for node in channels.depthwise:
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
