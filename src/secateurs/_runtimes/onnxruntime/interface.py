"""Giving an export the names, the dynamic axes and the metadata of the file that it came from."""

from pathlib import Path

import onnx
from torch import nn

from secateurs._data.calls import Call
from secateurs._graph.onnx.foreign import DOMAIN, is_foreign
from secateurs._graph.onnx.interface import Interface, restore_outline
from secateurs._graph.onnx.opaque import restore_nodes, spliced
from secateurs._runtimes.onnxruntime.axes import Axis


def interface_of(model: nn.Module, call: Call) -> Interface | None:
    """Return the interface of the file that the model came from, if the call is that file's."""
    return None if call.forward else getattr(model, "onnx_interface", None)


def declared_axes(interface: Interface, variable: tuple[Axis, ...]) -> tuple[Axis, ...]:
    """Of the axes that the model accepts at other lengths, keep those that the file does."""

    def is_dynamic(number: int, dim: int) -> bool:
        shape = interface.inputs[number].shape
        return shape is None or not isinstance(shape[dim], int)

    return tuple(axis for axis in variable if all(is_dynamic(*each) for each in axis))


def restore_interface(file: Path, interface: Interface) -> None:
    model = onnx.load(file, load_external_data=False)
    graph, renamed = model.graph, dict[str, str]()
    # The exporters' operators mean the same in later opsets, which the file's own nodes may need.
    for each in model.opset_import if any(x.domain == DOMAIN for x in graph.node) else ():
        each.version = max(each.version, interface.opsets.get(each.domain, 0))
    restore_nodes(graph)
    for value, declared in zip(graph.input, interface.inputs, strict=False):
        for dim, name in zip(value.type.tensor_type.shape.dim, declared.shape or (), strict=False):
            if dim.dim_param and isinstance(name, str):
                renamed.setdefault(dim.dim_param, name)
    for value in (*graph.input, *graph.value_info):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param in renamed:
                dim.dim_param = renamed[dim.dim_param]
    outline = onnx.load_from_string(interface.outline)
    ends = {each.name: each.name for each in outline.graph.output if is_foreign(each)}
    graph.node.extend(spliced(outline.graph, ends, "tail"))
    model.ir_version = max(model.ir_version, outline.ir_version)
    restore_outline(model, outline)
    onnx.save(model, file)
