"""A module as PyTorch runs it, in its precision and perhaps compiled."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from secateurs._data import trees
from secateurs._data.calls import Call, Outputs, Predictor
from secateurs._data.devices import device_of
from secateurs._data.models import own_copy, throwaway, weights_file
from secateurs._data.parts import in_parts, join_for
from secateurs._graph.surgery.precision import Precision, read_precision
from secateurs._runtimes.onnxruntime.artifact import save_export
from secateurs._runtimes.protocol import COMPILED, ExportError, ModuleArtifact, Quantization
from secateurs._runtimes.saving import Saved, SaveOptions, Usage
from secateurs._runtimes.turns import DeviceSeconds, Run
from secateurs._runtimes.workload import Workload

_LOAD = """import secateurs
import torch

model = secateurs.load(folder, original).to({device!r}){compile}
with torch.inference_mode():
    outputs = model(*args, **kwargs)"""
_FROZEN = (
    " The first call compiles, which takes a while. It freezes the weights, so compile again after "
    "any training."
)


@dataclass(frozen=True, eq=False, kw_only=True)
class TorchArtifact(ModuleArtifact):
    @property
    def timed_call(self) -> Call:
        return Call((), {}, self.target.function) if self.target.function else self.call

    @property
    def precision(self) -> Precision:
        used = self.quantization or Quantization("float")
        return Precision(used.precision.removeprefix(COMPILED), used.float_layers)

    @property
    def is_compiled(self) -> bool:
        return bool(self.quantization and self.quantization.precision.startswith(COMPILED))

    @property
    def size(self) -> int:
        return len(weights_file(self.handed_over(throwaway(self.model))))

    def handed_over(self, model: nn.Module) -> nn.Module:
        return self.precision.cast(model)

    def with_model(self, model: nn.Module) -> Self:
        return replace(self, model=model)

    def runs(self, workload: Workload, at_its_best: bool = False) -> list[Run]:
        model = self._instance()
        calls = [self.timed_call] if self.target.function else workload.calls
        runs = [_module_run(model, self._moved(each), self.target.device) for each in calls]
        for run in runs * 2 * self.is_compiled:  # A second shape compiles for all shapes.
            run()
        return runs

    def predictor(self, divisible: bool) -> Predictor:
        if not self.quantization:
            return partial(Call.outputs, model=throwaway(self.model))
        model, home = self._instance(), device_of(self.model)
        join = join_for(throwaway(self.model), self.call) if divisible else None

        def predict(call: Call) -> list[Tensor]:
            with torch.inference_mode():
                outputs = self._moved(call).apply(model)
            # A CUDA graph overwrites its outputs in the next call.
            return Outputs.of(trees.mapped(lambda x: x.to(home, copy=True), outputs))

        if not (join and self.is_compiled):
            return predict
        return lambda call: join([*map(predict, in_parts(call, self.call.size))], call.size)

    def as_module(self) -> nn.Module:
        return self.precision.apply(own_copy(self.model))

    def save(self, folder: Path, options: SaveOptions) -> Saved:
        """The weights are the deployed file. An ONNX file is written on request, unmeasured."""
        saved = Saved()
        if not (self.is_for_target and options.changes_nothing):
            saved = self._save_onnx(folder, options)
        if self.precision.casts:
            self.precision.write(folder)
        return replace(saved, loading=self._usage()) if self.quantization else saved

    def saved_in(self, folder: Path, model: nn.Module, precision: str | None) -> Self:
        kept = frozenset(read_precision(folder).float_layers)
        used = Quantization(precision, kept) if precision else None
        return replace(self, model=model, quantization=used)

    def _save_onnx(self, folder: Path, options: SaveOptions) -> Saved:
        if self.precision.casts:
            options.require_none()
        try:
            return replace(save_export(self.model, self.workload, folder, options), size=None)
        except ExportError as error:
            if options.changes_nothing:
                return Saved(warnings=[f"{error} There is no model.onnx."])
            raise

    def _usage(self) -> Usage:
        line = f"\nmodel = torch.compile(model, options={self._compile_options})"
        line = "\nmodel = model.to(memory_format=torch.channels_last)" * self._channels_last + line
        code = _LOAD.format(device=str(self.target.device), compile=line * self.is_compiled)
        words = (
            "These lines reach the reported time. `original` is the model that was shrunk, and "
            "`args` and `kwargs` are its arguments, in the types that it took."
        )
        packages = ("torchao",) * (self.precision.name == "float8")
        return Usage(words + _FROZEN * self.is_compiled, code, packages)

    @property
    def _compile_options(self) -> dict[str, Any]:
        """With frozen weights, the compiler also folds the norms."""
        graphs = {"triton.cudagraphs": True} if self.target.device != "cpu" else {}
        return {"freezing": True, **graphs}

    @cached_property
    def _channels_last(self) -> bool:
        """Convolutions are faster so, but a `view` in the model's code may then fail."""
        if not self.is_compiled or all(each.ndim != 4 for each in self.model.parameters()):
            return False
        try:
            self._moved(self.call).outputs(_with_channels_last(self._on_target()))
        except RuntimeError:
            return False
        return True

    @cached_property
    def _compiled(self) -> Any:
        model = _with_channels_last(self._on_target()) if self._channels_last else self._on_target()
        if self.quantization and self.quantization.is_draft:
            return model
        # Candidates share their code, and past its limit of variants torch would stop compiling.
        known = inspect.signature(torch.compile).parameters
        apart: dict[str, Any] = dict.fromkeys({"isolate_recompiles"} & known.keys(), True)
        return torch.compile(model, options=self._compile_options, **apart)

    def _instance(self) -> Any:
        return self._compiled if self.is_compiled else self._on_target()

    def _on_target(self) -> nn.Module:
        return self.precision.apply(own_copy(self.model).to(self.target.device))

    def _moved(self, call: Call) -> Call:
        return trees.mapped(lambda x: Tensor.to(x, self.target.device, copy=True), call)


def _with_channels_last(model: Any) -> nn.Module:
    return model.to(memory_format=torch.channels_last)


def _module_run(model: nn.Module, call: Call, device: str) -> Run:
    has_containers = any(len(path) > 2 for path, _ in trees.located(call))

    @torch.inference_mode()
    def run() -> None:
        # The model may empty or fill a dict that it is given.
        (trees.mapped(lambda tensor: tensor, call) if has_containers else call).apply(model)

    return waiting(run, torch.device(device))


def waiting(run: Callable[[], object], device: torch.device) -> Run:
    """A GPU returns before it has done the work, so events on its stream time the run."""
    if device.type != "cuda":
        return run
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def run_and_wait() -> DeviceSeconds:
        start.record(stream := torch.cuda.current_stream(device))
        run()
        end.record(stream)
        end.synchronize()
        return DeviceSeconds(start.elapsed_time(end) / 1e3)

    return run_and_wait
