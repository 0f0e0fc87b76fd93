"""A model in the form in which its target would run it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from secateurs._data import trees
from secateurs._data.calls import Call
from secateurs._data.models import own_copy, weights_file
from secateurs._errors import SecateursError
from secateurs._runtimes.export import Export, export
from secateurs._runtimes.sessions import Session, has_gpu_provider
from secateurs._runtimes.target import Target
from secateurs._runtimes.timing import Comparison, compare_speed


@dataclass(frozen=True)
class Deployment:
    model: nn.Module
    target: Target
    call: Call  # the one that is timed
    exported: Export | None  # None when the runtime is torch

    @property
    def size(self) -> int:
        """The bytes of the file that would be shipped."""
        return self.exported.size if self.exported else len(weights_file(self.model))

    def of(self, model: nn.Module) -> "Deployment":
        """Another model, deployed in the same way."""
        exported = export(model, self.call, self.exported) if self.exported else None
        return Deployment(model, self.target, self.call, exported)

    def against(self, original: "Deployment") -> Comparison:
        with _torch_threads(self.target.threads), torch.inference_mode():
            return compare_speed(original._open, self._open)

    def _open(self) -> Callable[[], object]:
        if self.exported:
            session = Session(self.exported.file, self.target)
            return partial(session.run, session.feed(self.call))
        device = torch.device(self.target.device)
        with torch.inference_mode(False):
            model = own_copy(self.model).to(device)
        call = trees.mapped(lambda tensor: Tensor.to(tensor, device, copy=True), self.call)
        has_containers = any(len(path) > 2 for path, _ in trees.located(call))

        def run() -> None:
            # The model may empty or fill a dict that it is given.
            (trees.mapped(lambda tensor: tensor, call) if has_containers else call).apply(model)
            if device.type == "cuda":
                torch.cuda.synchronize(device)

        return run


def deploy(model: nn.Module, call: Call, target: Target) -> Deployment:
    on_onnx = target.runtime == "onnxruntime"
    if torch.device(target.device).type == "cuda" and not (
        has_gpu_provider() if on_onnx else torch.cuda.is_available()
    ):
        advice = "Install onnxruntime-gpu, or use" if on_onnx else "Use"
        raise SecateursError(f"{target.runtime} has no GPU on this machine. {advice} device='cpu'.")
    return Deployment(model, target, call, export(model, call) if on_onnx else None)


@contextmanager
def _torch_threads(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)
