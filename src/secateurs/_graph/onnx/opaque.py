"""Nodes that have no PyTorch function. ONNX Runtime runs them, and an export puts them back."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import onnx
import onnxruntime
import torch
from onnx import GraphProto, NodeProto, helper
from torch import Tensor

from secateurs._data.calls import as_array
from secateurs._graph.onnx.protos import replace_all
from secateurs._graph.onnx.reading import all_nodes, subgraphs

DOMAIN = "secateurs"


def inputs_of(node: NodeProto) -> list[str]:
    """Return the node's inputs, and then the outer values that its subgraphs read."""
    nested = [each for graph in subgraphs(node) for each in all_nodes(graph)]
    graphs = [graph for each in (node, *nested) for graph in subgraphs(each)]
    own = {x.name for g in graphs for x in (*g.input, *g.initializer)}
    own |= {name for g in graphs for each in g.node for name in each.output}
    read = (name for g in graphs for each in g.node for name in each.input)
    return [*node.input, *dict.fromkeys(name for name in read if name and name not in own)]


def packed(node: NodeProto, opsets: dict[str, int]) -> str:
    """Return a model of the one node, as text that an operator can take as its argument."""
    imports = [helper.make_opsetid(*each) for each in opsets.items()]
    graph = helper.make_graph([node], "node", [], [])
    return helper.make_model(graph, opset_imports=imports, ir_version=10).SerializeToString().hex()


def _unpacked(content: str) -> tuple[onnx.ModelProto, list[str]]:
    model = onnx.load_from_string(bytes.fromhex(content))
    return model, [*filter(None, inputs_of(model.graph.node[0]))]


@lru_cache(256)
def _session(
    content: str, types: tuple[int, ...]
) -> tuple[onnxruntime.InferenceSession, list[str]]:
    model, names = _unpacked(content)
    declared = dict(zip(names, types, strict=True))
    model.graph.input.extend(
        helper.make_tensor_value_info(x, kind, None) for x, kind in declared.items()
    )
    outputs = filter(None, model.graph.node[0].output)
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    providers = ["CPUExecutionProvider"]
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers), names


@torch.library.custom_op("secateurs::onnx_node", mutates_args=())
def _run(inputs: Sequence[Tensor], content: str) -> list[Tensor]:
    """Run the node as one torch operator, so that it is recorded and its channels are pinned."""
    arrays = [*map(as_array, inputs)]
    session, names = _session(
        content, tuple(helper.np_dtype_to_tensor_dtype(x.dtype) for x in arrays)
    )
    return [torch.tensor(each) for each in session.run(None, dict(zip(names, arrays, strict=True)))]


def _keep_shapes(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[0])


def _backward(ctx: Any, gradients: list[Tensor]) -> Any:
    """Give every input random gradients of the right size, since the derivative is unknown."""
    size = sum(each.square().sum() for each in gradients if each is not None) ** 0.5
    return [
        torch.randn_like(x) * size / x.numel() ** 0.5 if x.is_floating_point() else None
        for x in ctx.saved_tensors
    ], None


_run.register_autograd(_backward, setup_context=_keep_shapes)


class _Traced(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, content: str, kinds: list[Tensor], *inputs: Tensor) -> Any:
        state = torch._C._get_tracing_state()
        torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
        try:
            kinds[:] = _run(inputs, content)
        finally:
            torch._C._set_tracing_state(state)  # type: ignore[attr-defined]
        return tuple(kinds) if len(kinds) > 1 else kinds[0]

    @staticmethod
    def symbolic(graph: Any, content: str, kinds: list[Tensor], *inputs: Any) -> Any:
        found = graph.op(f"{DOMAIN}::Node", *inputs, outputs=len(kinds), content_s=content)
        for value, like in zip(found if len(kinds) > 1 else [found], kinds, strict=True):
            value.setType(inputs[0].type().with_dtype(like.dtype).with_sizes([None] * like.ndim))
        return found


def run_opaque(content: str, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Run a packed node. Only the TorchScript exporter can export it, without known shapes."""
    if not torch.jit.is_tracing():
        return _run(inputs, content)
    outputs = _Traced.apply(content, [], *inputs)
    return outputs if isinstance(outputs, tuple) else [outputs]


def restore_nodes(graph: GraphProto) -> None:
    """Replace each traced stand-in by the node that it holds."""
    nodes = []
    for number, traced in enumerate(graph.node):
        if traced.domain != DOMAIN:
            nodes.append(traced)
            continue
        model, names = _unpacked(traced.attribute[0].s.decode())
        node = model.graph.node[0]
        renamed = dict(zip(names, traced.input, strict=True))
        renamed |= dict(zip(filter(None, node.output), traced.output, strict=True))
        for each in all_nodes(model.graph):
            for side in (each.input, each.output):
                side[:] = [renamed.get(name, name) for name in side]
        node.name = f"{node.op_type}_kept_{number}"
        nodes.append(node)
    replace_all(graph.node, nodes)
