"""A .tflite file as an onnx_ir graph, so that the quantizer for ONNX files can work on it.

An operator has the type of the ONNX operator that quantization treats alike, and a weight has
ONNX's layout. Activations keep their channels last. What no edit needs stays in `TfliteFile`.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from secateurs._extras import optional
from secateurs._runtimes.litert.session import schema
from secateurs._runtimes.onnxruntime.quantize.editing import add_constant, array_of

_ALIKE = {
    **{"CONV_2D": "Conv", "DEPTHWISE_CONV_2D": "Conv", "FULLY_CONNECTED": "MatMul"},
    **{"ADD": "Add", "MUL": "Mul", "LOGISTIC": "Sigmoid", "RELU": "Relu", "PAD": "Pad"},
    **{"MAX_POOL_2D": "MaxPool", "AVERAGE_POOL_2D": "AveragePool", "CONCATENATION": "Concat"},
    **{"RESIZE_BILINEAR": "Resize", "RESIZE_NEAREST_NEIGHBOR": "Resize", "SPLIT": "Split"},
    **{"SLICE": "Slice", "STRIDED_SLICE": "Slice", "RESHAPE": "Reshape", "TRANSPOSE": "Transpose"},
}
TO_ONNX = {"CONV_2D": (0, 3, 1, 2), "DEPTHWISE_CONV_2D": (3, 0, 1, 2), "FULLY_CONNECTED": (1, 0)}
_HARD_SWISH = {"alpha": 1 / 6, "beta": 0.5}


@dataclass
class TfliteFile:
    """The parsed file, with its operators and tensors by the names that they have in the graph."""

    model: Any
    operators: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Any] = field(default_factory=dict)

    def kind(self, operator: Any) -> str:
        return flatbuffers().opcode_to_name(self.model, operator.opcodeIndex)

    def constant(self, index: int) -> np.ndarray | None:
        tensor = self.model.subgraphs[0].tensors[index]
        if (data := self.model.buffers[tensor.buffer].data) is None or not len(data):
            return None
        name = next(x for x, code in vars(schema().TensorType).items() if code == tensor.type)
        return np.frombuffer(data, name.lower()).reshape(shape_of(tensor))


def flatbuffers() -> Any:
    return optional("ai_edge_litert.tools.flatbuffer_utils")


def shape_of(tensor: Any) -> list[int]:
    return [] if tensor.shape is None else [*tensor.shape]


def read_graph(content: bytes) -> tuple[ir.Model, TfliteFile]:
    file = TfliteFile(flatbuffers().read_model_from_bytearray(content))
    main = file.model.subgraphs[0]
    graph, values = ir.Graph([], [], nodes=[], opset_imports={"": 20}), dict[int, ir.Value]()

    def value_of(index: int, axes: Sequence[int] | None = None) -> ir.Value | None:
        if index < 0 or index in values:
            return values.get(index)
        name, array = f"t{index}{'w' * bool(axes)}", file.constant(index)
        file.tensors[name] = main.tensors[index]
        if array is None:
            return values.setdefault(index, ir.val(name))
        if name not in graph.initializers:
            add_constant(graph, name, np.array(array.transpose(axes) if axes else array, order="C"))
        return graph.initializers[name]

    graph.inputs.extend(map(value_of, main.inputs))
    for number, operator in enumerate(main.operators):
        kind, name = file.kind(operator), f"n{number}"
        inputs = [
            value_of(index, TO_ONNX.get(kind) if place == 1 else None)
            for place, index in enumerate(operator.inputs)
        ]
        file.operators[name] = operator
        graph.extend(_nodes(file, name, inputs, [*map(value_of, operator.outputs)]))
    graph.outputs.extend(map(value_of, main.outputs))
    return ir.Model(graph, ir_version=10), file


def _nodes(file: TfliteFile, name: str, inputs: list[Any], outputs: list[Any]) -> list[ir.Node]:
    operator, made = file.operators[name], outputs[0].name
    kind, attributes = file.kind(operator), dict[str, int]()
    if kind == "HARD_SWISH":
        gate = ir.val(f"{made}_gate")
        return [
            ir.node("HardSigmoid", inputs, _HARD_SWISH, outputs=[gate], name=f"{name}_gate"),
            ir.node("Mul", [*inputs, gate], outputs=outputs, name=f"{name}_gated"),
        ]
    op_type = "AveragePool" if _keeps_channels(file, kind, inputs) else _ALIKE.get(kind, kind)
    if kind in TO_ONNX and not inputs[1].is_initializer():
        op_type = kind
    elif op_type == "Conv":
        channels = file.model.subgraphs[0].tensors[operator.inputs[0]].shape[-1]
        attributes["group"] = channels // array_of(inputs[1]).shape[1]
    fused = getattr(operator.builtinOptions, "fusedActivationFunction", 0)
    if fused in (schema().ActivationFunctionType.NONE, schema().ActivationFunctionType.RELU):
        return [ir.node(op_type, inputs, attributes, outputs=outputs, name=name)]
    # A scale would not pass through this activation. It stays fused, and the node only shows it.
    inner = ir.val(f"{made}_unclipped")
    file.tensors[inner.name] = file.tensors[made]
    return [
        ir.node(op_type, inputs, attributes, outputs=[inner], name=name),
        ir.node("Clip", [inner], outputs=outputs, name=f"{name}_clip"),
    ]


def _keeps_channels(file: TfliteFile, kind: str, inputs: list[Any]) -> bool:
    """Whether it is a mean or a padding over positions, which a channel's scale passes through."""
    if kind not in ("MEAN", "PAD") or not inputs[1].is_initializer():
        return False
    tensors: Mapping[str, Any] = file.tensors
    axes, rank = array_of(inputs[1]), len(shape_of(tensors[inputs[0].name]))
    return not axes[-1].any() if kind == "PAD" else rank - 1 not in axes % rank


def with_new(original: Any, **fields: Any) -> Any:
    """Copy one of the flatbuffer's objects, with other values in some fields."""
    vars(changed := copy.copy(original)).update(fields)
    return changed
