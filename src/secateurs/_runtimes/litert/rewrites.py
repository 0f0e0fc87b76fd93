"""Replacing operators that XNNPACK lacks, each of which would split its partition in two."""

import numpy as np
import onnx_ir as ir

from secateurs._runtimes.litert.graph import TfliteFile, with_new
from secateurs._runtimes.litert.session import schema
from secateurs._runtimes.onnxruntime.quantize.editing import scalar, tidy


def rewrite(model: ir.Model, file: TfliteFile) -> None:
    for node in model.graph:
        if node.op_type == "PADV2" and _can_pad_with_zeros(node, file):
            node.resize_inputs(2)
            _change_kind(node, "PAD", file)
    tidy(model)


def _can_pad_with_zeros(node: ir.Node, file: TfliteFile) -> bool:
    """Before max pooling, zeros do as well as minus infinity if no value is negative."""
    pools = all(each.op_type == "MaxPool" for each in node.outputs[0].consumers())
    value = scalar(node.inputs[2])
    return value == 0 or (value == -np.inf and pools and _is_rectified(node.inputs[0], file))


def _is_rectified(value: ir.Value, file: TfliteFile) -> bool:
    if (maker := value.producer()) is None or maker.name not in file.operators:
        return False
    fused = getattr(file.operators[maker.name].builtinOptions, "fusedActivationFunction", None)
    if maker.op_type in ("MaxPool", "Concat"):
        return all(_is_rectified(each, file) for each in maker.inputs)
    return maker.op_type == "Relu" or fused == schema().ActivationFunctionType.RELU


def _change_kind(node: ir.Node, kind: str, file: TfliteFile) -> None:
    code, codes = getattr(schema().BuiltinOperator, kind), file.model.operatorCodes
    codes.append(with_new(schema().OperatorCodeT(), builtinCode=code, deprecatedBuiltinCode=code))
    file.operators[node.name] = with_new(schema().OperatorT(), opcodeIndex=len(codes) - 1)
