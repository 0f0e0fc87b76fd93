"""Building, quantizing and timing for LiteRT, on this machine's CPU."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from torch import nn

from secateurs._data import trees
from secateurs._data.calls import Call
from secateurs._errors import SecateursError, option
from secateurs._extras import optional
from secateurs._fit.statistics import LayerStatistics
from secateurs._graph.surgery.resize import Resize
from secateurs._runtimes.kernels import Kernel
from secateurs._runtimes.latency_table import cached_times, less_the_call
from secateurs._runtimes.litert.convert import Converted, convert, fixed_call, new_file, notes_on
from secateurs._runtimes.litert.kernel_file import kernel_file
from secateurs._runtimes.litert.quantizer import LiteRtQuantizer
from secateurs._runtimes.litert.session import FILE_NAME, LiteRtSession, open_interpreter
from secateurs._runtimes.litert.usage import described
from secateurs._runtimes.onnxruntime.artifact import OnnxArtifact
from secateurs._runtimes.onnxruntime.module import OnnxModule, inputs_of
from secateurs._runtimes.protocol import (
    DYNAMIC_INT8,
    STATIC_INT8,
    Artifact,
    DeclaredInput,
    ModuleArtifact,
    ModuleRuntime,
    Quantization,
)
from secateurs._runtimes.saving import Saved, SaveOptions, copy_files
from secateurs._runtimes.target import Target
from secateurs._runtimes.turns import time_in_sequence
from secateurs._runtimes.workload import Workload

_ON_A_PHONE = (
    "These times are this machine's, and not a phone's. To time the file on Android, push it and "
    "LiteRT's benchmark_model to /data/local/tmp with adb, and run: adb shell "
    "/data/local/tmp/benchmark_model --graph=/data/local/tmp/{file} --num_threads={threads}"
)


@dataclass(frozen=True, eq=False, kw_only=True)
class LiteRtArtifact(OnnxArtifact):
    @property
    def file_name(self) -> str:
        return FILE_NAME

    @property
    def why_not_cut(self) -> None:
        return None

    def with_model(self, model: nn.Module) -> Self:
        exported = _converted(model, self.call)
        return replace(
            self, model=model, exported=exported, quantization=None, int8_layers=frozenset()
        )

    def quick_draft(self, model: nn.Module) -> None:
        return None

    def with_resize(self, model: nn.Module, resize: Resize) -> None:
        return None

    def save(self, folder: Path, options: SaveOptions) -> Saved:
        options.require_none()
        copy_files([self.exported.file], folder)
        return replace(described(folder / FILE_NAME), notes=self.notes)

    def saved_in(self, folder: Path, model: nn.Module, precision: str | None) -> Self:
        copy_files([folder / FILE_NAME], (exported := new_file()).folder.path)
        quantization = Quantization(precision) if precision else None
        return replace(self, model=model, exported=exported, quantization=quantization)


class _LiteRtModule(OnnxModule):
    kind = "a LiteRT file"

    def counts(self, call: Call) -> dict[str, Any]:
        return {"size_mb": self.file.stat().st_size / 1e6}


class LiteRtRuntime(ModuleRuntime):
    file_names = (FILE_NAME,)
    fuses_convolutions, operator_ns = True, 300
    precisions = STATIC_INT8, DYNAMIC_INT8
    session = LiteRtSession

    def __init__(self, target: Target) -> None:
        self.target, self._version = target, optional("ai_edge_litert").__version__
        if target.device != "cpu":
            raise SecateursError(f"LiteRT is measured on the CPU. Use {option('device', 'cpu')}.")

    @property
    def timing_notes(self) -> tuple[str, ...]:
        return (_ON_A_PHONE.format(file=FILE_NAME, threads=self.target.threads or 1),)

    def open(self, file: Path) -> OnnxModule:
        return _LiteRtModule(file, self.target)

    @classmethod
    def declared_inputs(cls, file: Path) -> dict[str, DeclaredInput]:
        optional("ai_edge_litert")
        return inputs_of(file, lambda file: LiteRtSession(file, 1).as_graph(), _LiteRtModule.kind)

    def build(self, model: nn.Module, workload: Workload, tokenizer: Any = None) -> LiteRtArtifact:
        call = fixed_call(model, [*workload.calls, *workload.others])
        # Other sizes are kept, to be refused now if the file cannot take them.
        others = [*workload.calls[1:], *workload.others]
        workload = replace(
            workload, calls=[trees.mapped(lambda x: x.contiguous(), call)], others=others
        )
        artifact = LiteRtArtifact(
            model=model, workload=workload, target=self.target, exported=_converted(model, call)
        )
        return artifact.taking_the_workload()

    def layer_times(self, kernels: Sequence[Kernel]) -> list[float]:
        return cached_times(kernels, self.target, self._version, self._time_kernels)

    def why_not_quantize(self, method: str, original: Artifact | None = None) -> str | None:
        return None if method == "int8" else f"{method} is not written for LiteRT. Use 'int8'."

    def quantizer(
        self,
        artifact: ModuleArtifact,
        calls: Sequence[Call],
        statistics: Mapping[str, LayerStatistics],
    ) -> LiteRtQuantizer:
        assert isinstance(artifact, LiteRtArtifact)
        return LiteRtQuantizer(artifact, calls, statistics)

    def _time_kernels(self, kernels: Sequence[Kernel]) -> list[list[float]]:
        opened = [open_interpreter(kernel_file(each), self.target.threads) for each in kernels]
        for each in opened:
            details = each.get_input_details()[0]
            each.set_tensor(details["index"], np.ones(details["shape"], details["dtype"]))
        return less_the_call(time_in_sequence([each.invoke for each in opened]))


def _converted(model: nn.Module, call: Call) -> Converted:
    converted = convert(model, call)
    return replace(converted, notes=(*notes_on(converted.file),))
