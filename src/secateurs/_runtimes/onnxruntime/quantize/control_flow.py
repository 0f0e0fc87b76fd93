"""Quantizing inside and around the subgraphs of If, Loop and Scan."""

from collections.abc import Collection

from onnx import GraphProto, ModelProto

from secateurs._graph.onnx.protos import all_nodes, edited, inputs_of, rename_values, subgraphs
from secateurs._runtimes.onnxruntime.quantize.graph import ConstantWriter

# ONNX Runtime's optimizer carries a tensor's 8 bits forward through these.
_MOVE_NUMBERS = {"Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "MaxPool", "Identity"}
_UNTAKEN_BRANCHES = (
    "The branches of an If node hold weights. The figures show only the branches that the examples "
    "take, and the others are quantized too."
)


def dynamic_only_nodes(graph: GraphProto) -> dict[str, str]:
    """Return the LSTMs, and the products in subgraphs, each with the name of its weight.

    They have no statistics, and the runtime's dynamic quantizer rounds them.
    """
    matrices, found = {each.name for each in graph.initializer if len(each.dims) == 2}, {}
    for each in (graph, *subgraphs(*graph.node)):
        own = {tensor.name for tensor in each.initializer}
        for node in each.node:
            is_product = node.op_type in ("MatMul", "Gemm") and node.input[1] in matrices
            is_recurrent = node.op_type == "LSTM" and own >= {*node.input[1:3]}
            if is_recurrent or (is_product and each is not graph):
                # The quantizer gives this name to the product of a Gemm.
                found[node.name + "_MatMul" * (node.op_type == "Gemm")] = node.input[1]
    return found


def copy_for_subgraphs(graph: GraphProto, quantized: Collection[str]) -> None:
    """Let subgraphs read copies of the tensors that will be in 8 bits.

    The static quantizer overlooks these readers, and the runtime's optimizer ends the process when
    it carries 8 bits as far as one of them.
    """
    write, reached = ConstantWriter(graph, "for_subgraph"), set(quantized)
    for node in write.rewriting():
        if node.op_type in _MOVE_NUMBERS and node.input[0] in reached:
            reached.update(node.output)
        copies = {x: write("Sum", x) for x in inputs_of(node)[len(node.input) :] if x in reached}
        for inner in subgraphs(node):
            rename_values(inner, copies)


def branch_notes(graph: GraphProto) -> list[str]:
    weights = {each.name for each in graph.initializer if len(each.dims) > 1}
    read = (x for node in all_nodes(graph) if node.op_type == "If" for x in inputs_of(node))
    return [] if weights.isdisjoint(read) else [_UNTAKEN_BRANCHES]


def in_running_order(model: ModelProto) -> ModelProto:
    """The quantizers sort the nodes without regard to what subgraphs read."""
    return edited(model, lambda x: x.graph.sort()) if any(subgraphs(*model.graph.node)) else model
