"""Exporting to ONNX, with as many dynamic axes as turn out to work."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from secateurs._data import trees
from secateurs._data.calls import Call
from secateurs._data.isolation import quiet
from secateurs._data.models import throwaway
from secateurs._errors import SecateursError, summarise
from secateurs._metrics.closeness import close
from secateurs._runtimes.free_axes import (
    Axis,
    free_axes,
    length,
    outputs_if_accepted,
    resized,
    variants,
)
from secateurs._runtimes.onnx_names import input_and_output_names
from secateurs._runtimes.sessions import Session
from secateurs._runtimes.target import Target
from secateurs._structure.surgery import plain

FILE_NAME = "model.onnx"


class ExportError(SecateursError):
    """The model has no ONNX form that agrees with it."""


@dataclass(frozen=True)
class Export:
    """An ONNX file that has been checked against its model. It is deleted with this object."""

    folder: tempfile.TemporaryDirectory[str]
    axes: list[Axis]  # that are dynamic

    @property
    def file(self) -> Path:
        return Path(self.folder.name, FILE_NAME)

    @property
    def files(self) -> list[Path]:
        """A model of more than 1.5 GB has its weights in a second file."""
        return list(self.file.parent.iterdir())

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files)


def export(model: nn.Module, call: Call, like: Export | None = None) -> Export:
    """The file takes `call`, and other sizes too where the model and the exporter allow it."""
    model = plain(model).cpu().eval()
    call = trees.mapped(Tensor.cpu, call)
    with quiet():
        free = free_axes(model, call) if like is None else like.axes
        for axes in dict.fromkeys([tuple(free), tuple(axis for axis in free if axis[0] == 0), ()]):
            exported = Export(tempfile.TemporaryDirectory(prefix="secateurs-"), list(axes))
            try:
                _write(model, call, exported)
                _check(model, call, exported)
                return exported
            except OSError:
                raise
            except Exception as error:
                exported.folder.cleanup()
                failure = error
    cause = failure.__cause__ or failure
    raise ExportError(f"The model does not export to ONNX ({summarise(cause)}).") from failure


class _Flat(nn.Module):
    """The model as a function from a list of tensors to a tuple of tensors."""

    def __init__(self, model: nn.Module, call: Call) -> None:
        super().__init__()
        self.model = model
        self._rebuild = lambda tensors: trees.refilled(call, tensors)

    def forward(self, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        return tuple(trees.tensors(self._rebuild(tensors).apply(self.model)))


def _write(model: nn.Module, call: Call, exported: Export) -> None:
    # Tracing takes an axis of length 1 for a constant.
    traced = resized(call, {axis: 2 for axis in exported.axes if length(call, axis) == 1})
    tensors = [each.clone(memory_format=torch.contiguous_format) for each in trees.tensors(traced)]
    shapes = [
        {dim: torch.export.Dim.AUTO for dim, numbers in exported.axes if number in numbers}
        for number in range(len(tensors))
    ]
    inputs, outputs = input_and_output_names(model, call, call.fresh().apply(throwaway(model)))
    for recurrent in (torch.ops.aten.lstm.input, torch.ops.aten.gru.input):
        # What an earlier export left here would freeze the sequence length.
        recurrent._dispatch_cache.clear()
    program = torch.onnx.export(
        _Flat(throwaway(model), traced).eval(),
        (tensors,),
        dynamic_shapes=(shapes,) if exported.axes else None,
        input_names=inputs,
        output_names=outputs,
        verbose=False,
    )
    assert program is not None
    _tidy(program.model)
    program.save(exported.file, external_data=False)


def _tidy(model: Any) -> None:
    """Name the batch axis, and drop the stack traces, which hold the author's file paths."""
    first = model.graph.inputs[0].shape
    batch = first[0] if first and not isinstance(first[0], int) else None
    for graph in (*model.graphs(), *model.functions.values()):
        values = [*graph.inputs, *getattr(graph, "initializers", {}).values()]
        values += [value for node in graph for value in node.outputs]
        for holder in (model, graph, *graph, *values):
            holder.metadata_props.clear()
            holder.doc_string = None
        for value in values:
            if batch is not None and value.shape is not None:
                value.shape = type(value.shape)(["batch" if n == batch else n for n in value.shape])


def _check(model: nn.Module, call: Call, exported: Export) -> None:
    """On the example, and at other lengths, where the exporter may have assumed too much."""
    session = Session(exported.file, Target())
    batch = [axis for axis in exported.axes if axis[0] == 0]
    others = [axis for axis in exported.axes if axis[0] != 0]
    calls = [call, *(each for axes in (batch, others) if axes for each in variants(call, axes))]
    # Other values too, in case the exporter has taken some that it saw for constants.
    rolled = trees.mapped(lambda t: t.roll(1) if t.is_floating_point() else t, call)
    for each in (*{each.outline(): each for each in calls}.values(), rolled):
        if each is not call and not session.takes(each):
            continue
        if not (expected := outputs_if_accepted(model, each)):
            continue
        for number, (got, wanted) in enumerate(zip(session.outputs(each), expected, strict=True)):
            if not close(got, wanted, slack=3):
                is_random = not torch.equal(
                    outputs_if_accepted(model, each, seed=1)[number], wanted
                )
                if got.shape != wanted.shape or not is_random:
                    raise ValueError("the exported file's outputs differ from PyTorch's")
