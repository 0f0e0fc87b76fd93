"""Fusing an attention kernel with its three int8 projections, as ONNX Runtime's `QAttention`.

That kernel writes each head's queries, keys and values where they are needed, and so saves three
transposes and two calls.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from onnxscript.rewriter.pattern import Pattern

from secateurs._runtimes.onnxruntime.quantize.editing import (
    MICROSOFT,
    GraphWriter,
    array_of,
    is_inner,
    operands,
    replace_value,
    scalar,
    stored_shape,
)
from secateurs._runtimes.onnxruntime.quantize.preparing import Shapes

_HIDDEN = -1e4  # A bias up to this hides a key, and the kernel's mask can do no more than that.
_INT8_PRODUCT = Pattern(
    lambda op, codes, step, zero, weight, scale, zero_point: op.Mul(
        op.Cast(op.MatMulInteger(codes, weight, zero, zero_point)), op.Mul(step, scale)
    )
)


class _Projection(NamedTuple):
    """A dynamically quantized linear layer."""

    source: tuple[ir.Value, ...]  # the input's bytes, step and zero point
    weight: ir.Value
    scale: ir.Value
    zero_point: ir.Value
    bias: ir.Value | None


def fuse_projections(model: ir.Model, shapes: Shapes) -> None:
    """Replace each `MultiHeadAttention` that alone reads three equally wide layers on one input."""
    fuser = _Fuser(model, shapes)
    for node in [each for each in model.graph if each.op_type == "MultiHeadAttention"]:
        fuser.fuse(node)


class _Fuser:
    def __init__(self, model: ir.Model, shapes: Shapes) -> None:
        self._model, self._shapes = model, shapes
        self._write = GraphWriter(model.graph, "projections_")
        # Layers may share their weights, and they mostly share a mask.
        self._joined: dict[tuple[ir.Value | None, ...], list[ir.Value]] = {}
        self._masks: dict[ir.Value, ir.Value] = {}

    def fuse(self, attention: ir.Node) -> None:
        others, readers = [*filter(None, attention.inputs[3:])], [1, 1, 1]
        bias = others[0] if others else None
        if spread := operands(bias, "Expand"):
            # `fuse_attention` has spread one row over the queries, for which it reads their shape.
            bias, readers[0] = spread[0], 2
        layers = [*filter(None, map(self._projection, attention.inputs, readers))]
        if len(layers) < 3 or len({(x.source, stored_shape(x.weight)) for x in layers}) > 1:
            return
        (codes, step, zero), mask = layers[0].source, None
        options = {name: each.value for name, each in attention.attributes.items()}
        if bias:
            if (hidden := self._hidden_value(bias)) is None:
                return
            mask, options["mask_filter_value"] = self._mask(bias, codes), hidden
        weight, scale, zero_point, offset = self._side_by_side(layers)
        inputs = codes, weight, offset, step, scale, mask, zero, zero_point
        fused = self._write("QAttention", *inputs, domain=MICROSOFT, **options)
        replace_value(attention.outputs[0], fused)

    def _projection(self, value: ir.Value, readers: int) -> _Projection | None:
        product, bias = value, None
        if terms := operands(value, "Add"):
            product, bias = sorted(terms, key=ir.Value.is_initializer)
        if len(value.uses()) > readers or not is_inner(value) or (bias and len(product.uses()) > 1):
            return None
        node = product.producer()
        if not (match := node and _INT8_PRODUCT.match(self._model, node.graph, node)):
            return None
        source, stored = (
            tuple(match.bindings[name] for name in names)
            for names in (("codes", "step", "zero"), ("weight", "scale", "zero_point"))
        )
        outputs = stored_shape(stored[0])[1:]
        is_by_output = all(stored_shape(x) == outputs for x in (*stored[1:], bias) if x)
        return _Projection._make((source, *stored, bias)) if outputs and is_by_output else None

    def _side_by_side(self, layers: list[_Projection]) -> list[ir.Value]:
        """Store the weights, the scales, the zero points and the biases of one wider layer."""
        if (key := tuple(value for each in layers for value in each[1:])) not in self._joined:
            zeros = np.zeros_like(array_of(layers[0].scale))
            self._joined[key] = [
                self._write.constant(np.concatenate([array_of(x) if x else zeros for x in own], -1))
                for own in zip(*(each[1:] for each in layers), strict=True)
            ]
        return self._joined[key]

    def _hidden_value(self, bias: ir.Value) -> float | None:
        """Return it if the bias only hides keys, and the same ones from all heads."""
        visible, hidden = map(scalar, operands(bias, "Where")[1:] or (None, None))
        is_mask = visible == 0 and hidden is not None and -np.inf < hidden <= _HIDDEN
        return hidden if is_mask and self._shapes.get(bias.name, [])[1:2] == [1] else None

    def _mask(self, bias: ir.Value, tokens: ir.Value) -> ir.Value:
        """The kernel takes ones and zeros, as (examples, queries, keys)."""
        if bias not in self._masks:
            write = self._write
            ones = write("Cast", write("Equal", bias, np.float32(0)), to=ir.DataType.INT32.value)
            shape = write("Gather", write("Shape", tokens), [0, 1, 1])
            self._masks[bias] = write("Expand", write("Squeeze", ones, [1]), shape)
        return self._masks[bias]
