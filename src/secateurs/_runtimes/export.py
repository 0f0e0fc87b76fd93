"""Exporting to ONNX, with as many dynamic axes as turn out to work."""

import io
import logging
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from secateurs._data import trees
from secateurs._data.calls import Call
from secateurs._data.isolation import seeded
from secateurs._data.models import throwaway
from secateurs._errors import SecateursError, summarise
from secateurs._runtimes.onnx_names import input_and_output_names
from secateurs._runtimes.sessions import Session
from secateurs._runtimes.target import Target
from secateurs._structure.surgery import plain

FILE_NAME = "model.onnx"


class Dynamic(IntEnum):
    NOTHING = 0
    BATCH = 1
    ALL = 2


class ExportError(SecateursError):
    """The model has no ONNX form that agrees with it."""


@dataclass(frozen=True)
class Export:
    """An ONNX file that has been checked against its model. It is deleted with this object."""

    folder: tempfile.TemporaryDirectory[str]
    dynamic: Dynamic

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


def export(model: nn.Module, call: Call, at_most: Dynamic = Dynamic.ALL) -> Export:
    """The file takes `call`, and other sizes too where the model allows it."""
    model = plain(model).cpu().eval()
    call = trees.mapped(Tensor.cpu, call)
    for dynamic in sorted((each for each in Dynamic if each <= at_most), reverse=True):
        exported = Export(tempfile.TemporaryDirectory(prefix="secateurs-"), dynamic)
        try:
            with _quiet():
                _write(model, call, exported)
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
    traced = call.resized(2) if exported.dynamic and call.size == 1 else call
    traced = traced if _torch_outputs(model, traced) else call
    tensors = [
        tensor.clone(memory_format=torch.contiguous_format) for tensor in trees.tensors(traced)
    ]
    free = [range(t.ndim if exported.dynamic == Dynamic.ALL else min(t.ndim, 1)) for t in tensors]
    shapes = [dict.fromkeys(dims, torch.export.Dim.AUTO) for dims in free]
    inputs, outputs = input_and_output_names(model, call, call.fresh().apply(throwaway(model)))
    for recurrent in (torch.ops.aten.lstm.input, torch.ops.aten.gru.input):
        # What an earlier export left here would freeze the sequence length.
        recurrent._dispatch_cache.clear()
    program = torch.onnx.export(
        _Flat(throwaway(model), traced).eval(),
        (tensors,),
        dynamic_shapes=(shapes,) if exported.dynamic else None,
        input_names=inputs,
        output_names=outputs,
        verbose=False,
    )
    assert program is not None
    _tidy(program.model)
    program.save(exported.file, external_data=False)

    session = Session(exported.file, Target())
    symbolic = [
        [not isinstance(n, int) for n in value.shape] for value in program.model.graph.inputs
    ]
    for variant in _variants(call, traced, symbolic):
        if expected := _torch_outputs(model, variant):
            _require_agreement(
                session.outputs(variant), expected, _torch_outputs(model, variant, 1)
            )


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


def _variants(call: Call, traced: Call, symbolic: list[list[bool]]) -> Iterator[Call]:
    """The example, and other sizes along the axes that the file claims to leave free."""
    yield call
    if any(flags[:1] == [True] for flags in symbolic):
        yield traced.resized(3 if call.size == 1 else 1)
    if not any(any(flags[1:]) for flags in symbolic):
        return
    for resize in (lambda n: n - 1 if n > 2 else n + 1, lambda n: n // 2 if n > 3 else 2 * n):
        tensors = []
        for tensor, flags in zip(trees.tensors(call), symbolic, strict=True):
            for dim in (dim for dim in range(1, tensor.ndim) if flags[dim]):
                length = tensor.shape[dim]
                tensor = tensor.index_select(dim, torch.arange(resize(length)) % length)
            tensors.append(tensor)
        yield trees.refilled(call, tensors)


def _torch_outputs(model: nn.Module, call: Call, seed: int = 0) -> list[Tensor]:
    """Empty if the model itself does not take inputs of this size."""
    try:
        with seeded(seed):
            return call.outputs(throwaway(model))
    except Exception:
        return []


def _require_agreement(actual: list[Tensor], expected: list[Tensor], again: list[Tensor]) -> None:
    for got, wanted, reseeded in zip(actual, expected, again, strict=True):
        if not torch.equal(wanted, reseeded):
            agrees = got.shape == wanted.shape  # a model that draws random numbers
        else:
            precision = torch.finfo(wanted.dtype).eps if wanted.is_floating_point() else 0.0
            scale = wanted.double().abs().nan_to_num(0, 0).max() if wanted.numel() else 0
            agrees = got.shape == wanted.shape and torch.allclose(
                got.double(), wanted.double(), 0, float(3 * precision**0.5 * scale), equal_nan=True
            )
        if not agrees:
            raise ValueError("the exported file's outputs differ from PyTorch's")


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter logs, warns and prints whole graphs, also about attempts that we recover from."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    sink = io.StringIO()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(sink), redirect_stdout(sink):
            yield
    finally:
        logging.disable(level)
