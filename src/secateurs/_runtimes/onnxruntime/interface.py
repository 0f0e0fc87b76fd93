"""Giving an export the names, the dynamic axes and the metadata of the file that it came from."""

from pathlib import Path
from typing import Any

import onnx
from onnx import helper
from torch import nn

from secateurs._data.calls import Call
from secateurs._graph.onnx.opaque import DOMAIN, restore_nodes
from secateurs._graph.onnx.protos import replace_all
from secateurs._graph.onnx.reading import Declared, Interface
from secateurs._runtimes.onnxruntime.axes import Axis


def interface_of(model: nn.Module, call: Call) -> Interface | None:
    """Return an opened file's interface, with its inputs in the order of the call's tensors."""
    own: Any = model
    if (interface := getattr(own, "onnx_interface", None)) is None or call.forward is not None:
        return None
    count = len(call.args)
    places = own.bound(range(count), {name: count + n for n, name in enumerate(call.kwargs)})
    inputs = sorted(interface.inputs, key=lambda each: places[interface.inputs.index(each)])
    return Interface((*inputs,), interface.outputs, interface.metadata, interface.opsets)


def declared_axes(interface: Interface, variable: tuple[Axis, ...]) -> tuple[Axis, ...]:
    """Of the axes that the model accepts at other lengths, keep those that the file does."""

    def is_dynamic(number: int, dim: int) -> bool:
        shape = interface.inputs[number].shape
        return shape is None or not isinstance(shape[dim], int)

    return tuple(axis for axis in variable if all(is_dynamic(*each) for each in axis))


def restore_interface(file: Path, interface: Interface) -> None:
    model = onnx.load(file, load_external_data=False)
    graph, renamed = model.graph, dict[str, str]()
    restore_nodes(graph)
    for value, declared in zip(graph.input, interface.inputs, strict=False):
        for dim, name in zip(value.type.tensor_type.shape.dim, declared.shape or (), strict=False):
            if dim.dim_param and isinstance(name, str):
                renamed.setdefault(dim.dim_param, name)
    for value in (*graph.input, *graph.value_info):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param in renamed:
                dim.dim_param = renamed[dim.dim_param]
    replace_all(graph.output, [*map(_value_info, interface.outputs)])
    opsets = interface.opsets | {
        x.domain: x.version for x in model.opset_import if x.domain != DOMAIN
    }
    replace_all(model.opset_import, [helper.make_opsetid(*each) for each in opsets.items()])
    helper.set_model_props(model, interface.metadata)
    onnx.save(model, file)


def _value_info(declared: Declared) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(
        declared.name, helper.np_dtype_to_tensor_dtype(declared.dtype), declared.shape
    )
