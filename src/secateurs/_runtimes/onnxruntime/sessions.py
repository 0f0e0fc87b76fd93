"""Running an ONNX file."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from torch import Tensor

from secateurs._data import trees
from secateurs._data.calls import Call
from secateurs._errors import SecateursError, option
from secateurs._runtimes.onnxruntime.on_device import open_session
from secateurs._runtimes.target import Target


class Session:
    def __init__(self, file: Path, target: Target) -> None:
        self._session = open_session(file, target.threads, None, providers(target))
        self.input_names = [each.name for each in self._session.get_inputs()]

    def takes(self, call: Call) -> bool:
        declared = [each.shape for each in self._session.get_inputs()]
        shapes = [tensor.shape for tensor in trees.tensors(call)]
        return [*map(len, declared)] == [*map(len, shapes)] and all(
            fixed == length or not isinstance(fixed, int)
            for pair in zip(declared, shapes, strict=True)
            for fixed, length in zip(*pair, strict=True)
        )

    def opened(self, call: Call) -> Callable[[], list[Any]]:
        """The call, with nothing left to convert."""
        arrays = [tensor.cpu().contiguous().numpy() for tensor in trees.tensors(call)]
        return partial(self.run, dict(zip(self.input_names, arrays, strict=True)))

    def run(self, feed: dict[str, Any]) -> list[Any]:
        return self._session.run(None, feed)

    def outputs(self, call: Call) -> list[Tensor]:
        return [torch.as_tensor(array) for array in self.opened(call)()]


def providers(target: Target) -> list[Any]:
    if (device := torch.device(target.device)).type != "cuda":
        return ["CPUExecutionProvider"]
    require_gpu_provider()
    return [("CUDAExecutionProvider", {"device_id": device.index or 0}), "CPUExecutionProvider"]


def require_gpu_provider() -> None:
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        raise SecateursError(
            "onnxruntime has no GPU on this machine. Install onnxruntime-gpu, or use "
            f"{option('device', 'cpu')}."
        )
