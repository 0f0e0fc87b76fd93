"""Building, quantizing and timing for OpenVINO on a CPU."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
from torch import nn

from secateurs._data.calls import Call
from secateurs._data.scratch import Scratch
from secateurs._errors import SecateursError, option, summarise
from secateurs._fit.statistics import LayerStatistics
from secateurs._runtimes.kernels import Kernel
from secateurs._runtimes.latency_table import cached_times, less_the_call
from secateurs._runtimes.onnxruntime.artifact import OnnxArtifact
from secateurs._runtimes.onnxruntime.deployed import saved_call
from secateurs._runtimes.onnxruntime.export import export
from secateurs._runtimes.onnxruntime.given import given_file
from secateurs._runtimes.onnxruntime.kernel_graph import kernel_graph
from secateurs._runtimes.onnxruntime.module import OnnxModule, inputs_of
from secateurs._runtimes.onnxruntime.quantize.static_only import StaticQuantizer
from secateurs._runtimes.onnxruntime.save_options import with_save_options
from secateurs._runtimes.openvino.session import (
    FILE_NAME,
    WEIGHTS_NAME,
    CompiledModel,
    library,
    write_ir,
)
from secateurs._runtimes.protocol import (
    STATIC_INT8,
    Artifact,
    DeclaredInput,
    ModuleArtifact,
    ModuleRuntime,
)
from secateurs._runtimes.saving import Saved, SaveOptions, copy_files
from secateurs._runtimes.target import Target
from secateurs._runtimes.turns import time_in_sequence
from secateurs._runtimes.workload import Workload

_RUN = """import openvino

compiled = openvino.Core().compile_model(f"{folder}/openvino_model.xml", "CPU")
outputs = compiled(inputs).to_tuple()"""
# Each export is converted once, since its nodes get other names, and so another size, each time.
_CONVERTED = WeakKeyDictionary[Scratch, Scratch]()


@dataclass(frozen=True, eq=False, kw_only=True)
class OpenVinoArtifact(OnnxArtifact):
    finished: Scratch | None = None  # OpenVINO's files of a saved result, which has no ONNX file

    @property
    def _files(self) -> Scratch:
        if self.finished:
            return self.finished
        if (source := self.exported.folder) not in _CONVERTED:
            write_ir(self.exported.file, (folder := Scratch()).path)
            _CONVERTED[source] = folder
        return _CONVERTED[source]

    @property
    def file_name(self) -> str:
        return FILE_NAME

    @property
    def size(self) -> int:
        return sum(each.stat().st_size for each in self._files.path.iterdir())

    def with_model(self, model: nn.Module) -> Self:
        return replace(super().with_model(model), finished=None)

    def save(self, folder: Path, options: SaveOptions) -> Saved:
        if self.finished:
            options.require_none()
        if options.changes_nothing:
            exported, notes = self.exported, list[str]()
            size = copy_files(self._files.path.iterdir(), folder)
        else:
            exported, notes = self.export_for(options)
            size = write_ir((exported := with_save_options(exported, options)).file, folder)
        return saved_call(exported.file, size, _RUN, "openvino", [*notes, *exported.notes])

    def saved_in(self, folder: Path, model: nn.Module, precision: str | None) -> Self:
        copy_files((folder / x for x in OpenVinoRuntime.file_names), (finished := Scratch()).path)
        return replace(self, model=model, finished=finished)


class _IrModule(OnnxModule):
    def counts(self, call: Call) -> dict[str, Any]:
        files = self.file, self.file.with_suffix(".bin")
        return {"size_mb": sum(each.stat().st_size for each in files) / 1e6}


class OpenVinoRuntime(ModuleRuntime):
    file_names = FILE_NAME, WEIGHTS_NAME
    fuses_convolutions = True
    precisions = (STATIC_INT8,)  # Dynamic ranges are slower than float here.
    session, runs_onnx = CompiledModel, True

    def __init__(self, target: Target) -> None:
        self.target, self._version = target, library().get_version()
        if target.device != "cpu":
            raise SecateursError(f"OpenVINO is measured on the CPU. Use {option('device', 'cpu')}.")

    def open(self, file: Path) -> OnnxModule:
        return (_IrModule if self.claims(file) else OnnxModule)(file, self.target)

    @classmethod
    def declared_inputs(cls, file: Path) -> dict[str, DeclaredInput]:
        return inputs_of(file, lambda file: CompiledModel(file, None).as_graph())

    def build(
        self, model: nn.Module, workload: Workload, tokenizer: Any = None
    ) -> OpenVinoArtifact:
        call = workload.calls[0]
        exported = given_file(model, call) or export(model, call, others=workload.others)
        artifact = OpenVinoArtifact(
            model=model, workload=workload, target=self.target, exported=exported
        )
        try:
            artifact.taking_the_workload().runs(workload)[0]()
        except RuntimeError as error:
            raise SecateursError(
                f"OpenVINO cannot run this model ({summarise(error)}). Use "
                f"{option('runtime', 'onnxruntime')}."
            ) from error
        return artifact

    def layer_times(self, kernels: Sequence[Kernel]) -> list[float]:
        return cached_times(kernels, self.target, self._version, self._time_kernels)

    def why_not_quantize(self, method: str, original: Artifact | None = None) -> str | None:
        return None if method == "int8" else f"{method} is not written for OpenVINO. Use 'int8'."

    def quantizer(
        self,
        artifact: ModuleArtifact,
        calls: Sequence[Call],
        statistics: Mapping[str, LayerStatistics],
    ) -> StaticQuantizer:
        assert isinstance(artifact, OnnxArtifact)
        return StaticQuantizer(artifact, calls, statistics)

    def _time_kernels(self, kernels: Sequence[Kernel]) -> list[list[float]]:
        runs = []
        for kernel in kernels:
            graph = kernel_graph([kernel], empty_layers=0, in_standard_form=True)
            compiled = CompiledModel(graph.SerializeToString(), self.target.threads)
            feed = {
                each.name: np.ones(kernel.input_shape, each.dtype) for each in compiled.get_inputs()
            }
            runs.append(partial(compiled.run, None, feed))
        return less_the_call(time_in_sequence(runs))
