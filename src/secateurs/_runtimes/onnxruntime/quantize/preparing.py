"""Bringing a file from any tool into the form that the quantizer reads, as torch exports it."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveInitializersFromInputsPass
from onnxruntime.tools.symbolic_shape_infer import SymbolicShapeInference
from onnxscript.version_converter import convert_version

from secateurs._data.isolation import quiet
from secateurs._data.scratch import Scratch
from secateurs._graph.onnx.protos import edited
from secateurs._runtimes.onnxruntime.export import Export
from secateurs._runtimes.onnxruntime.given import GivenFile
from secateurs._runtimes.onnxruntime.quantize.attention import Shapes, declared_shapes
from secateurs._runtimes.onnxruntime.quantize.graph import folded

_LEAST_OPSET, _ITS_IR_VERSION = 13, 7  # in which DequantizeLinear has a scale for each channel
_HALF, _FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT


def prepared(exported: Export) -> tuple[onnx.ModelProto, Shapes]:
    """Return the folded model with constant float32 weights, and its tensors' shapes."""
    if not (isinstance(exported, GivenFile) or exported.is_float16):
        return folded(exported.file), declared_shapes(exported.file)
    file = (_scratch := Scratch()).path / exported.file.name
    with quiet():
        plain = edited(onnx.load(exported.file), _make_plain)
        onnx.save(plain, file, save_as_external_data=True, location=f"{file.name}.data")
        onnx.save(_with_inferred_shapes(file), inferred := file.with_stem("inferred"))
    shapes = max(map(declared_shapes, (inferred, file)), key=_count_named)
    return folded(file, keeps_names=True), shapes


def _count_named(shapes: Shapes) -> int:
    """ONNX's inference gives each dynamic length that it cannot trace a name of its own."""
    return sum("unk__" not in str(each) for each in shapes.values())


def _make_plain(model: ir.Model) -> None:
    RemoveInitializersFromInputsPass()(model)
    model.ir_version = max(model.ir_version, _ITS_IR_VERSION)
    if model.opset_imports.get("", _LEAST_OPSET) < _LEAST_OPSET:
        convert_version(model, _LEAST_OPSET, fallback=True)
    _compute_in_float32(model)


def _with_inferred_shapes(file: Path) -> onnx.ModelProto:
    """Find out which dynamic lengths are equal, as the fusion of attention needs."""
    inference = SymbolicShapeInference(
        2**31 - 1, auto_merge=True, guess_output_rank=False, verbose=0
    )
    # Its `infer_shapes` would keep nothing of a partial result, and write a file where we run.
    inference._preprocess(onnx.load(file, load_external_data=False))
    with suppress(Exception):  # It stops at an operator that it does not know.
        while inference.run_:
            inference._infer_impl()
    return inference.out_mp_


def _compute_in_float32(model: ir.Model) -> None:
    """Widen all that is in float16. The inputs and outputs keep their type, by casts."""
    graph = model.graph
    inputs, outputs = (
        [(place, x) for place, x in enumerate(side) if x.dtype == _HALF]
        for side in (graph.inputs, graph.outputs)
    )
    for each in model.graphs():
        made = (value for node in each for value in node.outputs)
        for value in (*each.inputs, *each.initializers.values(), *made):
            if value.dtype == _HALF:
                value.type = ir.TensorType(_FLOAT)
                value.const_value = value.const_value and _widened(value.const_value)
        for node in each:
            for name, attribute in [*node.attributes.items()]:
                if name in ("to", "dtype") and attribute.value == _HALF:
                    node.attributes[name] = ir.AttrInt64(name, _FLOAT.value)
                elif attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype == _HALF:
                    node.attributes[name] = ir.AttrTensor(name, _widened(attribute.value))
    for _, value in inputs:
        wide = ir.val(f"{value.name}_float32", _FLOAT, value.shape)
        ir.convenience.replace_all_uses_with(value, wide)
        value.type = ir.TensorType(_HALF)
        graph.insert_before(
            graph[0], ir.node("Cast", [value], {"to": _FLOAT.value}, outputs=[wide])
        )
    for place, value in outputs:
        graph.outputs[place] = narrow = ir.val(value.name, _HALF, value.shape)
        value.name = f"{value.name}_float32"
        graph.append(ir.node("Cast", [value], {"to": _HALF.value}, outputs=[narrow]))


def _widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.tensor(tensor.numpy().astype(np.float32), name=tensor.name)
