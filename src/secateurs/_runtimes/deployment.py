"""A model in the form in which its target would run it."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from secateurs._data import trees
from secateurs._data.calls import Call
from secateurs._data.models import own_copy, weights_file
from secateurs._errors import SecateursError, option, summarise
from secateurs._runtimes.onnxruntime.export import Export, export
from secateurs._runtimes.onnxruntime.sessions import Session, require_gpu_provider
from secateurs._runtimes.target import Target, torch_threads
from secateurs._runtimes.timing import Run, Timing, time_side_by_side


@dataclass(frozen=True)
class Deployment:
    model: nn.Module
    target: Target
    call: Call  # the one that is exported and, unless the target has a function, timed
    exported: Export | None  # None when the runtime is torch
    is_quantized: bool = False  # the file, never the model

    @property
    def timed(self) -> Call:
        return Call((), {}, self.target.function) if self.target.function else self.call

    @property
    def size(self) -> int:
        """The bytes of the file that would be shipped."""
        return self.exported.size if self.exported else len(weights_file(self.model))

    def of(self, model: nn.Module) -> "Deployment":
        """Another model, deployed in the same way but in float."""
        exported = export(model, self.call, self.exported) if self.exported else None
        return Deployment(model, self.target, self.call, exported)

    def against(self, original: "Deployment") -> list[Timing]:
        """The original's timing, then this one's."""
        with torch_threads(self.target.threads):
            return time_side_by_side([original.open, self.open])

    def alone(self) -> Timing:
        with torch_threads(self.target.threads):
            return time_side_by_side([self.open])[0]

    def open(self) -> Run:
        if self.exported:
            return Session(self.exported.file, self.target).opened(self.call)
        device = torch.device(self.target.device)
        model = own_copy(self.model).to(device)
        call = trees.mapped(lambda tensor: Tensor.to(tensor, device, copy=True), self.timed)
        has_containers = any(len(path) > 2 for path, _ in trees.located(call))

        @torch.inference_mode()
        def run() -> None:
            # The model may empty or fill a dict that it is given.
            (trees.mapped(lambda tensor: tensor, call) if has_containers else call).apply(model)
            if device.type == "cuda":
                torch.cuda.synchronize(device)

        return run


def deploy(model: nn.Module, call: Call, target: Target) -> Deployment:
    on_onnx = target.runtime == "onnxruntime"
    if torch.device(target.device).type == "cuda":
        if on_onnx:
            require_gpu_provider()
        elif not torch.cuda.is_available():
            raise SecateursError(
                f"torch has no GPU on this machine. Use {option('device', 'cpu')}."
            )
    deployment = Deployment(model, target, call, export(model, call) if on_onnx else None)
    if target.function:
        try:
            deployment.open()()
        except Exception as error:
            raise SecateursError(
                f"The target's function failed with {summarise(error)}\n"
                "It is called as function(model)."
            ) from error
    return deployment
