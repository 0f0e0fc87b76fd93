"""Computing, after the last attention, only the tokens that the outputs read, such as [CLS]."""

import onnx_ir as ir

from secateurs._runtimes.onnxruntime.quantize.editing import GraphWriter, scalar
from secateurs._runtimes.onnxruntime.quantize.preparing import Shapes
from secateurs._runtimes.onnxruntime.quantize.unpadding import ELEMENTWISE, is_layer, is_row


def skip_unread_tokens(graph: ir.Graph, shapes: Shapes) -> bool:
    """Slice the tokens ahead of the nodes that treat each alone. Return whether a product gains.

    The tensors that get shorter are removed from `shapes`.
    """
    reads: dict[ir.Node, int] = {}  # how many leading tokens of its inputs a node needs
    shorter: list[ir.Node] = []
    for node in reversed(graph):
        if count := _picks_leading(node, shapes):
            reads[node] = count
        elif _treats_each_alone(node, shapes) and not node.outputs[0].is_graph_output():
            counts = [reads.get(each, 0) for each in node.outputs[0].consumers()]
            if len({*counts}) == 1 and counts[0]:
                reads[node] = counts[0]
                shorter.append(node)
    if not any(node.op_type == "MatMul" for node in shorter):
        return False
    write, sliced = GraphWriter(graph, "read_tokens"), dict[tuple[ir.Value, int], ir.Value]()
    for node in shorter:
        for place, value in _token_inputs(node):
            if value.producer() not in shorter:
                if (key := (value, reads[node])) not in sliced:
                    sliced[key] = write("Slice", value, [0], [reads[node]], [1])
                node.replace_input_with(place, sliced[key])
        del shapes[node.outputs[0].name]
    graph.sort()
    return True


def _picks_leading(node: ir.Node, shapes: Shapes) -> int:
    """Return how many of the first tokens hold all that the node picks, or else 0."""
    if node.op_type not in ("Gather", "Slice") or len(shapes.get(node.inputs[0].name, ())) != 3:
        return 0
    numbers = [*map(scalar, node.inputs[1:])]
    if node.op_type == "Gather" and numbers[0] is not None:
        numbers = [numbers[0], numbers[0] + 1, node.attributes.get_int("axis", 0)]
    match numbers:
        case [float(start), float(end), 1 | -2] | [float(start), float(end), 1 | -2, 1]:
            return int(end) if 0 <= start < end < 2**30 else 0  # A huge end stands for the last.
    return 0


def _treats_each_alone(node: ir.Node, shapes: Shapes) -> bool:
    """Whether it maps (examples, tokens, channels) to the like, token by token."""
    if not (node.op_type in ELEMENTWISE or is_layer(node)) or len(node.outputs) > 1:
        return False
    values = node.outputs[0], *(value for _, value in _token_inputs(node))
    return all(len(shapes.get(each.name, ())) == 3 for each in values)


def _token_inputs(node: ir.Node) -> list[tuple[int, ir.Value]]:
    inputs = node.inputs[:1] if is_layer(node) else node.inputs
    return [(place, value) for place, value in enumerate(inputs) if value and not is_row(value)]
