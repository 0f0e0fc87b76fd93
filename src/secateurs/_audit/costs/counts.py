"""Counting a module's size, parameters and MACs, without keeping its activations."""

import math
from typing import Any

from torch import Tensor, nn
from torch._ops import OpOverload

from secateurs._data import trees
from secateurs._data.calls import Call
from secateurs._data.models import count_parameters, throwaway
from secateurs._graph.rules.flow import follow_labels
from secateurs._graph.trace.intercept import Interceptor
from secateurs._graph.trace.nodes import Node, Scope, Trace, Value, replaced
from secateurs._report.figures import ModelFigures


def module_counts(model: nn.Module, call: Call) -> ModelFigures:
    """Count a module's costs. `macs` is for the whole call.

    Only the size is known of a module with torch's packed, quantized layers.
    """
    stored = {id(each): each for each in trees.tensors(model.state_dict(keep_vars=True))}.values()
    size = sum(each.numel() * each.element_size() for each in stored) / 1e6
    if any(each.is_quantized for each in stored):
        return ModelFigures(size_mb=size)
    return ModelFigures(size_mb=size, params=count_parameters(model), macs=_macs(model, call))


def _macs(model: nn.Module, call: Call) -> int | None:
    shapes, model, call = _Shapes(), throwaway(model), call.fresh()
    try:
        with shapes.running():
            call.apply(model)
        inputs = [value for node in shapes.nodes for value in node.inputs]
        trace = Trace(shapes.nodes, [], inputs, [], {}, set(), {}, [], set(), {})
        facts = follow_labels(trace, {}, set()).facts.values()
    except Exception:
        return None  # the model fails under operator interception
    return round(sum(n * math.prod(map(len, axes)) for each in facts for n, axes in each.macs))


class _Shapes(Interceptor):
    """Records each operator with its tensors' shapes, but not how the operators connect."""

    def __init__(self) -> None:
        super().__init__()
        self.nodes: list[Node] = []

    def handle(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = replaced((args, kwargs), Tensor, _value)
        result = op(*args, **kwargs)
        made = replaced(result, Tensor, _value)
        self.nodes.append(
            Node(len(self.nodes), op, given[0], given[1], made, Scope("", None, 0), "")
        )
        return result


def _value(tensor: Tensor) -> Value:
    return Value(tuple(tensor.shape), tensor.dtype, ())
