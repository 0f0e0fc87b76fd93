"""An exported ONNX file together with the module that it came from."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from secateurs._data import trees
from secateurs._data.calls import Call
from secateurs._data.models import own_copy, throwaway
from secateurs._runtimes.onnxruntime.export import Export, export, traced_cnn
from secateurs._runtimes.onnxruntime.module import OnnxModule
from secateurs._runtimes.onnxruntime.sessions import Session
from secateurs._runtimes.protocol import Quantization
from secateurs._runtimes.target import Target
from secateurs._runtimes.timing import Run

_RAN_IN_TORCH = "model.onnx does not take every shape in these examples; those ran in PyTorch."


@dataclass(frozen=True, eq=False)
class OnnxArtifact:
    model: nn.Module
    call: Call
    target: Target
    exported: Export
    quantization: Quantization | None = None  # of the file; the module is always in float
    int8_layers: frozenset[str] = frozenset()

    @property
    def timed_call(self) -> Call:
        return self.call

    @property
    def size(self) -> int:
        return self.exported.size

    @property
    def notes(self) -> tuple[str, ...]:
        return self.exported.notes

    def session(self) -> Session:
        return Session(self.exported.file, self.target)

    def with_model(self, model: nn.Module) -> "OnnxArtifact":
        exported = export(model, self.call, self.exported)
        return replace(
            self, model=model, exported=exported, quantization=None, int8_layers=frozenset()
        )

    def quick_draft(self, model: nn.Module) -> "OnnxArtifact | None":
        """For a CNN, torch's older exporter writes the same layers in a fraction of the time."""
        if self.exported.is_float16 or not (exported := traced_cnn(model, self.call)):
            return None
        return replace(self, model=model, exported=exported)

    def open(self) -> Run:
        return self.session().opened(self.call)

    def open_at_its_best(self) -> Run:
        """With its axes fixed, the runtime folds the shape arithmetic and fuses more operators."""
        return Session(self.exported.file, self.target, self.timed_lengths).opened(self.call)

    @cached_property
    def timed_lengths(self) -> dict[str, int]:
        declared = zip(self.session().input_shapes, trees.tensors(self.call), strict=True)
        axes = (
            axis for names, tensor in declared for axis in zip(names, tensor.shape, strict=True)
        )
        return {name: length for name, length in axes if isinstance(name, str)}

    def predictor(self, divisible: bool) -> "_FilePredictor":
        return _FilePredictor(self, divisible)

    def as_module(self) -> nn.Module:
        if self.quantization is None:
            return own_copy(self.model)
        with torch.no_grad():
            like = self.call.fresh().apply(throwaway(self.model))
        return OnnxModule(self.exported.file, self.target, like)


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
