"""Reading and editing the fields of ONNX's protocol buffers."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import onnx_ir
from onnx import GraphProto, ModelProto, NodeProto, helper


def replace_all(field: Any, items: list[Any]) -> None:
    items = [copy.deepcopy(each) for each in items]
    del field[:]
    field.extend(items)


def to_ir(model: ModelProto) -> onnx_ir.Model:
    """The model is used up. onnx_ir has no maps, so values of that type lose it."""
    for value in (*model.graph.output, *model.graph.value_info):
        if "map_type" in str(value.type):
            value.ClearField("type")
    return onnx_ir.from_proto(model)


def edited(model: ModelProto, edit: Callable[[onnx_ir.Model], object]) -> ModelProto:
    """Edit the model, which is used up, in onnx_ir."""
    outputs = enumerate(model.graph.output)
    maps = {n: copy.copy(x.type) for n, x in outputs if "map_type" in str(x.type)}
    edit(editable := to_ir(model))
    model = onnx_ir.to_proto(editable)
    for place, kind in maps.items():
        model.graph.output[place].type.CopyFrom(kind)
    return model


def attributes_of(node: NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def subgraphs(*nodes: NodeProto) -> Iterator[GraphProto]:
    """Yield the bodies of these nodes, such as an If's branches, and all those inside them."""
    for graph in (each.g for node in nodes for each in node.attribute if each.HasField("g")):
        yield graph
        yield from subgraphs(*graph.node)


def all_nodes(graph: GraphProto) -> list[NodeProto]:
    return [node for each in (graph, *subgraphs(*graph.node)) for node in each.node]


def inputs_of(node: NodeProto) -> list[str]:
    """Return the node's inputs, and then the outer values that its subgraphs read."""
    graphs = [*subgraphs(node)]
    own = {x.name for g in graphs for x in (*g.input, *g.initializer)}
    own |= {name for g in graphs for each in g.node for name in each.output}
    read = (name for g in graphs for each in g.node for name in each.input)
    return [*node.input, *dict.fromkeys(name for name in read if name and name not in own)]


def rename_values(graph: GraphProto, names: Mapping[str, str]) -> None:
    """Rename what the nodes read and make, in subgraphs too."""
    for node in all_nodes(graph):
        for side in (node.input, node.output):
            side[:] = [names.get(name, name) for name in side]
