"""Reading and editing a graph in onnx_ir. Nodes are added in any order, and `tidy` sorts them."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

MICROSOFT = "com.microsoft"


class GraphWriter:
    """Calling it adds a node, and returns that node's output. Arrays and lists become constants."""

    def __init__(self, graph: ir.Graph, prefix: str) -> None:
        self._graph = graph
        self._names = (f"{prefix}{number}" for number in itertools.count())

    def constant(self, values: np.ndarray | np.generic | list[int]) -> ir.Value:
        # Shapes must be int64, which NumPy 1 on Windows does not choose by itself.
        array = np.asarray(values, np.int64 if isinstance(values, list) else None)
        return add_constant(self._graph, next(self._names), array)

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> ir.Value:
        return self.node(operator, *inputs, **attributes).outputs[0]

    def node(
        self,
        operator: str,
        *inputs: Any,
        outputs: int = 1,
        domain: str = "",
        graph: ir.Graph | None = None,
        **attributes: Any,
    ) -> ir.Node:
        """`graph` may be a subgraph. Its constants still lie in the main one."""
        values = [x if isinstance(x, ir.Value | None) else self.constant(x) for x in inputs]
        made = [ir.val(next(self._names)) for _ in range(outputs)]
        node = ir.node(operator, values, attributes, domain=domain, outputs=made, name=made[0].name)
        (self._graph if graph is None else graph).append(node)
        return node


def add_constant(graph: ir.Graph, name: str, values: np.ndarray) -> ir.Value:
    graph.register_initializer(value := ir.val(name, const_value=ir.Tensor(values)))
    return value


def replace_value(old: ir.Value, new: ir.Value) -> None:
    """Give `new` the name and the readers of `old`, and remove whatever made only that."""
    name, maker = old.name, old.producer()
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    if old.is_initializer():
        del old.graph.initializers[name]
    elif maker and not any(x.uses() or x.is_graph_output() for x in maker.outputs):
        maker.graph.remove(maker, safe=True)
    new.name, new.type, new.shape = name, old.type, old.shape


def tidy(model: ir.Model) -> ir.Model:
    model.graph.sort()
    return RemoveUnusedNodesPass()(model).model


def values_of(graph: ir.Graph) -> dict[str, ir.Value]:
    made = (value for node in graph for value in node.outputs)
    return {x.name: x for x in (*graph.inputs, *graph.initializers.values(), *made) if x.name}


def nodes_of(graph: ir.Graph) -> dict[str, ir.Node]:
    return {node.name: node for node in graph.all_nodes()}


def operands(value: ir.Value | None, operator: str) -> Sequence[ir.Value]:
    """Return the inputs of the node that makes the value, if the node is of that type."""
    maker = value and value.producer()
    return maker.inputs if maker and maker.op_type == operator else ()


def stored_shape(value: ir.Value | None) -> tuple[int, ...]:
    """It is empty for a value that is no constant."""
    return value.const_value.shape.numpy() if value and value.is_initializer() else ()


def array_of(value: ir.Value) -> np.ndarray:
    return value.const_value.numpy()


def scalar(value: ir.Value | None) -> float | None:
    is_scalar = value and value.is_initializer() and {*stored_shape(value)} <= {1}
    return float(array_of(value).item()) if is_scalar else None


def is_inner(value: ir.Value) -> bool:
    """Whether only the nodes of its own graph read it."""
    return not value.is_graph_output() and all(x.graph is value.graph for x in value.consumers())
