"""A graph in float16, in which the nodes that would overflow stay in float32."""

from collections.abc import Collection, Sequence

import numpy as np
from onnx import ModelProto, TensorProto, numpy_helper
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel

from secateurs._data.calls import Call
from secateurs._graph.onnx.foreign import foreign_values
from secateurs._runtimes.onnxruntime.quantize.ranges import observe_extremes

_LARGEST = float(np.finfo(np.float16).max)
_HEADROOM = 4  # for inputs beyond the calibration examples


def overflowing_values(model: ModelProto, calls: Sequence[Call]) -> set[str]:
    """Return the tensors that come near the end of float16's range, such as attention masks."""
    names = {name for node in model.graph.node for name in (*node.output, *node.input) if name}
    constants = {each.name: each for each in model.graph.initializer}
    found = observe_extremes(model, names - constants.keys() - foreign_values(model), calls)
    found |= {
        x: numpy_helper.to_array(t)
        for x, t in constants.items()
        if t.data_type == TensorProto.FLOAT
    }
    return {
        name
        for name, values in found.items()
        if np.abs(values).max(initial=0) > _LARGEST / _HEADROOM
    }


def to_float16(
    model: ModelProto, large: Collection[str], in_float32: Collection[str]
) -> ModelProto:
    """Inputs and outputs keep their types. `in_float32` names further nodes that keep theirs."""
    kept = [
        x.name for x in model.graph.node if any(name in large for name in (*x.input, *x.output))
    ]
    model = convert_float_to_float16(
        model, keep_io_types=True, max_finite_val=_LARGEST, node_block_list=[*kept, *in_float32]
    )
    # Between two kept nodes, the converter would go through float16 and back.
    makers = {name: node for node in model.graph.node for name in node.output}
    for node in model.graph.node:
        before = makers.get(node.input[0]) if node.op_type == "Cast" else None
        if (
            before
            and before.op_type == "Cast"
            and (before.attribute[0].i, node.attribute[0].i)
            == (TensorProto.FLOAT16, TensorProto.FLOAT)
        ):
            node.input[0] = before.input[0]
    OnnxModel(model).topological_sort()
    return model
