"""ONNX Runtime as a runtime."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch
from torch import nn

from secateurs._data.calls import Call
from secateurs._data.scratch import Scratch
from secateurs._fit.statistics import LayerStatistics
from secateurs._progress import Progress
from secateurs._runtimes.kernels import Kernel
from secateurs._runtimes.latency_table import cached_times, less_the_call
from secateurs._runtimes.onnxruntime import on_device
from secateurs._runtimes.onnxruntime.artifact import OnnxArtifact
from secateurs._runtimes.onnxruntime.export import FILE_NAME, export
from secateurs._runtimes.onnxruntime.given import given_file
from secateurs._runtimes.onnxruntime.kernel_graph import kernel_graph
from secateurs._runtimes.onnxruntime.module import OnnxModule, graph_of, inputs_of
from secateurs._runtimes.onnxruntime.probe import write_probe
from secateurs._runtimes.onnxruntime.quantize.quantizer import OnnxQuantizer
from secateurs._runtimes.onnxruntime.quantize.static_only import TensorRtQuantizer
from secateurs._runtimes.onnxruntime.sessions import Session, providers, write_calls
from secateurs._runtimes.onnxruntime.timing_process import TimedFile, in_new_process
from secateurs._runtimes.protocol import (
    DYNAMIC_INT8,
    FLOAT16,
    INT4,
    STATIC_INT8,
    Artifact,
    DeclaredInput,
    ModuleArtifact,
    ModuleRuntime,
)
from secateurs._runtimes.target import Target
from secateurs._runtimes.timing import Timing, time_instances
from secateurs._runtimes.turns import repeat_briefly, time_in_sequence
from secateurs._runtimes.workload import Workload

# A larger model's time varies between processes, and is worth the second that starting one takes.
_TIMED_APART_BYTES = 32e6


class OnnxRuntime(ModuleRuntime):
    file_names = FILE_NAME, f"{FILE_NAME}.data"
    fuses_convolutions = runs_onnx = True

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._on_cpu = torch.device(target.device).type == "cpu"
        self.precisions = STATIC_INT8, *(DYNAMIC_INT8, INT4) * self._on_cpu, FLOAT16

    def build(self, model: nn.Module, workload: Workload, tokenizer: Any = None) -> OnnxArtifact:
        providers(self.target)  # A missing GPU is an error before the export, not after it.
        call, others = workload.calls[0], workload.others
        exported = given_file(model, call) or export(
            model, call, others=others, keep_float16=not self._on_cpu
        )
        built = OnnxArtifact(model=model, workload=workload, target=self.target, exported=exported)
        return built.taking_the_workload()

    def open(self, file: Path) -> OnnxModule:
        return OnnxModule(file, self.target)

    @classmethod
    def declared_inputs(cls, file: Path) -> dict[str, DeclaredInput]:
        return inputs_of(file, graph_of)

    def timings(
        self, original: Artifact, others: list[Artifact], workload: Workload, instances: int
    ) -> list[Timing]:
        assert isinstance(original, OnnxArtifact)
        if not self._on_cpu or original.size < _TIMED_APART_BYTES:
            return super().timings(original, others, workload, instances)
        files = [TimedFile(str(original.exported.file), original.constant_lengths(workload))]
        files += [
            TimedFile(str(x.exported.file), {}) for x in others if isinstance(x, OnnxArtifact)
        ]
        write_calls(workload.calls, inputs := (_scratch := Scratch()).path / "inputs.npz")
        return time_instances(
            partial(in_new_process, files, inputs, self.target.threads), instances
        )

    def write_probe(
        self,
        model: nn.Module,
        calls: list[Call],
        precisions: list[str],
        folder: Path,
        progress: Progress,
    ) -> None:
        progress.say("Exporting the original")
        write_probe(self.build(model, Workload(calls[:1])), calls, precisions, folder, progress)

    def layer_times(self, kernels: Sequence[Kernel]) -> list[float]:
        measure = self._by_profiler if self._on_cpu else self._by_clock
        return cached_times(kernels, self.target, onnxruntime.__version__, measure)

    def why_not_quantize(self, method: str, original: Artifact | None = None) -> str | None:
        if method == FLOAT16:
            is_half = isinstance(original, OnnxArtifact) and original.exported.is_float16
            return "The model is in float16 already." if is_half else None
        if method == INT4 and not self._on_cpu:
            return (
                "int4 is written for ONNX Runtime's CPU kernels, so it cannot be measured on "
                f"'{self.target.device}'. Use 'float16' or 'int8'."
            )
        return None

    def prefers(self, method: str, original: Artifact | None) -> bool:
        """On a GPU, int8 is for TensorRT. The kernels that are timed here gain nothing from it."""
        return (method == FLOAT16) != self._on_cpu

    def quantizer(
        self,
        artifact: ModuleArtifact,
        calls: Sequence[Call],
        statistics: Mapping[str, LayerStatistics],
    ) -> OnnxQuantizer:
        assert isinstance(artifact, OnnxArtifact)
        return (OnnxQuantizer if self._on_cpu else TensorRtQuantizer)(artifact, calls, statistics)

    def _by_profiler(self, kernels: Sequence[Kernel]) -> list[list[float]]:
        graph = kernel_graph(kernels).SerializeToString()
        open_in = partial(on_device.open_session, graph, self.target.threads)
        return on_device.layer_times(open_in, repeat_briefly)

    def _by_clock(self, kernels: Sequence[Kernel]) -> list[list[float]]:
        """On a GPU the profiler sees only the launch of a kernel, so each runs on its own."""
        scratch, runs = Scratch(), []
        for number, kernel in enumerate(kernels):
            onnx.save(
                kernel_graph([kernel], empty_layers=0), file := scratch.path / f"{number}.onnx"
            )
            call = Call((torch.ones(kernel.input_shape),), {})
            runs.append(Session(file, self.target).opened(call))
        return less_the_call(time_in_sequence(runs))
