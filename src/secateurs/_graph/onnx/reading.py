"""Reading a user's ONNX file, in the one opset for which the operators here are written."""

import math
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper
from onnx.external_data_helper import (
    ExternalDataInfo,
    load_external_data_for_model,
    uses_external_data,
)

from secateurs._errors import SecateursError, summarise
from secateurs._graph.onnx.foreign import (
    NUMBERS,
    foreign_values,
    is_foreign,
    split_tail,
    with_groups,
)
from secateurs._graph.onnx.interface import Declared, Interface, only_batch_size, outline_of
from secateurs._graph.onnx.old_scans import without_old_scans
from secateurs._graph.onnx.protos import all_nodes, replace_all

OPSET = 20
_QUANTIZED = ("Quantize", "Dequantize", "QLinear", "Integer", "NBits", "QGemm", "QAttention")
_SMALL = 1024  # values. Larger weights are kept out of the conversion, which takes at most 2 GB.


def read_file(file: Path) -> tuple[list[NodeProto], dict[str, np.ndarray], Interface]:
    """Return the graph's nodes, its weights, and the interface."""
    model = _loaded(file)
    kinds = (node.op_type for node in all_nodes(model.graph))
    if quantized := next((x for x in kinds if any(word in x for word in _QUANTIZED)), None):
        raise SecateursError(
            f"'{file}' is already quantized: it has a {quantized} node. Start from the float file."
        )
    outline = outline_of(model)
    if not (outline.graph.input and outline.graph.output):
        raise SecateursError(f"'{file}' is not an ONNX model with inputs and outputs.")
    small, large = list[TensorProto](), list[TensorProto]()
    for each in model.graph.initializer:
        is_large = math.prod(each.dims) > _SMALL and each.data_type in NUMBERS
        (large if is_large else small).append(each)
    weights = {each.name: numpy_helper.to_array(each) for each in large}
    stand_ins = [helper.make_tensor_value_info(x.name, x.data_type, x.dims) for x in large]
    replace_all(model.graph.input, [*outline.graph.input, *stand_ins])
    replace_all(model.graph.initializer, small)
    model, foreign = _in_our_opset(model, file)
    outline.graph.node.extend(split_tail(model))
    untyped = [each for each in outline.graph.input if not each.type.tensor_type.elem_type]
    if others := [*untyped, *filter(is_foreign, (*outline.graph.input, *model.graph.output))]:
        raise SecateursError(f"In '{file}', '{others[0].name}' is not a tensor of numbers.")
    stored = (each for each in model.graph.initializer if each.name not in foreign)
    weights |= {each.name: numpy_helper.to_array(each) for each in stored}
    interface = Interface(
        (*map(Declared.of, outline.graph.input),),
        (*(each.name for each in model.graph.output),),
        {each.domain: each.version for each in model.opset_import},
        only_batch_size(model.graph, outline.graph.input),
        outline.SerializeToString(),
    )
    return with_groups(model.graph, foreign), weights, interface


def _loaded(file: Path) -> ModelProto:
    if not file.is_file():
        raise SecateursError(f"There is no ONNX file '{file}'.")
    try:
        model = onnx.load(file, "protobuf", load_external_data=False)
    except Exception as error:
        raise SecateursError(f"'{file}' is not a whole ONNX file ({summarise(error)}).") from error
    external = filter(uses_external_data, model.graph.initializer)
    for location in {ExternalDataInfo(each).location for each in external}:
        if not (file.parent / location).resolve().is_relative_to(file.parent.resolve()):
            raise SecateursError(
                f"'{file}' names weights in '{location}', which is outside its folder."
            )
        if not (file.parent / location).is_file():
            raise SecateursError(
                f"'{file}' keeps its weights in '{location}', which is not beside it."
            )
    try:
        load_external_data_for_model(model, str(file.parent))
    except Exception as error:
        raise SecateursError(
            f"The weights beside '{file}' cannot be read ({summarise(error)})."
        ) from error
    return model


def _in_our_opset(model: ModelProto, file: Path) -> tuple[ModelProto, set[str]]:
    """Return the converted model, and its foreign values."""
    own = next((x.version for x in model.opset_import if x.domain in ("", "ai.onnx")), OPSET)
    try:
        model = onnx.inliner.inline_local_functions(model) if model.functions else model
        model.ir_version = max(model.ir_version, 4)  # Before that, every weight was also an input.
        if own < OPSET:
            model = onnx.version_converter.convert_version(without_old_scans(model), OPSET)
        return model, foreign_values(model)
    except Exception as error:
        raise SecateursError(
            f"'{file}' cannot be converted from opset {own} to {OPSET} ({summarise(error)}). "
            "Export it again with a newer opset."
        ) from error
