"""Building and timing for PyTorch, and choosing the precisions that suit its device."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from secateurs._data.calls import Call
from secateurs._data.devices import has_bfloat16, torch_threads
from secateurs._data.isolation import silenced
from secateurs._data.models import count_parameters
from secateurs._errors import SecateursError, option, summarise
from secateurs._extras import optional
from secateurs._fit.statistics import LayerStatistics
from secateurs._runtimes.kernels import Kernel
from secateurs._runtimes.latency_table import cached_times
from secateurs._runtimes.protocol import (
    BFLOAT16,
    COMPILE,
    FLOAT8,
    FLOAT16,
    Artifact,
    LayerLoss,
    ModuleArtifact,
    ModuleRuntime,
    Quantization,
    QuantizationError,
    Quantizer,
)
from secateurs._runtimes.pytorch.artifact import TorchArtifact, waiting
from secateurs._runtimes.target import Target
from secateurs._runtimes.timing import ROUGH, SHORT, TimingPair, faster
from secateurs._runtimes.turns import time_in_sequence
from secateurs._runtimes.workload import Workload

_WORTH_TRYING = 1e6  # parameters. On a CPU, a smaller model's time is mostly overhead.


class TorchRuntime(ModuleRuntime):
    operator_ns, rounds_weights = 6000, False
    precisions = BFLOAT16, FLOAT16, FLOAT8

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._device = torch.device(target.device)
        if self._device.type == "cuda" and not torch.cuda.is_available():
            raise SecateursError(
                f"torch has no GPU on this machine. Use {option('device', 'cpu')}."
            )
        self._uncut: dict[str, TorchArtifact] = {}  # by precision, of those that are compiled
        self._gains: dict[str, float] = {}

    def build(self, model: nn.Module, workload: Workload, tokenizer: Any = None) -> TorchArtifact:
        artifact = TorchArtifact(model=model, workload=workload, target=self.target)
        if self.target.function:
            try:
                artifact.runs(workload)[0]()
            except Exception as error:
                raise SecateursError(
                    f"The target's function failed with {summarise(error)}\n"
                    "It is called as function(model)."
                ) from error
        return artifact

    def time(self, original: Artifact, candidate: Artifact, instances: int = SHORT) -> TimingPair:
        """Compiling is slow, so a draft runs eagerly, and gains what the uncut model gained."""
        timing = super().time(original, candidate, instances)
        if not (isinstance(candidate, TorchArtifact) and candidate.is_compiled):
            return timing
        used = candidate.quantization
        assert used is not None
        uncut = self._uncut.setdefault(used.precision, candidate)
        if not used.is_draft:
            return timing
        if used.precision not in self._gains:
            eager = replace(uncut, quantization=used)
            self._gains[used.precision] = super().time(eager, uncut, ROUGH).speedup
        return replace(timing, candidate=faster(timing.candidate, self._gains[used.precision]))

    def why_not_quantize(self, method: str, original: Artifact | None = None) -> str | None:
        if method not in (*self.precisions, COMPILE):
            return super().why_not_quantize(method, original)
        if method == FLOAT8 and not _has_float8(self._device):
            return f"float8 needs a GPU of compute capability 8.9 or more, not '{self._device}'."
        types = {str(x.dtype) for x in original.model.parameters()} if original else set()
        return f"The model is in {method} already." if types == {f"torch.{method}"} else None

    def prefers(self, method: str, original: Artifact | None) -> bool:
        if self._device.type == "cpu":
            is_small = original is not None and count_parameters(original.model) < _WORTH_TRYING
            has_kernels = method == COMPILE or (method == BFLOAT16 and has_bfloat16(self._device))
            return has_kernels and not is_small
        if method == FLOAT8:
            return bool(find_spec("torchao"))
        return method != (FLOAT16 if has_bfloat16(self._device) else BFLOAT16)

    def quantizer(
        self,
        artifact: ModuleArtifact,
        calls: Sequence[Call],
        statistics: Mapping[str, LayerStatistics],
    ) -> Quantizer:
        assert isinstance(artifact, TorchArtifact)
        return _Converter(artifact)

    def layer_times(self, kernels: Sequence[Kernel]) -> list[float]:
        return cached_times(kernels, self.target, torch.__version__, self._time_kernels)

    def _time_kernels(self, kernels: Sequence[Kernel]) -> list[list[float]]:
        runs = [waiting(_operator(each, self._device), self._device) for each in kernels]
        with torch_threads(self.target.threads), torch.inference_mode():
            return time_in_sequence(runs)


@dataclass(frozen=True)
class _Converter:
    source: TorchArtifact

    def calibrate(self, wanted: Quantization) -> Quantization | None:
        precision = replace(self.source, quantization=wanted).precision
        if precision.name != FLOAT8:
            return replace(wanted, float_layers=frozenset(), weight_bits=16 * precision.casts)
        optional("torchao")
        return wanted if precision.float8_layers(self.source.model) else None

    def layer_losses(self, quantization: Quantization) -> list[LayerLoss]:
        return []

    def __call__(self, quantization: Quantization) -> TorchArtifact:
        artifact = replace(self.source, quantization=quantization)
        try:
            with silenced(), torch_threads(artifact.target.threads):
                artifact.runs(artifact.workload)[0]()
        except Exception as error:  # The user's code or the compiler may fail in any way.
            raise QuantizationError(
                f"The model does not run in {quantization.precision} ({summarise(error)})."
            ) from error
        return artifact


def _has_float8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def _operator(kernel: Kernel, device: torch.device) -> Callable[[], Tensor]:
    """On a GPU, whatever is cut already computes in 16 bits."""
    dtype, shapes = (
        torch.float32 if device.type == "cpu" else torch.float16,
        (kernel.input_shape, kernel.weight_shape),
    )
    x, weight = (torch.ones(each, dtype=dtype, device=device) for each in shapes)
    if (form := kernel.form) is None:
        return partial(torch.nn.functional.linear, x, weight.T.contiguous())
    steps = form.stride, form.padding, form.dilation, form.transposed, [0] * len(kernel.size)
    return partial(torch.convolution, x, weight, None, *steps, form.groups)
