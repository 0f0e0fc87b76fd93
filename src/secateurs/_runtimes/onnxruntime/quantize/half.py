"""A graph in float16, in which the nodes that would overflow stay in float32."""

from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir
from onnxruntime.transformers.float16 import convert_float_to_float16

from secateurs._data.calls import Call
from secateurs._graph.onnx.foreign import foreign_values
from secateurs._graph.onnx.protos import to_ir
from secateurs._runtimes.onnxruntime.quantize.editing import array_of, operands, values_of
from secateurs._runtimes.onnxruntime.quantize.ranges import observe_extremes

_LARGEST = float(np.finfo(np.float16).max)
_HEADROOM = 4  # for inputs beyond the calibration examples
_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16


def overflowing_values(model: ir.Model, calls: Sequence[Call]) -> set[str]:
    """Return the tensors that come near the end of float16's range, such as attention masks."""
    constants, foreign = model.graph.initializers, foreign_values(ir.to_proto(model))
    found = observe_extremes(model, {*values_of(model.graph)} - {*constants} - foreign, calls)
    found |= {name: array_of(x) for name, x in constants.items() if x.const_value.dtype == _FLOAT}
    return {name for name, x in found.items() if np.abs(x).max(initial=0) > _LARGEST / _HEADROOM}


def touches(node: ir.Node, names: Collection[str]) -> bool:
    return any(each and each.name in names for each in (*node.inputs, *node.outputs))


def to_float16(model: ir.Model, large: Collection[str], in_float32: Collection[str]) -> ir.Model:
    """Inputs and outputs keep their types. `in_float32` names further nodes that keep theirs."""
    kept = [*(node.name for node in model.graph if touches(node, large)), *in_float32]
    converted = convert_float_to_float16(
        ir.to_proto(model), keep_io_types=True, max_finite_val=_LARGEST, node_block_list=kept
    )
    # Between two kept nodes, the converter would go through float16 and back.
    for node in (model := to_ir(converted)).graph:
        if node.op_type == "Cast" and (source := operands(node.inputs[0], "Cast")):
            casts = node.inputs[0].producer(), node
            if [each.attributes.get_int("to") for each in casts] == [_HALF, _FLOAT]:
                node.replace_input_with(0, source[0])
    return model
