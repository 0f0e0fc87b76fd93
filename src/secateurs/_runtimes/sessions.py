"""Running an ONNX file."""

from pathlib import Path
from typing import Any

import onnxruntime
import torch
from torch import Tensor

from secateurs._data import trees
from secateurs._data.calls import Call
from secateurs._runtimes.target import Target


class Session:
    def __init__(self, file: Path, target: Target) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = int(target.threads or 0)
        # Idle threads would go on spinning, on the time of whichever model runs next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        device = torch.device(target.device)
        providers: list[Any] = ["CPUExecutionProvider"]
        if device.type == "cuda":
            providers.insert(0, ("CUDAExecutionProvider", {"device_id": device.index or 0}))
        self._session = onnxruntime.InferenceSession(file, options, providers)

    def takes(self, call: Call) -> bool:
        declared = [each.shape for each in self._session.get_inputs()]
        shapes = [tensor.shape for tensor in trees.tensors(call)]
        return [*map(len, declared)] == [*map(len, shapes)] and all(
            fixed == length or not isinstance(fixed, int)
            for pair in zip(declared, shapes, strict=True)
            for fixed, length in zip(*pair, strict=True)
        )

    def feed(self, call: Call) -> dict[str, Any]:
        names = [each.name for each in self._session.get_inputs()]
        arrays = [tensor.cpu().contiguous().numpy() for tensor in trees.tensors(call)]
        return dict(zip(names, arrays, strict=True))

    def run(self, feed: dict[str, Any]) -> list[Any]:
        return self._session.run(None, feed)

    def outputs(self, call: Call) -> list[Tensor]:
        return [torch.as_tensor(array) for array in self.run(self.feed(call))]


def has_gpu_provider() -> bool:
    return "CUDAExecutionProvider" in onnxruntime.get_available_providers()
