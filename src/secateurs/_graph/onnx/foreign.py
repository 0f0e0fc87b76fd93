"""Values that torch cannot hold: sequences, maps, strings and the narrow types of numbers.

They are kept inside nodes that ONNX Runtime runs, so a module sees only the tensors around them.
"""

from collections.abc import Collection

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper
from onnx.shape_inference import infer_shapes

from secateurs._graph.onnx.protos import inputs_of, replace_all, subgraphs

DOMAIN = "secateurs"
_INTEGERS = (f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
TORCH_TYPES = ("float", "double", "float16", "bool", *_INTEGERS)
NUMBERS = {TensorProto.DataType.Value(each.upper()) for each in (*TORCH_TYPES, "undefined")}


def is_foreign(value: ValueInfoProto) -> bool:
    is_tensor = value.type.WhichOneof("value") in (None, "tensor_type")
    return not is_tensor or value.type.tensor_type.elem_type not in NUMBERS


def foreign_values(model: ModelProto) -> set[str]:
    graph = infer_shapes(model).graph
    found = {each.name for each in (*graph.value_info, *graph.output) if is_foreign(each)}
    return found | {each.name for each in graph.initializer if each.data_type not in NUMBERS}


def split_tail(model: ModelProto) -> list[NodeProto]:
    """Return the last nodes that make foreign outputs, such as a classifier's ZipMap.

    The model returns the tensors that those nodes read instead, since only these can be compared.
    A tail with a subgraph could hold layers whose outputs nobody would see, so it is left in place.
    """
    graph = model.graph
    if not (ends := {each.name for each in graph.output if is_foreign(each)}):
        return []
    inner = foreign_values(model) | {each.name for each in graph.initializer}
    inner |= {node.output[0] for node in graph.node if node.op_type == "Constant"}
    if any(subgraphs(*(tail := _makers(graph, ends, inner)))):
        return []
    kept = [each for each in graph.output if each.name not in ends]
    inner |= {each.name for each in (*graph.input, *kept)}
    read = dict.fromkeys(x for node in tail for x in node.input if x and x not in inner)
    replace_all(graph.output, [*kept, *map(helper.make_empty_tensor_value_info, read)])
    return tail


def with_groups(graph: GraphProto, foreign: set[str]) -> list[NodeProto]:
    """Return the graph's nodes, with one node for each group that is joined by foreign values."""
    nodes = []
    for node in graph.node:
        outputs = [name for name in node.output if name and name not in foreign]
        if foreign.isdisjoint([*inputs_of(node), *node.output]):
            nodes.append(node)
        elif outputs:
            body = GraphProto(node=[*_makers(graph, foreign & {*inputs_of(node)}, foreign), node])
            nodes.append(helper.make_node("Group", [], outputs, node.name, domain=DOMAIN, g=body))
    return nodes


def _makers(graph: GraphProto, names: Collection[str], inner: set[str]) -> list[NodeProto]:
    """Return the nodes that compute these values from those that are not `inner`."""
    wanted, found = set(names), []
    for node in reversed(graph.node):
        if wanted.intersection(node.output):
            found.append(node)
            wanted |= inner.intersection(inputs_of(node))
    stored = (each for each in graph.initializer if each.name in wanted)
    return [*(helper.make_node("Constant", [], [x.name], value=x) for x in stored), *found[::-1]]
