"""Exporting to ONNX. An input axis is dynamic only if the file is right at other lengths."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import nn

from secateurs._data import trees
from secateurs._data.calls import Call
from secateurs._data.distributions import unvalidated
from secateurs._data.isolation import freeing_copies, silenced
from secateurs._data.scratch import Scratch
from secateurs._errors import summarise
from secateurs._graph.trace.record import record
from secateurs._runtimes.onnxruntime.assumptions import SizeAssumptions
from secateurs._runtimes.onnxruntime.axes import Axis, is_batch, length, variable_axes
from secateurs._runtimes.onnxruntime.check import (
    AxisCheck,
    check_axes,
    matches_example,
    matches_nearby,
)
from secateurs._runtimes.onnxruntime.exporters import (
    Written,
    opset_of,
    write_captured,
    write_edited,
    write_traced,
    write_without_skips,
)
from secateurs._runtimes.onnxruntime.interface import declared_axes, restore_interface
from secateurs._runtimes.onnxruntime.sessions import Session
from secateurs._runtimes.onnxruntime.source import ExportSource, half_types, in_float32, on_cpu
from secateurs._runtimes.onnxruntime.templates import Template
from secateurs._runtimes.protocol import ExportError
from secateurs._runtimes.target import Target

FILE_NAME = "model.onnx"

Axes = tuple[Axis, ...]
Writer = Callable[[ExportSource, Axes, Path, int | None], Written]
_WRITERS = (write_captured, write_without_skips, write_traced)
# Those that both exporters write alike.
_CNN_OPERATORS = {
    *("conv2d", "batch_norm", "linear", "add", "mul", "cat", "mean", "dropout"),
    *("relu", "relu6", "hardtanh", "leaky_relu", "silu", "sigmoid", "hardswish", "hardsigmoid"),
    *(
        "max_pool2d",
        "avg_pool2d",
        "adaptive_avg_pool2d",
        "upsample_bilinear2d",
        "upsample_nearest2d",
    ),
    *("flatten", "view", "reshape", "zeros_like", "new_zeros"),
}


@dataclass(frozen=True)
class Export:
    """An ONNX file that has been checked against its model. It is deleted with this object."""

    folder: Scratch
    axes: Axes  # the dynamic ones
    write: Writer
    notes: tuple[str, ...] = ()  # for the report
    is_float16: bool = False
    templates: list[Template] = field(default_factory=list)  # its own, and those of its cuts

    @property
    def file(self) -> Path:
        return self.folder.path / FILE_NAME

    @property
    def files(self) -> list[Path]:
        """Return all its files. A model of more than 1.5 GB has its weights in a second one."""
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
    keep_float16: bool = False,
) -> Export:
    """Write a file that takes `call`, and other sizes too wherever it is right at them.

    Args:
        model: The module, which is left as it is.
        call: The example. An axis that cannot be dynamic keeps its length in this call.
        like: The export of the model that this one was cut from. Its exporter and its axes are
            used again, with a shorter check. A topology that it has met is not exported again.
        opset: The version of ONNX's operators, if not the exporter's own.
        others: Calls from the data with other shapes, on which the file is checked too.
        keep_float16: Leave a float16 model in float16 if it exports so, as suits a GPU.
    """
    failures: list[BaseException] = []
    with freeing_copies(model), silenced(), unvalidated(), _collecting(failures):
        source = on_cpu(model, call, tuple(others))
        types = half_types(source)
        keeps = types == {torch.float16} and (like.is_float16 if like else keep_float16)
        if keeps and (exported := _Exporter(source, opset, failures).run(like)):
            return replace(exported, is_float16=True)
        source = in_float32(source) if types else source
        if exported := _Exporter(source, opset, failures).run(like):
            return exported
    raise ExportError(
        f"The model does not export to ONNX ({summarise(failures[0])}). Rewrite that step with "
        "operators that ONNX has, or leave it out with forward=."
    ) from failures[0]


def traced_cnn(model: nn.Module, call: Call) -> Export | None:
    """Write an unchecked file with fixed shapes. Return None if it is more than a plain CNN."""
    if not any(isinstance(module, nn.Conv2d) for module in model.modules()):
        return None
    with silenced(), _collecting([]):
        source, exported = on_cpu(model, call, ()), Export(Scratch(), (), write_traced)
        if not half_types(source) and all(
            x.name in _CNN_OPERATORS for x in record(source.model, source.call).nodes
        ):
            with freeing_copies(model):
                write_traced(source, (), exported.file, None)
            return exported
    return None


class _Exporter:
    """Tries torch's exporters, and fixes the axes on which their files turn out to be wrong."""

    def __init__(
        self, source: ExportSource, opset: int | None, failures: list[BaseException]
    ) -> None:
        self._source, self._opset, self._failures = source, opset, failures
        self._assumptions: list[SizeAssumptions] = []
        self._wrong_at: dict[Axis, int] = {}

    def run(self, like: Export | None) -> Export | None:
        if like and (exported := self._repeat(like)):
            return exported
        source = self._source
        variable = variable_axes(source.model, source.call, source.others)
        variable = declared_axes(source.interface, variable) if source.interface else variable
        exported = self._with_dynamic_axes(variable)
        for write in _WRITERS:
            exported = exported or self._narrowed(write, ())
        if exported is None:
            return None
        fixed = self._fixed_notes(exported, variable)
        return replace(exported, notes=(*source.notes, *fixed, *exported.notes))

    def _with_dynamic_axes(self, variable: Axes) -> Export | None:
        """Return the first file with a dynamic batch and dynamic data sizes, or else the best."""
        calls = (self._source.call, *self._source.others)
        batch = tuple(filter(is_batch, variable))
        needed = {*batch, *(a for a in variable if len({length(call, a) for call in calls}) > 1)}
        found = []
        for write in _WRITERS:
            choices = filter(None, dict.fromkeys([variable, batch]))
            if exported := next(filter(None, (self._narrowed(write, a) for a in choices)), None):
                found.append(exported)
                if needed <= set(exported.axes):
                    break
        return max(found, key=lambda each: len(needed.intersection(each.axes)), default=None)

    def _repeat(self, like: Export) -> Export | None:
        def edit(source: ExportSource, axes: Axes, file: Path, opset: int | None) -> Written:
            return write_edited(like.templates, source, axes, file)

        for write in [edit] * bool(like.templates and not self._opset) + [like.write]:
            with _collecting([] if write is edit else self._failures):
                exported, session = self._write(write, like.axes)
                if (
                    exported.axes == like.axes
                    and matches_example(self._source, session)
                    and matches_nearby(self._source, session, like.axes)
                ):
                    like.templates.extend(() if self._opset else exported.templates)
                    return replace(exported, write=like.write, notes=like.notes)
        return None

    def _narrowed(self, write: Writer, axes: Axes) -> Export | None:
        """Export again and again, each time without the axes that were wrong."""
        with _collecting(self._failures):
            while True:
                exported, session = self._write(write, axes)
                if not session.takes(self._source.call) and exported.axes != axes:
                    axes = exported.axes  # the exporter fixed a batch of 1 at 2
                    continue
                if not matches_example(self._source, session):
                    raise ValueError("the exported file's outputs differ from PyTorch's")
                checks = check_axes(self._source, session, exported.axes, self._assumptions)
                wrong = {axis: each.wrong_at for axis, each in checks.items() if each.wrong_at}
                if not wrong:
                    return replace(exported, notes=tuple(self._limit_notes(checks)))
                self._wrong_at = wrong | self._wrong_at
                axes = tuple(axis for axis in exported.axes if axis not in wrong)
        return None

    def _write(self, write: Writer, axes: Axes) -> tuple[Export, Session]:
        """Return the file with those of the axes that the exporter left dynamic."""
        exported = Export(Scratch(), axes, write)
        try:
            written = write(self._source, axes, exported.file, self._opset)
            self._assumptions.append(written.assumptions)
            exported.templates.extend(written.templates)
            if self._source.interface:
                restore_interface(exported.file, self._source.interface)
            if self._opset and opset_of(exported.file) != self._opset:
                raise ValueError(f"some of its operators have no form in opset {self._opset}")
            session = Session(exported.file, Target())
        except BaseException:
            exported.folder.close()  # the traceback would keep it alive
            raise
        if len(shapes := session.input_shapes) != len(self._source.input_names):
            raise ValueError("the exporter left out an input that the model does not use")
        dynamic = (a for a in axes if any(not isinstance(shapes[n][dim], int) for n, dim in a))
        return replace(exported, axes=tuple(dynamic)), session

    def _fixed_notes(self, exported: Export, variable: Axes) -> Iterator[str]:
        """Name the fixed axes, other than those whose length the model's layers set."""
        source = self._source
        fixed = [axis for axis in variable if axis not in exported.axes]
        for axis in fixed:
            reason = "the exporter could not make it dynamic"
            if axis in self._wrong_at:
                reason = f"a dynamic one did not match the model at {self._wrong_at[axis]}"
            yield self._fixed_note(axis, reason)
        first = ((0, 0),)
        has_rows = source.input_names and trees.tensors(source.call)[0].ndim
        if has_rows and not (any(map(is_batch, variable)) or source.interface):
            yield self._fixed_note(first, "the model takes no other")

    def _fixed_note(self, axis: Axis, reason: str) -> str:
        size = length(self._source.call, axis)
        return f"In model.onnx, {self._name(axis)} is fixed at length {size}, because {reason}."

    def _limit_notes(self, checks: dict[Axis, AxisCheck]) -> Iterator[str]:
        for axis, check in checks.items():
            if check.refused_at:
                yield (
                    f"model.onnx raises an error at some lengths of {self._name(axis)} that the "
                    f"model takes, such as {check.refused_at}."
                )
            if check.unchecked_at:
                yield (
                    f"The model may take another path once {self._name(axis)} reaches length "
                    f"{check.unchecked_at}, which was too large to check model.onnx at."
                )

    def _name(self, axis: Axis) -> str:
        names = [f"axis {dim} of '{self._source.input_names[number]}'" for number, dim in axis]
        return names[0] + (f" (with {', '.join(names[1:])})" if names[1:] else "")


@contextmanager
def _collecting(failures: list[BaseException]) -> Iterator[None]:
    """Add an error to `failures` and carry on. A full disk is no reason to try another way."""
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        while isinstance(error, torch.onnx.OnnxExporterError) and isinstance(
            error.__cause__, Exception
        ):
            error = error.__cause__
        failures.append(error)
