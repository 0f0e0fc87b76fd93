"""Reading a user's ONNX file, in the one opset for which the operators here are written."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper
from onnx.external_data_helper import (
    ExternalDataInfo,
    load_external_data_for_model,
    uses_external_data,
)

from secateurs._errors import SecateursError, summarise
from secateurs._graph.onnx.protos import replace_all

OPSET = 20
_QUANTIZED = ("Quantize", "Dequantize", "QLinear", "Integer", "NBits", "QGemm", "QAttention")
_SMALL = 1024  # values. Larger weights are kept out of the conversion, which takes at most 2 GB.


@dataclass(frozen=True)
class Declared:
    """An input or an output, as the file declares it."""

    name: str
    dtype: np.dtype
    shape: tuple[int | str | None, ...] | None  # a dynamic axis is its name, or None


@dataclass(frozen=True)
class Interface:
    """The file's inputs, outputs, metadata and opsets, which a result must keep."""

    inputs: tuple[Declared, ...]
    outputs: tuple[Declared, ...]
    metadata: dict[str, str]
    opsets: dict[str, int]


def read_file(file: Path) -> tuple[GraphProto, dict[str, np.ndarray], Interface]:
    """Return the graph without its weights, those weights, and the interface."""
    model = _loaded(file)
    kinds = (node.op_type for node in all_nodes(model.graph))
    if quantized := next((x for x in kinds if any(word in x for word in _QUANTIZED)), None):
        raise SecateursError(
            f"'{file}' is already quantized: it has a {quantized} node. Start from the float file."
        )
    weights = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
    inputs = [each for each in model.graph.input if each.name not in weights]
    if not (inputs and model.graph.output):
        raise SecateursError(f"'{file}' is not an ONNX model with inputs and outputs.")
    given = tuple(_declared(each, file) for each in inputs)
    returned = tuple(_declared(each, file) for each in model.graph.output)
    metadata = {each.key: each.value for each in model.metadata_props}
    large = [each for each in model.graph.initializer if weights[each.name].size > _SMALL]
    small = [each for each in model.graph.initializer if weights[each.name].size <= _SMALL]
    stand_ins = [helper.make_tensor_value_info(x.name, x.data_type, x.dims) for x in large]
    replace_all(model.graph.input, [*inputs, *stand_ins])
    replace_all(model.graph.initializer, small)
    model = _in_our_opset(model, file)
    opsets = {each.domain: each.version for each in model.opset_import}
    weights |= {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
    return model.graph, weights, Interface(given, returned, metadata, opsets)


def all_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    for node in graph.node:
        yield node
        for inner in subgraphs(node):
            yield from all_nodes(inner)


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [each.g for each in node.attribute if each.HasField("g")]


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


def _in_our_opset(model: ModelProto, file: Path) -> ModelProto:
    own = next((x.version for x in model.opset_import if x.domain in ("", "ai.onnx")), OPSET)
    try:
        model = onnx.inliner.inline_local_functions(model) if model.functions else model
        model.ir_version = max(model.ir_version, 4)  # Before that, every weight was also an input.
        return onnx.version_converter.convert_version(model, OPSET) if own < OPSET else model
    except Exception as error:
        raise SecateursError(
            f"'{file}' cannot be converted from opset {own} to {OPSET} ({summarise(error)}). "
            "Export it again with a newer opset."
        ) from error


def _declared(value: ValueInfoProto, file: Path) -> Declared:
    kind = value.type.tensor_type
    if kind.elem_type in (onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING):
        raise SecateursError(f"In '{file}', '{value.name}' is not a tensor of numbers.")
    lengths = (
        each.dim_param or (each.dim_value if each.dim_value > 0 else None)
        for each in kind.shape.dim
    )
    dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type)
    return Declared(value.name, dtype, (*lengths,) if kind.HasField("shape") else None)
