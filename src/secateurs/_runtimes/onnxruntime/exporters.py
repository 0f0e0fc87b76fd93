"""Writing an ONNX file with either of torch's two exporters."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx
import onnx_ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from secateurs._data import trees
from secateurs._data.calls import Call
from secateurs._data.heap import without_collection
from secateurs._data.models import throwaway
from secateurs._graph.trace.nodes import Trace
from secateurs._graph.trace.record import record
from secateurs._runtimes.onnxruntime.assumptions import SizeAssumptions, size_assumptions
from secateurs._runtimes.onnxruntime.axes import Axis, is_batch, length, resized
from secateurs._runtimes.onnxruntime.check import matches
from secateurs._runtimes.onnxruntime.empty_rows import attention_translations
from secateurs._runtimes.onnxruntime.grouped_matmul import TRANSLATIONS, GroupedMatmulCapture
from secateurs._runtimes.onnxruntime.packed_sequences import PackedSequenceTracing
from secateurs._runtimes.onnxruntime.sessions import Session
from secateurs._runtimes.onnxruntime.skipped_experts import ForcedBranches, harmless_branches
from secateurs._runtimes.onnxruntime.source import ExportSource
from secateurs._runtimes.onnxruntime.templates import (
    Recording,
    Template,
    can_be_template,
    edited_for,
    template_of,
)
from secateurs._runtimes.target import Target


@dataclass(frozen=True)
class Written:
    """What an exporter learnt, beside the file."""

    assumptions: SizeAssumptions = field(default_factory=SizeAssumptions)
    templates: tuple[Template, ...] = ()


class _Flat(nn.Module):
    """The model as a function from a list of tensors to a tuple of tensors."""

    def __init__(self, model: nn.Module, call: Call, modes: Sequence[TorchFunctionMode]) -> None:
        super().__init__()
        self.model = model
        # In closures, so that the exporters do not take their tensors for the module's.
        self._rebuild = lambda tensors: trees.refilled(call, tensors)
        self._modes = lambda: modes

    def forward(self, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        with ExitStack() as stack:
            for mode in self._modes():
                stack.enter_context(mode)
            outputs = trees.tensors(self._rebuild(tensors).apply(self.model))
        packed = (mode for mode in self._modes() if isinstance(mode, PackedSequenceTracing))
        return (*outputs, *(each for mode in packed for each in mode.padded))


def write_captured(
    source: ExportSource, axes: Sequence[Axis], file: Path, opset: int | None
) -> Written:
    """Export through `torch.export`, which is torch's default."""
    return _capture(source, axes, file, opset, [])


def write_without_skips(
    source: ExportSource, axes: Sequence[Axis], file: Path, opset: int | None
) -> Written:
    """Export through `torch.export` a model that skips the experts to which nothing is routed."""
    calls = [source.call, resized(source.call, dict.fromkeys(axes, 1))]
    if (forced := harmless_branches(source.model, calls)) is None:
        raise ValueError("it branches on the values of its tensors")
    assumptions = _capture(source, axes, file, opset, [ForcedBranches(forced)]).assumptions
    session = Session(file, Target())
    if not all(matches(source, session, call) for call in calls):
        raise ValueError("the exported file's outputs differ from PyTorch's")
    return Written(assumptions)


@without_collection()
def write_edited(
    templates: Sequence[Template], source: ExportSource, axes: Sequence[Axis], file: Path
) -> Written:
    """Edit the graph of an earlier export with these axes, whose topology is the same."""
    recording = Recording.of(record(source.model, _example(source, axes)))
    program = torch.onnx.ONNXProgram(edited_for(templates, source.model, recording), None)
    program.optimize()
    _save(program, source, axes, file)
    return Written()


@without_collection()
def _capture(
    source: ExportSource,
    axes: Sequence[Axis],
    file: Path,
    opset: int | None,
    modes: list[TorchFunctionMode],
) -> Written:
    # A mode turns off torch's fused paths, so only models that could need this one get it.
    if any(weight.ndim == 3 for weight in source.model.parameters()):
        modes = [GroupedMatmulCapture(), *modes]
    shapes = [
        {dim: torch.export.Dim.AUTO for axis in axes for n, dim in axis if n == number}
        for number in range(len(source.input_names))
    ]
    for recurrent in (torch.ops.aten.lstm.input, torch.ops.aten.gru.input):
        # What an earlier export left here would freeze the sequence length.
        recurrent._dispatch_cache.clear()
    program = torch.onnx.export(
        **_arguments(source, example := _example(source, axes), modes),
        dynamic_shapes=(shapes,) if axes else None,
        opset_version=opset,
        custom_translation_table=TRANSLATIONS | attention_translations(opset),
        optimize=False,
        verbose=False,
    )
    assert program is not None and program.exported_program is not None
    assumptions = size_assumptions(program.exported_program)
    templates = []
    if not assumptions.frozen and can_be_template(program.model):
        recording = Recording.of(record(source.model, example))
        templates.append(template_of(program.model, source.model, recording))
    program.optimize()
    for number, dim in assumptions.frozen:
        # The exporter declares an axis dynamic even where `len(x)` has frozen it in the graph.
        value = program.model.graph.inputs[number]
        shape = [*(value.shape or ())]
        shape[dim] = length(example, ((number, dim),))
        value.shape = onnx_ir.Shape(shape)
    _save(program, source, axes, file)
    return Written(assumptions, (*templates,))


def _save(
    program: torch.onnx.ONNXProgram, source: ExportSource, axes: Sequence[Axis], file: Path
) -> None:
    # The optimizer renames an input that is also an output.
    graph = program.model.graph
    inputs = zip(graph.inputs, source.input_names, strict=False)
    for value, name in (*inputs, *zip(graph.outputs, source.output_names, strict=False)):
        value.name = name
    _tidy(program.model)
    if any(node.op_type in ("LSTM", "GRU", "RNN") for node in program.model.graph):
        lengths = {length(source.call, axis) for axis in axes if not is_batch(axis)}
        _free_lengths(program.model.graph, lengths)
    program.save(file, external_data=False)


def write_traced(
    source: ExportSource, axes: Sequence[Axis], file: Path, opset: int | None
) -> Written:
    """Export through TorchScript, which takes packed sequences and detectors' post-processing."""
    example = _example(source, axes)
    if _reads_its_tensors(trace := record(source.model, example)):
        raise ValueError("Python code reads its tensors, and a trace would freeze their values")
    dynamic = {
        name: {dim: f"length_{k}" for k, axis in enumerate(axes) for n, dim in axis if n == number}
        for number, name in enumerate(source.input_names)
    }
    torch.onnx.export(
        **_arguments(source, example, [PackedSequenceTracing()] if _packs_sequences(trace) else []),
        f=str(file),
        dynamic_axes=dynamic,
        opset_version=opset,
        dynamo=False,
    )
    written = onnx_ir.load(file)
    while len(written.graph.outputs) > len(source.output_names):
        written.graph.outputs.pop()  # added for packed sequences
    RemoveUnusedNodesPass()(written)
    _tidy(written)
    onnx_ir.save(written, file)
    return Written()  # A trace records no assumptions.


def opset_of(file: Path) -> int:
    imports = onnx.load(file, load_external_data=False).opset_import
    return next(each.version for each in imports if not each.domain)


def _packs_sequences(trace: Trace) -> bool:
    return any(node.name == "_pack_padded_sequence" for node in trace.nodes)


def _reads_its_tensors(trace: Trace) -> bool:
    read = {value for node in trace.nodes if not node.outputs for value in node.inputs}
    read |= {value for value, _ in trace.escapes}
    # torch's recurrent layers read a packed sequence's batch sizes, and its exporter knows that.
    sizes = {node.outputs[1] for node in trace.nodes if node.name == "_pack_padded_sequence"}
    for node in trace.nodes:
        if node.name in ("select", "detach") and node.inputs[0] in sizes:
            sizes.update(node.outputs)
    return not trace.varying.isdisjoint(read - sizes)


def _example(source: ExportSource, axes: Sequence[Axis]) -> Call:
    """Return the call to export with. Both exporters take an axis of length 1 for a constant."""
    return resized(source.call, {axis: 2 for axis in axes if length(source.call, axis) == 1})


def _arguments(source: ExportSource, call: Call, modes: list[TorchFunctionMode]) -> dict[str, Any]:
    tensors = [each.clone(memory_format=torch.contiguous_format) for each in trees.tensors(call)]
    return {
        "model": _Flat(throwaway(source.model), call, modes).eval(),
        "args": (tensors,),
        "input_names": source.input_names,
        "output_names": source.output_names,
    }


def _free_lengths(graph: onnx_ir.Graph, lengths: set[int]) -> None:
    """Undeclare the example's length, which the exporter leaves after a recurrent layer."""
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
