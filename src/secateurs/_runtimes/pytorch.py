"""PyTorch's eager mode as a runtime."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor, nn

from secateurs._data import trees
from secateurs._data.calls import Call
from secateurs._data.models import own_copy, throwaway, weights_file
from secateurs._errors import SecateursError, option, summarise
from secateurs._runtimes.kernels import Kernel
from secateurs._runtimes.latency_table import cached_times
from secateurs._runtimes.protocol import Artifact, Runtime
from secateurs._runtimes.target import Target, torch_threads
from secateurs._runtimes.timing import Run, time_in_sequence


@dataclass(frozen=True)
class _ModulePredictor:
    model: nn.Module
    notes: list[str] = field(default_factory=list)

    def __call__(self, call: Call) -> list[Tensor]:
        return call.outputs(self.model)


@dataclass(frozen=True, eq=False)
class TorchArtifact:
    model: nn.Module
    call: Call
    target: Target
    notes: tuple[str, ...] = ()
    quantization = None
    int8_layers = frozenset[str]()
    exported = None

    @property
    def timed_call(self) -> Call:
        return Call((), {}, self.target.function) if self.target.function else self.call

    @property
    def size(self) -> int:
        return len(weights_file(self.model))

    def with_model(self, model: nn.Module) -> "TorchArtifact":
        return replace(self, model=model)

    def quick_draft(self, model: nn.Module) -> None:
        return None

    def open(self) -> Run:
        device = torch.device(self.target.device)
        model = own_copy(self.model).to(device)
        call = trees.mapped(lambda tensor: Tensor.to(tensor, device, copy=True), self.timed_call)
        has_containers = any(len(path) > 2 for path, _ in trees.located(call))

        @torch.inference_mode()
        def run() -> None:
            # The model may empty or fill a dict that it is given.
            (trees.mapped(lambda tensor: tensor, call) if has_containers else call).apply(model)
            _wait_for(device)

        return run

    def open_at_its_best(self) -> Run:
        return self.open()

    def predictor(self, divisible: bool) -> _ModulePredictor:
        return _ModulePredictor(throwaway(self.model))

    def as_module(self) -> nn.Module:
        return own_copy(self.model)


class TorchRuntime(Runtime):
    operator_ns = 6000

    def __init__(self, target: Target) -> None:
        self.target = target

    def build(self, model: nn.Module, example: Call, others: Sequence[Call] = ()) -> TorchArtifact:
        if torch.device(self.target.device).type == "cuda" and not torch.cuda.is_available():
            raise SecateursError(
                f"torch has no GPU on this machine. Use {option('device', 'cpu')}."
            )
        artifact = TorchArtifact(model, example, self.target)
        if self.target.function:
            try:
                artifact.open()()
            except Exception as error:
                raise SecateursError(
                    f"The target's function failed with {summarise(error)}\n"
                    "It is called as function(model)."
                ) from error
        return artifact

    def layer_times(self, kernels: Sequence[Kernel]) -> list[float]:
        return cached_times(kernels, self.target, torch.__version__, self._time_kernels)

    def why_not_quantize(self, method: str, original: Artifact | None = None) -> str:
        return (
            f"{method} lives only in the ONNX file, so it cannot run with "
            f"{option('runtime', 'torch')}. Measure on onnxruntime, or keep to the "
            "methods 'prune' and 'lowrank'."
        )

    def _time_kernels(self, kernels: Sequence[Kernel]) -> list[list[float]]:
        device = torch.device(self.target.device)
        runs = [partial(_run_and_wait, _operator(each, device), device) for each in kernels]
        with torch_threads(self.target.threads), torch.inference_mode():
            return time_in_sequence(runs)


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
