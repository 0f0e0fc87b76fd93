"""Fusing attention into ONNX Runtime's `MultiHeadAttention` kernel.

torch exports it as a dozen operators over every pair of positions. Once the products around them
are in 8 bits, those take about a third of ViT-B/16's time.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, numpy_helper

from secateurs._graph.onnx.protos import attributes_of
from secateurs._runtimes.onnxruntime.quantize.graph import ConstantWriter, drop_unread_nodes
from secateurs._runtimes.onnxruntime.quantize.patterns import Patterns

Shapes = dict[str, list[int | str]]

_SWAP_HEADS = [0, 2, 1, 3]
_POSITIONS_FIRST = [0, 3, 1, 2]  # for a transposed key


@dataclass(frozen=True)
class _Attention:
    inputs: tuple[str, str, str]  # query, key and value, each (batch, heads, positions, width)
    is_key_transposed: bool  # Its last two axes are then swapped.
    mask: str
    heads: int
    scale: float
    spreads_mask: bool  # whether the mask has one row, for all queries
    unsplit: tuple[str, ...]  # each input from before it was split into heads, or ""


def declared_shapes(file: Path) -> Shapes:
    """Return the float tensors' shapes where all lengths are known. A dynamic one is a name."""
    values = onnx.load(file, load_external_data=False).graph.value_info
    shapes = {
        each.name: [dim.dim_param or dim.dim_value for dim in each.type.tensor_type.shape.dim]
        for each in values
        if each.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
    }
    return {name: shape for name, shape in shapes.items() if all(shape)}


def fuse_attention(graph: GraphProto, shapes: Shapes) -> None:
    """Replace each attention by the kernel, where that gives the same outputs on all inputs."""
    matcher, write = _AttentionMatcher(graph, shapes), ConstantWriter(graph, "fused_attention")
    for node in write.rewriting():
        if found := matcher.ending_in(node):
            _write_kernel(write, found, node.output[0])
    drop_unread_nodes(graph)


class _AttentionMatcher(Patterns):
    def __init__(self, graph: GraphProto, shapes: Shapes) -> None:
        super().__init__(graph)
        self._shapes = shapes

    def ending_in(self, last: NodeProto) -> _Attention | None:
        if last.op_type != "MatMul" or self.readers[last.input[0]] > 1:
            return None
        probabilities, value = last.input
        guard = self.inputs(probabilities, "Where")
        # It guards against rows of -inf, which finite masks never give.
        if is_guarded := bool(guard and self.inputs(guard[0], "IsNaN")):
            probabilities = guard[2]
        if not (softmax := self.inputs(probabilities, "Softmax")):
            return None
        scores, mask = self.inputs(softmax[0], "Add") or (softmax[0], "")
        scores, scale = self._unscaled(scores)
        product = self.inputs(scores, "MatMul")
        if not product or attributes_of(self.producers[probabilities]).get("axis", -1) % 4 != 3:
            return None
        (query, first), (transposed, second) = map(self._unscaled, product)
        key, scale = self._untransposed(transposed), scale * first * second
        inputs = query, key or transposed, value
        q, k, v = (self._shapes.get(name, []) for name in inputs)
        if not (len(q) == len(k) == len(v) == 4 and q[:2] == k[:2] == v[:2]):
            return None
        needed, shape = self._needed_mask(mask), self._shapes.get(mask, [])
        needed = mask if needed is None and not is_guarded else needed
        fitting = zip(shape, [(1, q[0]), (1, q[1]), (1, q[2]), (v[2],)], strict=False)
        if needed and not (len(shape) == 4 and all(n in allowed for n, allowed in fitting)):
            return None
        # To the kernel, a scale of 0 means the usual one.
        if needed is None or not isinstance(q[1], int) or not scale:
            return None
        unsplit = self._unsplit(query), key and self._unsplit(key), self._unsplit(value)
        return _Attention(inputs, not key, needed, q[1], scale, shape[2:3] != q[2:3], unsplit)

    def _unsplit(self, name: str) -> str:
        (split,) = self.inputs(name, "Transpose") or [""]
        if not split or attributes_of(self.producers[name])["perm"] != _SWAP_HEADS:
            return ""
        flat, shape = (self.inputs(split, "Reshape") or [""])[0], self._shapes[name]
        return flat if self._shapes.get(flat, [])[:-1] == [shape[0], shape[2]] else ""

    def _needed_mask(self, mask: str) -> str | None:
        """Return the mask's name: empty if it hides nothing, None if the kernel cannot take it."""
        if not mask:
            return ""
        if not (choice := self.inputs(mask, "Where")):
            return mask if self._is_log_of_counts(mask) else None
        visible, hidden = map(self.scalar, choice[1:])
        if visible is None or hidden is None or not np.isfinite([visible, hidden]).all():
            return None
        allowed = self.constants.get((self.inputs(choice[0], "Expand") or choice)[0])
        if allowed is not None and visible == 0 and numpy_helper.to_array(allowed).all():
            return ""
        return mask

    def _is_log_of_counts(self, name: str) -> bool:
        """Whether it is the bias for merged tokens: the log of a sum, which is at least 1."""
        while source := self.inputs(name, "Unsqueeze") or self.inputs(name, "Reshape"):
            name = source[0]
        (total,) = self.inputs(name, "Log") or [""]
        return any(self.inputs(each, "ReduceSum") for each in self.inputs(total, "Add"))

    def _unscaled(self, name: str) -> tuple[str, float]:
        factors = self.inputs(name, "Mul")
        if factors and (number := self.scalar(factors[1])) is not None:
            return factors[0], number
        if (parts := self.inputs(name, "Div")) and (number := self.scalar(parts[1])):
            return parts[0], 1 / number
        return name, 1.0

    def _untransposed(self, name: str) -> str:
        """Return the key from before the Reshape, Transpose and Reshape that swap its last axes."""
        (flat, *_) = self.inputs(name, "Reshape") or [""]
        (source,) = self.inputs(flat, "Transpose") or [""]
        if not source or attributes_of(self.producers[flat])["perm"] != [0, 2, 1]:
            return ""
        key, wanted = (self.inputs(source, "Reshape") or [""])[0], self._shapes.get(name, [])
        is_swapped = [*wanted[:2], *wanted[:1:-1]] == self._shapes.get(key) or not wanted
        return key if is_swapped else ""


def _write_kernel(write: ConstantWriter, attention: _Attention, output: str) -> None:
    """Write the kernel, with the transposes that it needs. The runtime cancels those in pairs."""
    key_order = _POSITIONS_FIRST if attention.is_key_transposed else _SWAP_HEADS
    orders = _SWAP_HEADS, key_order, _SWAP_HEADS
    inputs = [
        unsplit or write("Reshape", write("Transpose", name, perm=order), [0, 0, -1])
        for name, unsplit, order in zip(attention.inputs, attention.unsplit, orders, strict=True)
    ]
    if (mask := attention.mask) and attention.spreads_mask:
        queries = write("Gather", write("Shape", inputs[0]), [1])
        mask = write("Expand", mask, write("Concat", queries, [1], axis=0))
    inputs += ["", "", mask] if mask else []
    options: dict[str, Any] = {"num_heads": attention.heads, "scale": attention.scale}
    joined = write("MultiHeadAttention", *inputs, domain="com.microsoft", **options)
    split = write("Reshape", joined, [0, 0, attention.heads, -1])
    write("Transpose", split, output=output, perm=_SWAP_HEADS)
