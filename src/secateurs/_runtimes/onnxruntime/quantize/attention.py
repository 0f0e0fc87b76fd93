"""Fusing attention into ONNX Runtime's `MultiHeadAttention` kernel.

torch exports it as a dozen operators over every pair of positions. Once the products around them
are in 8 bits, those take about a third of ViT-B/16's time.
"""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from onnxscript.rewriter.pattern import ANY_VALUE, OpsetPatternBuilder, OrValue, Pattern, Var

from secateurs._runtimes.onnxruntime.quantize.editing import (
    MICROSOFT,
    GraphWriter,
    array_of,
    operands,
    replace_value,
    scalar,
)
from secateurs._runtimes.onnxruntime.quantize.preparing import Shapes

_SWAP_HEADS = [0, 2, 1, 3]
_POSITIONS_FIRST = [0, 3, 1, 2]  # for a transposed key


def _weighted_sum(op: OpsetPatternBuilder, scores: Var, value: Var) -> Var:
    """The guard is against rows of -inf, which finite masks never give."""
    probabilities = op.Softmax(scores, _outputs=["probabilities"])
    guarded = op.Where(op.IsNaN(probabilities), ANY_VALUE, probabilities)
    return op.MatMul(OrValue([probabilities, guarded], tag_var="is_guarded"), value)


_WEIGHTED_SUM = Pattern(_weighted_sum)
_SPLIT_HEADS = Pattern(lambda op, x: op.Transpose(op.Reshape(x, ANY_VALUE), perm=_SWAP_HEADS))
_JOINED_HEADS = Pattern(lambda op, x: op.Reshape(op.Transpose(x, perm=_SWAP_HEADS), ANY_VALUE))
_SWAPPED_LAST_AXES = Pattern(
    lambda op, x: op.Reshape(op.Transpose(op.Reshape(x, ANY_VALUE), perm=[0, 2, 1]), ANY_VALUE)
)


@dataclass(frozen=True)
class _Attention:
    inputs: tuple[ir.Value, ...]  # query, key and value, each (batch, heads, positions, width)
    is_key_transposed: bool  # Its last two axes are then swapped.
    mask: ir.Value | None
    heads: int
    scale: float
    spreads_mask: bool  # whether the mask has one row, for all queries
    unsplit: tuple[ir.Value | None, ...]  # each input from before it was split into heads


def fuse_attention(model: ir.Model, shapes: Shapes) -> None:
    """Replace each attention by the kernel, where that gives the same outputs on all inputs."""
    matcher, write = _Matcher(model, shapes), GraphWriter(model.graph, "fused_attention")
    for node in [each for each in model.graph if each.op_type == "MatMul"]:
        if found := matcher.ending_in(node):
            joined, merged = _kernel(write, found), matcher.merging(node.outputs[0])
            if merged is None:
                split = write("Reshape", joined, [0, 0, found.heads, -1])
                replace_value(node.outputs[0], write("Transpose", split, perm=_SWAP_HEADS))
            elif (factor := merged[1]) is None:
                replace_value(merged[0], joined)
            else:
                replace_value(merged[0], write("Mul", joined, write("Squeeze", factor, [1])))


@dataclass(frozen=True)
class _Matcher:
    model: ir.Model
    shapes: Shapes

    def ending_in(self, last: ir.Node) -> _Attention | None:
        if not (match := _WEIGHTED_SUM.match(self.model, last.graph, last)):
            return None
        found = match.bindings
        scores, mask = operands(found["scores"], "Add") or (found["scores"], None)
        scores, scale = _unscaled(scores)
        axis = found["probabilities"].producer().attributes.get_int("axis", -1)
        if not (product := operands(scores, "MatMul")) or axis % 4 != 3:
            return None
        (query, first), (transposed, second) = map(_unscaled, product)
        key, scale = self._untransposed(transposed), scale * first * second
        inputs = query, key or transposed, found["value"]
        q, k, v = map(self._shape, inputs)
        if not (len(q) == len(k) == len(v) == 4 and q[:2] == k[:2] == v[:2]):
            return None
        if mask and found["is_guarded"] and not _is_finite(mask):
            return None
        mask = mask if mask and not _hides_nothing(mask) else None
        shape = self._shape(mask)
        fitting = zip(shape, [(1, q[0]), (1, q[1]), (1, q[2]), (v[2],)], strict=False)
        if mask and not (len(shape) == 4 and all(n in allowed for n, allowed in fitting)):
            return None
        if not (isinstance(q[1], int) and scale):  # To the kernel, 0 means the usual scale.
            return None
        unsplit = self._unsplit(query), key and self._unsplit(key), self._unsplit(inputs[2])
        return _Attention(inputs, not key, mask, q[1], scale, shape[2:3] != q[2:3], unsplit)

    def merging(self, split: ir.Value) -> tuple[ir.Value, ir.Value | None] | None:
        """Return the value in which the heads are joined again, and any factor for all of them."""
        value, factor, shape = split, None, self._shape(split)
        if (node := _only_reader(value, "Mul")) and node.inputs[0] is value:
            value, factor = node.outputs[0], node.inputs[1]
            if self._shape(factor)[1::2] != [1, 1]:
                return None
        node = _only_reader(value, "Transpose")
        node = node and _only_reader(node.outputs[0], "Reshape")
        if not (node and self._source(_JOINED_HEADS, merged := node.outputs[0])):
            return None
        is_fixed = len(shape) == 4 and all(isinstance(n, int) for n in shape[1::2])
        is_by_token = is_fixed and self._shape(merged)[1:] == [shape[2], math.prod(shape[1::2])]
        return (merged, factor) if is_by_token else None

    def _shape(self, value: ir.Value | None) -> list[int | str]:
        return self.shapes.get(value.name, []) if value else []

    def _source(self, pattern: Pattern, value: ir.Value) -> ir.Value | None:
        node = value.producer()
        match = node and pattern.match(
            self.model, node.graph, node, check_nodes_are_removable=False
        )
        return match.bindings["x"] if match else None

    def _unsplit(self, value: ir.Value) -> ir.Value | None:
        flat, shape = self._source(_SPLIT_HEADS, value), self._shape(value)
        return flat if self._shape(flat)[:-1] == [shape[0], shape[2]] else None

    def _untransposed(self, value: ir.Value) -> ir.Value | None:
        key, wanted = self._source(_SWAPPED_LAST_AXES, value), self._shape(value)
        return key if [*wanted[:2], *wanted[:1:-1]] == self._shape(key) or not wanted else None


def _only_reader(value: ir.Value, operator: str) -> ir.Node | None:
    first, *others = value.consumers() or [None]
    return first if first and first.op_type == operator and not others else None


def _unscaled(value: ir.Value) -> tuple[ir.Value, float]:
    if (factors := operands(value, "Mul")) and (number := scalar(factors[1])) is not None:
        return factors[0], number
    if (parts := operands(value, "Div")) and (number := scalar(parts[1])):
        return parts[0], 1 / number
    return value, 1.0


def _is_finite(mask: ir.Value) -> bool:
    """Whether it chooses between two numbers, or is the log of the counts of merged tokens."""
    if choice := operands(mask, "Where"):
        return all(x is not None and np.isfinite(x) for x in map(scalar, choice[1:]))
    while source := operands(mask, "Unsqueeze") or operands(mask, "Reshape"):
        mask = source[0]
    (total,) = operands(mask, "Log") or [None]
    return any(operands(each, "ReduceSum") for each in operands(total, "Add"))


def _hides_nothing(mask: ir.Value) -> bool:
    if not (choice := operands(mask, "Where")) or scalar(choice[1]) != 0:
        return False
    allowed = (operands(choice[0], "Expand") or choice)[0]
    return allowed.is_initializer() and bool(array_of(allowed).all())


def _kernel(write: GraphWriter, attention: _Attention) -> ir.Value:
    """Write the kernel, with the transposes that it needs. The runtime cancels those in pairs."""
    key_order = _POSITIONS_FIRST if attention.is_key_transposed else _SWAP_HEADS
    orders = _SWAP_HEADS, key_order, _SWAP_HEADS
    inputs = [
        unsplit or write("Reshape", write("Transpose", split, perm=order), [0, 0, -1])
        for split, unsplit, order in zip(attention.inputs, attention.unsplit, orders, strict=True)
    ]
    if (mask := attention.mask) and attention.spreads_mask:
        queries = write("Gather", write("Shape", inputs[0]), [1])
        mask = write("Expand", mask, write("Concat", queries, [1], axis=0))
    inputs += [None, None, mask] if mask else []
    heads, scale = attention.heads, attention.scale
    return write("MultiHeadAttention", *inputs, domain=MICROSOFT, num_heads=heads, scale=scale)
