"""Fusing an attention kernel with its three int8 projections, as ONNX Runtime's `QAttention`.

That kernel writes each head's queries, keys and values where they are needed, and so saves three
transposes and two calls.
"""

from typing import NamedTuple

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto

from secateurs._graph.onnx.protos import attributes_of
from secateurs._runtimes.onnxruntime.quantize.attention import Shapes
from secateurs._runtimes.onnxruntime.quantize.graph import ConstantWriter, drop_unread_nodes
from secateurs._runtimes.onnxruntime.quantize.patterns import Patterns

_HIDDEN = -1e4  # A bias up to this hides a key, and the kernel's mask can do no more than that.


class _Projection(NamedTuple):
    """A dynamically quantized linear layer, by the names of its tensors."""

    source: tuple[str, ...]  # the input's bytes, scale and zero point
    weight: str
    scale: str
    zero_point: str
    bias: str


def fuse_projections(graph: GraphProto, shapes: Shapes) -> None:
    """Replace each `MultiHeadAttention` that alone reads three equally wide layers on one input."""
    write = ConstantWriter(graph, "projections_")
    fuser = _Fuser(graph, shapes, write)
    for node in write.rewriting():
        if node.op_type == "MultiHeadAttention":
            fuser.fuse(node)
    drop_unread_nodes(graph)


class _Fuser:
    def __init__(self, graph: GraphProto, shapes: Shapes, write: ConstantWriter) -> None:
        self._graph, self._shapes, self._write = Patterns(graph), shapes, write
        # Layers may share their weights, and they mostly share a mask.
        self._joined: dict[tuple[str, ...], list[str]] = {}
        self._masks: dict[str, str] = {}

    def fuse(self, attention: NodeProto) -> None:
        bias, readers = "".join(attention.input[3:]), [1, 1, 1]
        if spread := self._graph.inputs(bias, "Expand"):
            # `fuse_attention` has spread one row over the queries, for which it reads their shape.
            bias, readers[0] = spread[0], 2
        layers = [*filter(None, map(self._projection, attention.input, readers))]
        forms = {(x.source, self._graph.array(x.weight).shape) for x in layers}
        if len(layers) < 3 or len(forms) > 1:
            return
        (quantized, step, zero), options, mask = layers[0].source, attributes_of(attention), ""
        if bias:
            if (hidden := self._hidden_value(bias)) is None:
                return
            mask, options["mask_filter_value"] = self._mask(bias, quantized), hidden
        weight, scale, zero_point, offset = self._side_by_side(layers)
        inputs = quantized, weight, offset, step, scale, mask, zero, zero_point
        options["domain"] = "com.microsoft"
        self._write("QAttention", *inputs, output=attention.output[0], **options)

    def _projection(self, name: str, readers: int) -> _Projection | None:
        """Match what ONNX Runtime's dynamic quantizer writes."""
        graph, bias = self._graph, ""
        if graph.readers[name] > readers:
            return None
        if terms := graph.inputs(name, "Add"):
            name, bias = sorted(terms, key=graph.constants.__contains__)
        floats, both_scales = graph.inputs(name, "Mul") or ("", "")
        (integers,) = graph.inputs(floats, "Cast") or [""]
        product, scales = graph.inputs(integers, "MatMulInteger"), graph.inputs(both_scales, "Mul")
        if len(product) < 4 or not scales or (bias and graph.readers[name] > 1):
            return None
        found = _Projection(
            (product[0], scales[0], product[2]), product[1], scales[1], product[3], bias
        )
        if not graph.constants.keys() >= {*filter(None, found[1:])}:
            return None
        outputs = graph.constants[found.weight].dims[1:]
        is_by_output = all(graph.constants[x].dims == outputs for x in found[2:] if x)
        return found if is_by_output else None

    def _side_by_side(self, layers: list[_Projection]) -> list[str]:
        """Store the weights, the scales, the zero points and the biases of one wider layer."""
        if (key := tuple(name for each in layers for name in each[1:])) not in self._joined:
            zeros = np.zeros_like(self._graph.array(layers[0].scale))
            self._joined[key] = [
                self._write.constant(
                    np.concatenate([self._graph.array(x) if x else zeros for x in names], -1)
                )
                for names in zip(*(each[1:] for each in layers), strict=True)
            ]
        return self._joined[key]

    def _hidden_value(self, bias: str) -> float | None:
        """Return it if the bias only hides keys, and the same ones from all heads."""
        _, *values = self._graph.inputs(bias, "Where") or ("", "", "")
        visible, hidden = map(self._graph.scalar, values)
        is_mask = visible == 0 and hidden is not None and -np.inf < hidden <= _HIDDEN
        return hidden if is_mask and self._shapes.get(bias, [])[1:2] == [1] else None

    def _mask(self, bias: str, tokens: str) -> str:
        """The kernel takes ones and zeros, as (examples, queries, keys)."""
        if bias not in self._masks:
            write = self._write
            ones = write("Cast", write("Equal", bias, np.float32(0)), to=TensorProto.INT32)
            shape = write("Gather", write("Shape", tokens), [0, 1, 1])
            self._masks[bias] = write("Expand", write("Squeeze", ones, [1]), shape)
        return self._masks[bias]
