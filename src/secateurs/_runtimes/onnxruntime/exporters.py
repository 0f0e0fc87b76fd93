"""Writing an ONNX file with either of torch's two exporters."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir
import torch
from torch import Tensor, nn

from secateurs._data import trees
from secateurs._data.calls import Call
from secateurs._data.models import throwaway
from secateurs._graph.trace.nodes import Trace
from secateurs._graph.trace.record import record
from secateurs._runtimes.onnxruntime.free_axes import Axis, length, resized
from secateurs._runtimes.onnxruntime.names import input_and_output_names


class _Flat(nn.Module):
    """The model as a function from a list of tensors to a tuple of tensors."""

    def __init__(self, model: nn.Module, call: Call) -> None:
        super().__init__()
        self.model = model
        self._rebuild = lambda tensors: trees.refilled(call, tensors)

    def forward(self, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        return tuple(trees.tensors(self._rebuild(tensors).apply(self.model)))


def write_captured(
    model: nn.Module, call: Call, axes: Sequence[Axis], file: Path, opset: int | None
) -> None:
    """Through `torch.export`, which is torch's default."""
    shapes = [
        {dim: torch.export.Dim.AUTO for dim, numbers in axes if number in numbers}
        for number in range(len(trees.tensors(call)))
    ]
    for recurrent in (torch.ops.aten.lstm.input, torch.ops.aten.gru.input):
        # What an earlier export left here would freeze the sequence length.
        recurrent._dispatch_cache.clear()
    program = torch.onnx.export(
        **_arguments(model, call, axes),
        dynamic_shapes=(shapes,) if axes else None,
        opset_version=opset,
        verbose=False,
    )
    assert program is not None
    _tidy(program.model)
    if any(node.op_type in ("LSTM", "GRU", "RNN") for node in program.model.graph):
        _free_lengths(program.model.graph, {length(call, axis) for axis in axes if axis[0] != 0})
    program.save(file, external_data=False)


def write_traced(
    model: nn.Module, call: Call, axes: Sequence[Axis], file: Path, opset: int | None
) -> None:
    """Through TorchScript, which takes packed sequences and detectors' post-processing."""
    if _reads_its_tensors(record(model, call)):
        raise ValueError("Python code reads its tensors, and a trace would freeze their values")
    arguments = _arguments(model, call, axes)
    dynamic = {
        name: {dim: f"length_{n}" for n, (dim, numbers) in enumerate(axes) if number in numbers}
        for number, name in enumerate(arguments["input_names"])
    }
    torch.onnx.export(
        **arguments, f=str(file), dynamic_axes=dynamic, opset_version=opset, dynamo=False
    )
    written = onnx_ir.load(file)
    _tidy(written)
    onnx_ir.save(written, file)


def opset_of(file: Path) -> int:
    imports = onnx.load(file, load_external_data=False).opset_import
    return next(each.version for each in imports if not each.domain)


def _reads_its_tensors(trace: Trace) -> bool:
    read = [value for node in trace.nodes if not node.outputs for value in node.inputs]
    read += [value for value, _ in trace.escapes]
    if any(node.name == "_pack_padded_sequence" for node in trace.nodes):
        # torch reads the lengths of a packed sequence, and its exporter knows that.
        read = [value for value in read if value.dtype != torch.int64]
    return not trace.varying.isdisjoint(read)


def _arguments(model: nn.Module, call: Call, axes: Sequence[Axis]) -> dict[str, Any]:
    # Both exporters take an axis of length 1 for a constant.
    traced = resized(call, {axis: 2 for axis in axes if length(call, axis) == 1})
    tensors = [each.clone(memory_format=torch.contiguous_format) for each in trees.tensors(traced)]
    inputs, outputs = input_and_output_names(model, call, call.fresh().apply(throwaway(model)))
    flat = _Flat(throwaway(model), traced).eval()
    return {"model": flat, "args": (tensors,), "input_names": inputs, "output_names": outputs}


def _free_lengths(graph: onnx_ir.Graph, lengths: set[int]) -> None:
    """After a recurrent layer, the exporter declares the example's length though others run."""
    for value in (value for node in graph for value in node.outputs):
        if value.shape is not None:
            value.shape = onnx_ir.Shape([None if n in lengths else n for n in value.shape])


def _tidy(model: onnx_ir.Model) -> None:
    """Name the batch axis, and drop the stack traces, which hold the author's file paths."""
    first = model.graph.inputs[0].shape
    batch = first[0] if first and not isinstance(first[0], int) else None
    graphs: list[Any] = [*model.graphs(), *model.functions.values()]
    for graph in graphs:
        values = [*graph.inputs, *getattr(graph, "initializers", {}).values()]
        values += [value for node in graph for value in node.outputs]
        for holder in (model, graph, *graph, *values):
            holder.metadata_props.clear()
            holder.doc_string = None
        for value in values:
            if batch is not None and value.shape is not None:
                value.shape = onnx_ir.Shape(["batch" if n == batch else n for n in value.shape])
