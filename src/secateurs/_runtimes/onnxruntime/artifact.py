"""An exported ONNX file together with the module that it came from."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from secateurs._data import trees
from secateurs._data.calls import Call, checked_outputs
from secateurs._data.devices import device_of, to_working_device
from secateurs._data.models import own_copy, throwaway
from secateurs._data.scratch import Scratch
from secateurs._errors import SecateursError
from secateurs._runtimes.onnxruntime.deployed import deploy
from secateurs._runtimes.onnxruntime.export import FILE_NAME, Export, export, traced_cnn
from secateurs._runtimes.onnxruntime.exporters import opset_of
from secateurs._runtimes.onnxruntime.module import OnnxModule
from secateurs._runtimes.onnxruntime.save_options import converted
from secateurs._runtimes.onnxruntime.sessions import Session
from secateurs._runtimes.protocol import ModuleArtifact, Quantization
from secateurs._runtimes.saving import Saved, SaveOptions, copy_files
from secateurs._runtimes.timing import Run
from secateurs._runtimes.workload import Workload

_RAN_IN_TORCH = "model.onnx does not take every shape in these examples; those ran in PyTorch."


_OTHER_CALL = "model.onnx holds another call of the model than the one whose figures these are."


@dataclass(frozen=True, eq=False, kw_only=True)
class OnnxArtifact(ModuleArtifact):
    exported: Export

    @property
    def size(self) -> int:
        return self.exported.size

    @property
    def notes(self) -> tuple[str, ...]:
        return self.exported.notes

    def session(self) -> Session:
        return Session(self.exported.file, self.target)

    def with_model(self, model: nn.Module) -> Self:
        exported = export(model, self.call, self.exported)
        built = replace(
            self, model=model, exported=exported, quantization=None, int8_layers=frozenset()
        )
        return built.on_accepted_calls()

    def on_accepted_calls(self) -> Self:
        """Leave the calls that the file's fixed axes refuse out of the workload."""
        if len(self.workload.calls) == 1:
            return self
        return replace(self, workload=self.workload.accepted(self.session().takes))

    def quick_draft(self, model: nn.Module) -> Self | None:
        """For a CNN, torch's older exporter writes the same layers in a fraction of the time."""
        if self.exported.is_float16 or len(self.workload.calls) > 1:
            return None
        exported = traced_cnn(model, self.call)
        return replace(self, model=model, exported=exported) if exported else None

    def runs(self, workload: Workload, at_its_best: bool = False) -> list[Run]:
        """With its axes fixed, the runtime folds the shape arithmetic and fuses more operators."""
        lengths = self.constant_lengths(workload) if at_its_best else None
        session = Session(self.exported.file, self.target, lengths)
        return [*map(session.opened, workload.calls)]

    def constant_lengths(self, workload: Workload) -> dict[str, int]:
        """Return the dynamic axes that have one length in all the calls."""
        lengths = defaultdict(set)
        for call in workload.calls:
            for names, tensor in zip(self._input_shapes, trees.tensors(call), strict=True):
                for name, length in zip(names, tensor.shape, strict=True):
                    lengths[name].add(length)
        return {x: min(own) for x, own in lengths.items() if isinstance(x, str) and len(own) == 1}

    @cached_property
    def _input_shapes(self) -> list[list[str | int | None]]:
        return self.session().input_shapes

    def save(self, folder: Path, options: SaveOptions) -> Saved:
        return deploy(self.model, *self.export_for(options), folder, options)

    def export_for(self, options: SaveOptions) -> tuple[Export, list[str]]:
        """Return the measured file if it still fits the options, or else another."""
        if options.call and self.quantization:
            raise SecateursError(
                "The quantized file holds the call that shrink was given, and can take no other. "
                "Save it without inputs= and forward=."
            )
        if options.call:
            return _new_export(self.model, self.call, options), [_OTHER_CALL]
        if options.opset in (None, own := opset_of(self.exported.file)):
            return self.exported, []
        notes = [f"The figures are of the same model in opset {own}."]
        if self.quantization:
            return converted(self.exported, self.call, options.opset or own), notes
        # The measured file has been checked on the data, so a new one gets the same axes.
        return export(own_copy(self.model), self.call, self.exported, options.opset), notes

    def saved_in(self, folder: Path, model: nn.Module, is_quantized: bool) -> Self:
        exported = replace(self.exported, folder=Scratch())
        copy_files(folder.glob(f"{FILE_NAME}*"), exported.folder.path)
        quantization = Quantization("as saved") if is_quantized else None
        return replace(self, model=model, exported=exported, quantization=quantization)

    def predictor(self, divisible: bool) -> "_FilePredictor":
        return _FilePredictor(self, divisible)

    def as_module(self) -> nn.Module:
        if self.quantization is None:
            return own_copy(self.model)
        with torch.no_grad():
            like = self.call.fresh().apply(throwaway(self.model))
        return OnnxModule(self.exported.file, self.target, like)


def save_export(model: nn.Module, call: Call, folder: Path, options: SaveOptions) -> Saved:
    """Export a model that has no measured file."""
    notes = [_OTHER_CALL] if options.call else []
    return deploy(model, _new_export(model, call, options), notes, folder, options)


def _new_export(model: nn.Module, call: Call, options: SaveOptions) -> Export:
    model = to_working_device(own_copy(model))
    if options.call:
        call = trees.mapped(lambda tensor: tensor.to(device_of(model)), options.call)
        checked_outputs(call, model)
    return export(model, call, opset=options.opset, keep_float16=True)


class _FilePredictor:
    """Runs the file where it takes the call's shapes, and otherwise the module."""

    def __init__(self, artifact: OnnxArtifact, divisible: bool) -> None:
        self._model, self._session = throwaway(artifact.model), artifact.session()
        self._batch_size, self._divisible = artifact.call.size, divisible
        # Dynamic int8 takes one range for a whole batch, so its outputs depend on the batch size.
        self._prefers_parts = bool(artifact.int8_layers)
        self._batch_axes: list[int | None] | None = None
        self.notes: list[str] = []

    def __call__(self, call: Call) -> list[Tensor]:
        takes_whole = self._session.takes(call)
        if (self._prefers_parts or not takes_whole) and (outputs := self._in_parts(call)):
            return outputs
        if takes_whole:
            return self._session.outputs(call)
        self.notes = [_RAN_IN_TORCH]
        return call.outputs(self._model)

    def _in_parts(self, call: Call) -> list[Tensor] | None:
        """Run the call at the timed batch size. Return None if it cannot be divided so."""
        size = self._batch_size
        if not self._divisible or call.size == size or not self._session.takes(call.resized(size)):
            return None
        if self._batch_axes is None:
            one, more = (call.resized(n).outputs(self._model) for n in (size, size + 1))
            self._batch_axes = [*map(_batch_axis, one, more)]
        axes = [axis for axis in self._batch_axes if axis is not None]
        if len(axes) < len(self._batch_axes):
            return None
        starts = range(0, call.size, size)
        parts = [call.rows([(start + n) % call.size for n in range(size)]) for start in starts]
        columns = zip(*map(self._session.outputs, parts), strict=True)
        try:
            return [
                torch.cat(column, axis).narrow(axis, 0, call.size)
                for column, axis in zip(columns, axes, strict=True)
            ]
        except RuntimeError:  # The outputs' shapes depend on the inputs' values.
            return None


def _batch_axis(output: Tensor, with_one_more: Tensor) -> int | None:
    growth = [
        after - before for before, after in zip(output.shape, with_one_more.shape, strict=False)
    ]
    return growth.index(1) if sorted(growth) == [*[0] * (len(growth) - 1), 1] else None
