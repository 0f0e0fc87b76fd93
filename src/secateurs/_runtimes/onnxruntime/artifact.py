"""An exported ONNX file together with the module that it came from."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from secateurs._data import trees
from secateurs._data.calls import Call, checked_outputs
from secateurs._data.devices import device_of, with_float64
from secateurs._data.models import own_copy, throwaway
from secateurs._data.parts import Join, in_parts, join_for
from secateurs._data.scratch import Scratch
from secateurs._errors import SecateursError, summarise
from secateurs._graph.surgery.resize import Resize
from secateurs._runtimes.onnxruntime.deployed import deploy
from secateurs._runtimes.onnxruntime.export import FILE_NAME, Export, export, traced_cnn
from secateurs._runtimes.onnxruntime.exporters import opset_of
from secateurs._runtimes.onnxruntime.given import GivenFile
from secateurs._runtimes.onnxruntime.module import OnnxModule
from secateurs._runtimes.onnxruntime.resizing import write_resized
from secateurs._runtimes.onnxruntime.save_options import converted
from secateurs._runtimes.onnxruntime.sessions import Session, fits
from secateurs._runtimes.protocol import ExportError, ModuleArtifact, Quantization
from secateurs._runtimes.saving import Saved, SaveOptions, copy_files
from secateurs._runtimes.target import Target
from secateurs._runtimes.turns import Run
from secateurs._runtimes.workload import Workload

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
        session = Session(self.exported.file, self.target)
        vars(self).setdefault("input_shapes", session.input_shapes)  # A large file opens slowly.
        return session

    def with_model(self, model: nn.Module) -> Self:
        exported = export(model, self.call, self._template, others=self.workload.others)
        built = replace(
            self, model=model, exported=exported, quantization=None, int8_layers=frozenset()
        )
        return built if exported.axes == self.exported.axes else built.taking_the_workload()

    @cached_property
    def _template(self) -> Export:
        """The export that those of cuts follow. A user's own file gets one only when it is cut."""
        if not isinstance(self.exported, GivenFile):
            return self.exported
        others, is_float16 = self.workload.others, self.exported.is_float16
        return export(own_copy(self.model), self.call, others=others, keep_float16=is_float16)

    @cached_property
    def why_not_cut(self) -> str | None:
        try:
            _ = self._template
        except ExportError as error:
            cause = summarise(error.__cause__ or error)
            return f"The file cannot be cut, since PyTorch cannot export its graph ({cause})."
        return None

    def taking_the_workload(self) -> Self:
        """Raise `ExportError` unless the file takes the timed calls, and all sizes in the data."""
        predictor = self.predictor(False)
        for call in (*self.workload.calls, *self.workload.others):
            predictor.parts(call)
        return self

    def quick_draft(self, model: nn.Module) -> Self | None:
        """For a CNN, torch's older exporter writes the same layers in a fraction of the time."""
        if self.exported.is_float16 or len(self.workload.calls) > 1:
            return None
        exported = traced_cnn(model, self.call)
        return replace(self, model=model, exported=exported) if exported else None

    def only_to_time(self) -> Self:
        """The module keeps only its shapes, unless a profile must run it to predict the time."""
        model = throwaway(self.model)
        for weight in () if self.target.profile else model.parameters():
            weight.data = weight.new_zeros(()).expand_as(weight)
        return replace(self, model=model)

    def with_resize(self, model: nn.Module, resize: Resize) -> Self | None:
        exported = replace(self.exported, folder=Scratch())
        if isinstance(exported, GivenFile):
            return None
        if not write_resized(self.exported.file, resize, exported.file):
            return None
        resized = replace(self, model=model, exported=exported)
        with suppress(Exception):  # A file may refuse some sizes that its model takes.
            resized.session().outputs(self.call)
            return resized
        return None

    def runs(self, workload: Workload, at_its_best: bool = False) -> list[Run]:
        """With its axes fixed, the runtime folds the shape arithmetic and fuses more operators."""
        lengths = self.constant_lengths(workload) if at_its_best else None
        session = Session(self.exported.file, self.target, lengths)
        return [*map(session.opened, workload.calls)]

    def constant_lengths(self, workload: Workload) -> dict[str, int]:
        """Return the dynamic axes that have one length in all the calls."""
        lengths = defaultdict(set)
        for call in workload.calls:
            for names, tensor in zip(self.input_shapes, trees.tensors(call), strict=True):
                for name, length in zip(names, tensor.shape, strict=True):
                    lengths[name].add(length)
        return {x: min(own) for x, own in lengths.items() if isinstance(x, str) and len(own) == 1}

    @cached_property
    def input_shapes(self) -> list[list[str | int | None]]:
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
            return _new_export(self.model, self.workload, options), [_OTHER_CALL]
        if options.opset is None or options.opset == (own := opset_of(self.exported.file)):
            return self.exported, []
        notes = [f"The figures are of the same model in opset {own}."]
        if self.quantization or isinstance(self.exported, GivenFile):
            return converted(self.exported, self.call, options.opset), notes
        # The measured file has been checked on the data, so a new one gets the same axes.
        return export(own_copy(self.model), self.call, self.exported, options.opset), notes

    def saved_in(self, folder: Path, model: nn.Module, precision: str | None) -> Self:
        exported = replace(self.exported, folder=Scratch())
        copy_files(folder.glob(f"{FILE_NAME}*"), exported.folder.path)
        quantization = Quantization(precision) if precision else None
        return replace(self, model=model, exported=exported, quantization=quantization)

    def predictor(self, divisible: bool) -> "_FilePredictor":
        return _FilePredictor(self, divisible)

    def as_module(self) -> nn.Module:
        if self.quantization is None:
            return own_copy(self.model)
        with torch.no_grad():
            like = self.call.fresh().apply(throwaway(self.model))
        return OnnxModule(self.exported.file, self.target, like)


def save_export(model: nn.Module, workload: Workload, folder: Path, options: SaveOptions) -> Saved:
    """Export a model that has no measured file."""
    exported = _new_export(model, workload, options)
    if not options.call:
        built = OnnxArtifact(model=model, workload=workload, target=Target(), exported=exported)
        built.taking_the_workload()
    return deploy(model, exported, [_OTHER_CALL] if options.call else [], folder, options)


def _new_export(model: nn.Module, workload: Workload, options: SaveOptions) -> Export:
    model, call, others = with_float64(own_copy(model)), workload.calls[0], workload.others
    if options.call:
        call, others = trees.mapped(lambda tensor: tensor.to(device_of(model)), options.call), ()
        checked_outputs(call, model)
    return export(model, call, opset=options.opset, others=others, keep_float16=True)


class _FilePredictor:
    """Runs the file, dividing a call into those of the timed size where that is needed."""

    def __init__(self, artifact: OnnxArtifact, divisible: bool) -> None:
        self._artifact = artifact
        self._divisible = divisible or artifact.workload.divisible
        # Dynamic int8 takes one range for a whole batch, so its outputs depend on the batch size.
        self._prefers_parts = divisible and bool(artifact.int8_layers)

    def __call__(self, call: Call) -> list[Tensor]:
        session = self._session
        if (parts := self.parts(call))[0] is not call:
            assert self._join
            outputs = [*map(session.outputs, parts)]
            with suppress(RuntimeError):  # The outputs' shapes may depend on the inputs' values.
                return self._join(outputs, call.size)
            if not self._takes(call):
                raise self._refusal(call)
        return session.outputs(call)

    def parts(self, call: Call) -> list[Call]:
        """Return the calls in which the file runs this one, or raise `ExportError`."""
        takes, size = self._takes, self._artifact.call.size
        if self._divisible and call.size != size and (self._prefers_parts or not takes(call)):
            parts = in_parts(call, size)
            if all(map(takes, parts)) and self._join:
                return parts
        if not takes(call):
            raise self._refusal(call)
        return [call]

    def _takes(self, call: Call) -> bool:
        return fits(self._artifact.input_shapes, call)

    @cached_property
    def _session(self) -> Session:
        return self._artifact.session()

    @cached_property
    def _join(self) -> Join | None:
        return join_for(throwaway(self._artifact.model), self._artifact.call)

    def _refusal(self, call: Call) -> ExportError:
        artifact = self._artifact
        if len(trees.tensors(call)) != len(trees.tensors(artifact.call)):
            remedy = "A file has a fixed list of inputs, so give every call the same arguments."
        else:
            remedy = "Give all the calls that size, or rewrite the step that depends on it."
        what = (
            f"{artifact.file_name} would take {artifact.call.describe()}, but not the data's "
            f"{call.describe()}."
        )
        return ExportError(" ".join([what, *artifact.notes, remedy]))
