"""Replacing a model's layers by single ONNX operators, for the time of a trace.

The replacements return random numbers of the right shape, so a trace reads no matrix and takes
seconds for any size of model. Each matrix becomes a node that only names its weight.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from secateurs._data.decoders import is_linear, matrix_of, to_float32, weight_keys

DOMAIN = "secateurs"
PRODUCT, LOOKUP = "Product", "Lookup"


@dataclass(frozen=True)
class _Node:
    name: str
    attributes: dict[str, Any]  # with the suffixes by which torch's exporter tells their types
    shapes: Sequence[Sequence[Any]]  # of the outputs


class _Operator(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, node: _Node, *inputs: Tensor) -> Any:
        outputs = tuple(torch.randn([int(each) for each in shape]) for shape in node.shapes)
        return outputs if len(outputs) > 1 else outputs[0]  # The exporter fails on an unused tuple.

    @staticmethod
    def symbolic(graph: Any, node: _Node, *inputs: Any) -> Any:
        found = graph.op(node.name, *inputs, outputs=len(node.shapes), **node.attributes)
        for value, shape in zip(
            found if isinstance(found, tuple) else [found], node.shapes, strict=True
        ):
            value.setType(
                inputs[0].type().with_dtype(torch.float32).with_sizes([None] * len(shape))
            )
        return found


def operator(
    name: str, inputs: Sequence[Tensor], shapes: Sequence[Sequence[Any]], **attributes: Any
) -> tuple[Tensor, ...]:
    outputs = _Operator.apply(_Node(name, attributes, shapes), *inputs)
    return outputs if len(shapes) > 1 else (outputs,)


def replace_layers(model: nn.Module) -> None:
    """Change a copy that we own, which can then only be traced."""
    keys = weight_keys(model)
    for module, key in keys.items():
        rows, columns = matrix_of(module).shape
        if is_linear(module):
            module.forward = partial(_product, module, key, rows)
        else:
            module.forward = partial(_lookup, key, columns, _table_scale(module))
    for module in keys:
        module.get_parameter("weight").data = torch.empty(0)
    model._apply(to_float32)
    for module in model.modules():
        if (epsilon := _rms_epsilon(module)) is not None:
            module.forward = partial(_rms_norm, module, epsilon)


def _product(layer: Any, key: str, outputs: int, x: Tensor) -> Tensor:
    (y,) = operator(f"{DOMAIN}::{PRODUCT}", [x], [(*x.shape[:-1], outputs)], key_s=key)
    return y if layer.bias is None else y + layer.bias


def _lookup(key: str, width: int, scale: float, ids: Tensor) -> Tensor:
    (rows,) = operator(f"{DOMAIN}::{LOOKUP}", [ids], [(*ids.shape, width)], key_s=key)
    return rows if scale == 1 else rows * scale


def _table_scale(table: Any) -> float:
    """Some tables multiply their rows by a constant."""
    return float(getattr(table, "embed_scale", 1))


def _rms_epsilon(module: Any) -> float | None:
    """Return the epsilon of a module that computes an RMS norm, whatever its class."""
    epsilon = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    shapes = {name: each.shape for name, each in module.named_parameters()}
    if not isinstance(epsilon, float) or [*shapes] != ["weight"] or len(shapes["weight"]) != 1:
        return None
    x = torch.linspace(-1, 2, 2 * len(module.weight)).view(1, 2, -1)
    is_same = torch.allclose(
        module(x), F.rms_norm(x, x.shape[2:], module.weight, epsilon), atol=1e-5
    )
    return epsilon if is_same else None


def _rms_norm(module: Any, epsilon: float, x: Tensor) -> Tensor:
    attributes = {"epsilon_f": epsilon, "axis_i": -1, "stash_type_i": 1}
    return operator(
        "onnx::SimplifiedLayerNormalization", [x, module.weight], [x.shape], **attributes
    )[0]
