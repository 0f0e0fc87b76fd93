"""PyTorch's eager mode as a runtime."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from secateurs._data import trees
from secateurs._data.calls import Call, Predictor
from secateurs._data.devices import torch_threads
from secateurs._data.models import own_copy, throwaway, weights_file
from secateurs._errors import SecateursError, option, summarise
from secateurs._runtimes.kernels import Kernel
from secateurs._runtimes.latency_table import cached_times
from secateurs._runtimes.onnxruntime.artifact import save_export
from secateurs._runtimes.protocol import ExportError, ModuleArtifact, ModuleRuntime
from secateurs._runtimes.saving import Saved, SaveOptions
from secateurs._runtimes.turns import Run, time_in_sequence
from secateurs._runtimes.workload import Workload


@dataclass(frozen=True, eq=False, kw_only=True)
class TorchArtifact(ModuleArtifact):
    @property
    def timed_call(self) -> Call:
        return Call((), {}, self.target.function) if self.target.function else self.call

    @property
    def size(self) -> int:
        return len(weights_file(self.model))

    def with_model(self, model: nn.Module) -> Self:
        return replace(self, model=model)

    def runs(self, workload: Workload, at_its_best: bool = False) -> list[Run]:
        device = torch.device(self.target.device)
        model = own_copy(self.model).to(device)
        calls = [self.timed_call] if self.target.function else workload.calls
        return [
            module_run(model, trees.mapped(lambda x: Tensor.to(x, device, copy=True), each))
            for each in calls
        ]

    def save(self, folder: Path, options: SaveOptions) -> Saved:
        """The weights are the deployed file. The folder gets an ONNX file too, unmeasured."""
        try:
            return replace(save_export(self.model, self.workload, folder, options), size=None)
        except ExportError as error:
            if options.changes_nothing:
                return Saved(warnings=[f"{error} There is no model.onnx."])
            raise

    def saved_in(self, folder: Path, model: nn.Module, is_quantized: bool) -> Self:
        return self.with_model(model)

    def predictor(self, divisible: bool) -> Predictor:
        return partial(Call.outputs, model=throwaway(self.model))

    def as_module(self) -> nn.Module:
        return own_copy(self.model)


class TorchRuntime(ModuleRuntime):
    operator_ns = 6000

    def build(self, model: nn.Module, workload: Workload, tokenizer: Any = None) -> TorchArtifact:
        if torch.device(self.target.device).type == "cuda" and not torch.cuda.is_available():
            raise SecateursError(
                f"torch has no GPU on this machine. Use {option('device', 'cpu')}."
            )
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

    def layer_times(self, kernels: Sequence[Kernel]) -> list[float]:
        return cached_times(kernels, self.target, torch.__version__, self._time_kernels)

    def _time_kernels(self, kernels: Sequence[Kernel]) -> list[list[float]]:
        device = torch.device(self.target.device)
        runs = [partial(_run_and_wait, _operator(each, device), device) for each in kernels]
        with torch_threads(self.target.threads), torch.inference_mode():
            return time_in_sequence(runs)


def module_run(model: nn.Module, call: Call) -> Run:
    has_containers = any(len(path) > 2 for path, _ in trees.located(call))
    device = next((each.device for each in model.parameters()), torch.device("cpu"))

    @torch.inference_mode()
    def run() -> None:
        # The model may empty or fill a dict that it is given.
        (trees.mapped(lambda tensor: tensor, call) if has_containers else call).apply(model)
        _wait_for(device)

    return run


def _operator(kernel: Kernel, device: torch.device) -> Callable[[], Tensor]:
    x, weight = (torch.ones(n, device=device) for n in (kernel.input_shape, kernel.weight_shape))
    if (form := kernel.form) is None:
        return partial(torch.nn.functional.linear, x, weight.T.contiguous())
    steps = form.stride, form.padding, form.dilation, form.transposed, [0] * len(kernel.size)
    return partial(torch.convolution, x, weight, None, *steps, form.groups)


def _run_and_wait(operator: Callable[[], Tensor], device: torch.device) -> None:
    operator()
    _wait_for(device)


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
