"""Finding patterns in an ONNX graph: chains of nodes, and tensors that share their channels."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
from onnx import GraphProto, NodeProto, numpy_helper

from secateurs._graph.onnx.protos import inputs_of
from secateurs._runtimes.onnxruntime.quantize.graph import users_of


class Patterns:
    """Looks backwards from a tensor, in order to match the nodes that compute it."""

    def __init__(self, graph: GraphProto) -> None:
        self.producers = {name: node for node in graph.node for name in node.output}
        self.constants = {each.name: each for each in graph.initializer}
        self.readers = Counter(name for node in graph.node for name in inputs_of(node))
        self.readers.update(each.name for each in graph.output)

    def inputs(self, name: str, op_type: str) -> list[str]:
        """Return the inputs of the node that produces a tensor, if the node is of that type."""
        producer = self.producers.get(name)
        return list(producer.input) if producer and producer.op_type == op_type else []

    def array(self, name: str) -> np.ndarray:
        return numpy_helper.to_array(self.constants[name])

    def scalar(self, name: str) -> float | None:
        tensor = self.constants.get(name)
        if tensor is None or any(length != 1 for length in tensor.dims):
            return None
        return float(self.array(name).item())


@dataclass
class ChannelGroup:
    """Tensors whose channels can only be changed together, and the nodes around them."""

    tensors: list[str]
    carriers: list[NodeProto] = field(default_factory=list)  # from one of the tensors to another
    makers: list[NodeProto] = field(default_factory=list)  # of the other tensors
    readers: list[NodeProto] = field(default_factory=list)  # that are not carriers


def channel_groups(
    graph: GraphProto, starts: Iterable[str], carried: Callable[[NodeProto], list[str]]
) -> Iterator[ChannelGroup]:
    """Yield the groups of these tensors, except those with an input, output or constant.

    `carried` returns the inputs of a node whose channels its output has too.
    """
    makers, users = {name: node for node in graph.node for name in node.output}, users_of(graph)
    inner, seen = makers.keys() - {each.name for each in graph.output}, set[str]()
    for start in (each for each in starts if each not in seen):
        group = ChannelGroup([start])
        for name in group.tensors:
            linked = carried(maker := makers.get(name, NodeProto()))
            (group.carriers if linked else group.makers).append(maker)
            for node in users[name]:
                if name in carried(node):
                    linked.append(node.output[0])
                else:
                    group.readers.append(node)
            group.tensors += [each for each in dict.fromkeys(linked) if each not in group.tensors]
        seen.update(group.tensors)
        if inner.issuperset(group.tensors):
            yield group
