"""Nodes that have no PyTorch function. ONNX Runtime runs them, and an export puts them back."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import GraphProto, NodeProto, helper
from torch import Tensor

from secateurs._data.calls import as_array
from secateurs._graph.onnx.foreign import DOMAIN
from secateurs._graph.onnx.protos import inputs_of, rename_values, replace_all

_MOST_AXES = 8
# Of an input as a session is opened: its type, and perhaps its shape and its values.
_Known = tuple[int, tuple[int, ...] | None, tuple[int, ...]]


def packed(node: NodeProto, opsets: dict[str, int]) -> str:
    """Return a model of one node or group, as text that an operator can take as its argument."""
    imports = [helper.make_opsetid(*each) for each in opsets.items()]
    inputs, outputs = (
        [helper.make_empty_tensor_value_info(name) for name in names if name]
        for names in (inputs_of(node), node.output)
    )
    nodes = [*node.attribute[0].g.node] if node.domain == DOMAIN else [node]
    graph = helper.make_graph(nodes, "node", inputs, outputs)
    return helper.make_model(graph, opset_imports=imports, ir_version=10).SerializeToString().hex()


def _known(array: np.ndarray, knows_shapes: bool) -> _Known:
    """Shapes inside a subgraph may follow from a condition or from a list of sizes."""
    dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
    if not knows_shapes:
        return dtype, None, ()
    sets_shapes = array.dtype in (np.bool_, np.int64) and array.size <= _MOST_AXES
    return dtype, array.shape, (*array.flatten().tolist(),) if sets_shapes else ()


@lru_cache(256)
def _session(
    content: str, known: tuple[_Known, ...]
) -> tuple[onnxruntime.InferenceSession, list[str]]:
    model = onnx.load_from_string(bytes.fromhex(content))
    names, graph = [each.name for each in model.graph.input], model.graph
    del graph.input[:]
    for name, (dtype, shape, values) in dict(zip(names, known, strict=True)).items():
        if values and shape is not None:
            graph.initializer.append(helper.make_tensor(name, dtype, shape, values))
        else:
            graph.input.append(helper.make_tensor_value_info(name, dtype, shape))
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    providers = ["CPUExecutionProvider"]
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers), names


@torch.library.custom_op("secateurs::onnx_node", mutates_args=())
def _run(inputs: Sequence[Tensor], content: str) -> list[Tensor]:
    """Run the node as one torch operator, so that it is recorded and its channels are pinned."""
    arrays = [*map(as_array, inputs)]

    def run(knows_shapes: bool) -> list[Tensor]:
        session, names = _session(content, tuple(_known(x, knows_shapes) for x in arrays))
        feed = dict(zip(names, arrays, strict=True))
        outputs = session.run(None, {x.name: feed[x.name] for x in session.get_inputs()})
        return [torch.tensor(each.view(each.dtype.name)) for each in outputs]  # not "ulonglong"

    try:
        return run(knows_shapes=False)
    except Exception:  # Scan, and operators that are defined as functions, need known shapes.
        return run(knows_shapes=True)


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
    """Replace each traced stand-in by the nodes that it holds."""
    nodes = []
    for number, traced in enumerate(graph.node):
        if traced.domain != DOMAIN:
            nodes.append(traced)
            continue
        held = onnx.load_from_string(bytes.fromhex(traced.attribute[0].s.decode())).graph
        names = (each.name for each in (*held.input, *held.output))
        ends = dict(zip(names, (*traced.input, *traced.output), strict=True))
        nodes += spliced(held, ends, f"kept_{number}")
    replace_all(graph.node, nodes)


def spliced(graph: GraphProto, ends: Mapping[str, str], suffix: str) -> list[NodeProto]:
    """Return the nodes for another graph, where `ends` have these names and the rest new ones."""
    inner = {name: f"{name}_{suffix}" for node in graph.node for name in node.output if name}
    rename_values(graph, inner | {**ends})
    for number, node in enumerate(graph.node):
        node.name = f"{node.op_type}_{suffix}_{number}"
    return [*graph.node]
