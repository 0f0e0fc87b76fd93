"""Quantizing inside and around the subgraphs of If, Loop and Scan."""

from collections.abc import Collection

import onnx_ir as ir

from secateurs._runtimes.onnxruntime.quantize.editing import GraphWriter, stored_shape, values_of

# ONNX Runtime's optimizer carries a tensor's 8 bits forward through these.
_MOVE_NUMBERS = {"Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "MaxPool", "Identity"}
_UNTAKEN_BRANCHES = (
    "The branches of an If node hold weights. The figures show only the branches that the examples "
    "take, and the others are quantized too."
)


def copy_for_subgraphs(graph: ir.Graph, quantized: Collection[str]) -> None:
    """Let subgraphs read copies of the tensors that will be in 8 bits.

    The static quantizer overlooks these readers, and the runtime's optimizer ends the process when
    it carries 8 bits as far as one of them.
    """
    write, reached = GraphWriter(graph, "for_subgraph"), set(quantized)
    for node in graph:
        if node.op_type in _MOVE_NUMBERS and node.inputs[0].name in reached:
            reached.update(each.name for each in node.outputs)
    for name, value in values_of(graph).items():
        if name in reached and (inner := [x for x in value.uses() if x.node.graph is not graph]):
            duplicate = write("Sum", value)
            for node, place in inner:
                node.replace_input_with(place, duplicate)


def branch_notes(graph: ir.Graph) -> list[str]:
    choices = (node for node in graph.all_nodes() if node.op_type == "If")
    branches = (each.as_graph() for node in choices for each in node.attributes.values())
    read = (value for each in branches for node in each.all_nodes() for value in node.inputs)
    return [_UNTAKEN_BRANCHES] * any(len(stored_shape(each)) > 1 for each in read)
