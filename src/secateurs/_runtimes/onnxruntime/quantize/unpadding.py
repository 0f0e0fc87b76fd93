"""Doing no work on the padding of a batch of texts.

Layers that treat each token alone get the batch's real tokens as one long sequence, and attention
runs for one example at a time. Any other node gets the padded layout back, with zeros for padding.
"""

import math
from collections.abc import Callable
from functools import cache, partial

import numpy as np
import onnx_ir as ir

from secateurs._runtimes.onnxruntime.quantize.editing import GraphWriter, array_of, stored_shape
from secateurs._runtimes.onnxruntime.quantize.preparing import Shapes

ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Reciprocal", "Neg", "Cast", "Identity"),
    *("Erf", "Gelu", "Tanh", "Sigmoid", "Relu", "Clip"),
}
_PRODUCTS = {"MatMul", "MatMulInteger", "MatMulNBits"}
_QUANTIZE = "DynamicQuantizeLinear"
_INT64, _BOOL, _FLOAT = ir.DataType.INT64, ir.DataType.BOOL, ir.DataType.FLOAT
# For each attention kernel: how many of its inputs hold tokens, and the type of its mask.
_KERNELS = {"MultiHeadAttention": (3, _FLOAT), "QAttention": (1, ir.DataType.INT32)}
_MASK = 5  # its place among the inputs of both
_FIRST_AXIS = np.int64(0)

_Write = Callable[..., ir.Value]


def skip_padding(graph: ir.Graph, shapes: Shapes, place_of_mask: int) -> None:
    """The caller must check that no output depends on the positions which this input hides."""
    mask = graph.inputs[place_of_mask]
    nodes, length = [*graph], getattr(mask.shape[1], "value", mask.shape[1])
    layout, shared = _Layout(graph, mask), set[ir.Value]()

    def is_shared(value: ir.Value | None) -> bool:
        """Whether it is the same for all tokens."""
        return not value or is_row(value) or value in shared

    for node in nodes:
        places = [n for n, value in enumerate(node.inputs) if not is_shared(value)]
        if node.op_type in _KERNELS:
            layout.attend(node)
            continue
        if is_layer(node):
            places = [0]
            if shapes.get(node.inputs[0].name, [])[1:-1] == [length]:
                layout.pack(node.inputs[0])
        elif node.op_type not in ELEMENTWISE:
            continue
        elif node.op_type == "Mul" and places == [0, 1] and node.inputs[0] in layout.packed:
            # Only a factor is packed for its sake. A term may be what hides the padding.
            layout.pack(node.inputs[1], is_broadcast=True)
        if not places:
            shared.update(node.outputs)
        elif all(node.inputs[n] in layout.packed for n in places):
            layout.move(node, places)
        shared.update(node.outputs[1:] if node.op_type == _QUANTIZE else ())


def is_row(value: ir.Value) -> bool:
    """Whether it is a constant that all tokens share, such as a bias."""
    return value.is_initializer() and math.prod(stored_shape(value)[:-1]) == 1


def is_layer(node: ir.Node) -> bool:
    """Whether it works along the last axis of its first input, and has no other tokens."""
    if node.op_type == "ReduceMean":
        last, axes = node.inputs[-1], node.attributes.get_ints("axes", ())
        axes = array_of(last).flat if stored_shape(last) else axes
        return [*axes] in ([-1], [2]) and bool(node.attributes.get_int("keepdims", 1))
    if node.op_type == "LayerNormalization":
        is_plain = len(node.outputs) == 1 and all(
            len(stored_shape(x)) == 1 for x in node.inputs[1:]
        )
        return is_plain and node.attributes.get_int("axis", -1) in (-1, 2)
    if node.op_type in _PRODUCTS:
        return len(stored_shape(node.inputs[1])) == 2 + (node.op_type == "MatMulNBits")
    return node.op_type == _QUANTIZE


class _Layout:
    """Converts between (examples, positions, width) and (1, real tokens, width)."""

    def __init__(self, graph: ir.Graph, mask: ir.Value) -> None:
        self._graph, self._write = graph, (write := GraphWriter(graph, "unpadded"))
        self.packed: dict[ir.Value, ir.Value] = {}  # by the padded value
        self._blocks = cache(self._blocks_of)
        # A classifier reads the first position even if it is hidden, and an example without a
        # real token is computed whole.
        shown = write("Cast", write("Cast", mask, to=_BOOL), to=_INT64)
        shown = write("Equal", shown, write("Min", write("ReduceSum", shown, [1]), [1]))
        first = write("Pad", write("Slice", shown, [1], [2**62], [1]), [0, 1, 0, 0], np.True_)
        self._kept = write("Cast", first, to=_INT64)
        shape = write("Shape", self._kept)
        self._column = write("Concat", shape, [1], axis=0)
        self._coordinates = write("Unsqueeze", write("Transpose", write("NonZero", first)), [0])
        counts = write(
            "Reshape", write("CumSum", write("Reshape", self._kept, [-1]), _FIRST_AXIS), shape
        )
        self._rows = write("Sub", write("Mul", counts, self._kept), [1])  # -1 for padding
        self._ends = write("Gather", counts, [-1], axis=1)
        self._starts = write("Sub", self._ends, write("ReduceSum", self._kept, [1]))

    def pack(self, value: ir.Value, is_broadcast: bool = False) -> None:
        if value not in self.packed:
            whole = self._write("Expand", value, self._column) if is_broadcast else value
            self.packed[value] = self._write("GatherND", whole, self._coordinates)

    def move(self, node: ir.Node, places: list[int]) -> None:
        for place in places:
            node.replace_input_with(place, self.packed[node.inputs[place]])
        self._replace(node.outputs[0], node.outputs[0])

    def attend(self, node: ir.Node) -> None:
        """Run the kernel on each example's own tokens, if all its tokens are packed."""
        (count, dtype), inputs = _KERNELS[node.op_type], [*node.inputs]
        if not all(each in self.packed for each in inputs[:count]):
            return
        blocks = (mask := next(iter(inputs[_MASK:]), None)) and self._blocks(mask, dtype)

        def attention(write: _Write, example: ir.Value) -> ir.Value:
            ends = [write("Gather", each, example) for each in (self._starts, self._ends)]
            inputs[:count] = [write("Slice", self.packed[x], *ends, [1]) for x in inputs[:count]]
            if blocks:
                inputs[_MASK] = write("SequenceAt", blocks, example)
            options = {name: each.value for name, each in node.attributes.items()}
            return write(node.op_type, *inputs, domain=node.domain, **options)

        outputs = self._for_each_example(attention, _FLOAT)
        self._replace(node.outputs[0], self._write("ConcatFromSequence", outputs, axis=1))

    def _replace(self, old: ir.Value, packed: ir.Value) -> None:
        """Give the readers of `old` the padded form of `packed`. It goes if no reader stays."""
        write, readers = self._write, [*old.uses()]
        with_zeros = write("Pad", packed, [0, 0, 0, 0, 1, 0])
        padded = write("Squeeze", write("Gather", with_zeros, self._rows, axis=1), [0])
        for reader, place in readers:
            reader.replace_input_with(place, padded)
        for place, output in enumerate(self._graph.outputs):
            self._graph.outputs[place] = padded if output is old else output
        old.name, padded.name = padded.name, old.name
        padded.type, padded.shape, old.shape = old.type, old.shape, None
        self.packed[padded] = packed

    def _blocks_of(self, mask: ir.Value, dtype: ir.DataType) -> ir.Value:
        """Return each example's part of a kernel's mask, which may hide more than the padding."""
        last = self._write("Sub", self._write("Gather", self._write("Shape", mask), [0]), [1])

        def block(write: _Write, example: ir.Value) -> ir.Value:
            own = write("Gather", mask, write("Min", last, example))
            kept = write("Squeeze", write("NonZero", write("Gather", self._kept, example)), [0])
            return write("Gather", write("Gather", own, kept, axis=-2), kept, axis=-1)

        return self._for_each_example(block, dtype)

    def _for_each_example(
        self, compute: Callable[[_Write, ir.Value], ir.Value], dtype: ir.DataType
    ) -> ir.Value:
        """Write a loop, and return the sequence of what it computes."""
        empty = self._write("SequenceEmpty", dtype=dtype.value)
        types = ir.TensorType(_INT64), ir.TensorType(_BOOL), ir.SequenceType(ir.TensorType(dtype))
        inputs = [ir.Value(name=f"{empty.name}_{n}", type=each) for n, each in enumerate(types)]
        example, goes_on, so_far = inputs
        example.shape = goes_on.shape = ir.Shape([])
        body = ir.Graph(inputs, [], nodes=[], name=empty.name)
        write = partial(self._write, graph=body)
        longer = write("SequenceInsert", so_far, compute(write, example))
        body.outputs.extend([write("Identity", goes_on), longer])
        body.outputs[0].type, longer.type = types[1:]
        return self._write("Loop", self._write("Size", self._ends), None, empty, body=body)
