"""Exporting to ONNX, with as many dynamic axes as turn out to work."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import torch
from torch import Tensor, nn

from secateurs._data import trees
from secateurs._data.calls import Call
from secateurs._data.closeness import close
from secateurs._data.distributions import unvalidated
from secateurs._data.isolation import quiet
from secateurs._data.scratch import Scratch
from secateurs._errors import SecateursError, summarise
from secateurs._graph.surgery.apply import plain
from secateurs._runtimes.onnxruntime.exporters import opset_of, write_captured, write_traced
from secateurs._runtimes.onnxruntime.free_axes import (
    Axis,
    free_axes,
    outputs_if_accepted,
    variants,
)
from secateurs._runtimes.onnxruntime.sessions import Session
from secateurs._runtimes.target import Target

FILE_NAME = "model.onnx"

Axes = tuple[Axis, ...]
Writer = Callable[[nn.Module, Call, Axes, Path, int | None], None]


class ExportError(SecateursError):
    """The model has no ONNX form that agrees with it."""


@dataclass(frozen=True)
class Export:
    """An ONNX file that has been checked against its model. It is deleted with this object."""

    folder: Scratch
    axes: Axes  # that are dynamic
    write: Writer
    notes: tuple[str, ...] = ()  # for the report

    @property
    def file(self) -> Path:
        return self.folder.path / FILE_NAME

    @property
    def files(self) -> list[Path]:
        """A model of more than 1.5 GB has its weights in a second file."""
        return list(self.file.parent.iterdir())

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files)


def export(
    model: nn.Module,
    call: Call,
    like: Export | None = None,
    opset: int | None = None,
    others: Sequence[Call] = (),
) -> Export:
    """The file takes `call`, and other sizes too where the model and the exporter allow it.

    `others` are calls from the user's data with other shapes, on which the file is checked too.
    """
    model = plain(model).cpu().eval()
    call, others = trees.mapped(Tensor.cpu, (call, tuple(others)))
    failures: list[BaseException] = []
    with quiet(), unvalidated():
        free = tuple(free_axes(model, call)) if like is None else like.axes
        for write, axes in _attempts(free, like):
            exported = Export(Scratch(), axes, write)
            try:
                write(model, call, axes, exported.file, opset)
                if opset and opset_of(exported.file) != opset:
                    raise ValueError(f"some of its operators have no form in opset {opset}")
                _check(model, call, exported, others)
                return exported
            except OSError:
                raise
            except Exception as error:
                exported.folder.close()
                failures.append(error.__cause__ or error)
    message = f"The model does not export to ONNX ({summarise(failures[0])})."
    raise ExportError(message) from failures[0]


def _attempts(free: Axes, like: Export | None) -> Iterable[tuple[Writer, Axes]]:
    """Any exporter that keeps the batch dynamic comes before any that does not."""
    writers = (write_captured, write_traced)
    batch = tuple(axis for axis in free if axis[0] == 0)
    attempts = [*product(writers, filter(None, (free, batch))), *product(writers, [()])]
    return dict.fromkeys([(like.write, like.axes), *attempts] if like else attempts)


def _check(model: nn.Module, call: Call, exported: Export, from_data: Sequence[Call]) -> None:
    """On the example, and at other lengths, where the exporter may have assumed too much."""
    session = Session(exported.file, Target())
    batch = [axis for axis in exported.axes if axis[0] == 0]
    others = [axis for axis in exported.axes if axis[0] != 0]
    calls = [call, *(each for axes in (batch, others) if axes for each in variants(call, axes))]
    # Other values too, in case the exporter has taken some that it saw for constants.
    rolled = trees.mapped(lambda t: t.roll(1) if t.is_floating_point() else t, call)
    for each in (*{each.outline(): each for each in calls}.values(), rolled, *from_data):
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
