"""Finding the tensors of an ONNX graph that share their channels."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import onnx_ir as ir

from secateurs._runtimes.onnxruntime.quantize.editing import is_inner


@dataclass
class ChannelGroup:
    """Tensors whose channels can only be changed together, and the nodes around them."""

    tensors: list[ir.Value]
    carriers: list[ir.Node] = field(default_factory=list)  # from one of the tensors to another
    makers: list[ir.Node] = field(default_factory=list)  # of the other tensors
    readers: list[ir.Node] = field(default_factory=list)  # that are not carriers


def channel_groups(
    starts: Iterable[ir.Value], carried: Callable[[ir.Node], list[ir.Value]]
) -> Iterator[ChannelGroup]:
    """Yield the groups of these tensors, except those with an input, output or constant.

    `carried` returns the inputs of a node whose channels its output has too.
    """
    seen = set[ir.Value]()
    for start in (each for each in starts if each not in seen):
        group = ChannelGroup([start])
        for value in group.tensors:
            linked = carried(maker) if (maker := value.producer()) else []
            (group.carriers if linked else group.makers).append(maker)
            for node in value.consumers():
                if value in carried(node):
                    linked.append(node.outputs[0])
                else:
                    group.readers.append(node)
            group.tensors += [each for each in dict.fromkeys(linked) if each not in group.tensors]
        seen.update(group.tensors)
        if all(each.producer() and is_inner(each) for each in group.tensors):
            yield group
