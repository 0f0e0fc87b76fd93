"""Running an ONNX file on the target's device."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor

from secateurs._data import trees
from secateurs._data.calls import Call, as_array
from secateurs._data.heap import trim_heap
from secateurs._errors import SecateursError, option
from secateurs._graph.onnx.foreign import TORCH_TYPES, split_tail
from secateurs._runtimes.onnxruntime.foreign_session import ForeignSession
from secateurs._runtimes.onnxruntime.on_device import open_session
from secateurs._runtimes.target import RUNTIMES, Target

_CUDA = "CUDAExecutionProvider"
_TENSORS = {None, *(f"tensor({each})" for each in TORCH_TYPES)}


class Session:
    """An open ONNX file, which takes a call's tensors in their order."""

    def __init__(self, file: Path, target: Target, lengths: dict[str, int] | None = None) -> None:
        """`lengths` fixes dynamic axes, by their names."""
        trim_heap()
        self._device = torch.device(target.device)
        self._timed = self._session = open_on_target(file, target, lengths=lengths)
        # Outputs such as maps cannot be compared, so `run` returns the tensors that make them.
        if any(getattr(x, "type", None) not in _TENSORS for x in self._timed.get_outputs()):
            split_tail(model := onnx.load(file, "protobuf"))
            self._session = open_on_target(model.SerializeToString(), target)
        self.input_names = [each.name for each in self._session.get_inputs()]
        # A dynamic length is a name or None.
        self.input_shapes = [each.shape for each in self._session.get_inputs()]

    def declared_graph(self, file: Path) -> onnx.GraphProto:
        """Return the file's graph, or for another runtime's format only its inputs and outputs."""
        if isinstance(self._session, ForeignSession) and not self._session.reads_onnx:
            return self._session.as_graph()
        split_tail(model := onnx.load(file, "protobuf", load_external_data=False))
        return model.graph

    def takes(self, call: Call) -> bool:
        return fits(self.input_shapes, call)

    def opened(self, call: Call) -> Callable[[], Any]:
        """Return a function to time, which runs the call without converting or copying it."""
        return self.bound(self.feed(call))

    def bound(self, feed: dict[str, np.ndarray]) -> Callable[[], Any]:
        """Like `opened`, for arrays by name. On a GPU, inputs and outputs stay on the device."""
        if isinstance(self._timed, ForeignSession):
            return self._timed.bound(feed)
        if self._device.type != "cuda":
            return partial(self._timed.run, None, feed)
        binding, index = self._session.io_binding(), self._device.index or 0
        for name, array in feed.items():
            value = onnxruntime.OrtValue.ortvalue_from_numpy(array, "cuda", index)
            binding.bind_ortvalue_input(name, value)
        for output in self._session.get_outputs():
            binding.bind_output(output.name, "cuda", index)

        def run() -> None:
            self._session.run_with_iobinding(binding)
            binding.synchronize_outputs()

        return run

    def feed(self, call: Call) -> dict[str, np.ndarray]:
        return dict(zip(self.input_names, map(as_array, trees.tensors(call)), strict=True))

    def run(self, feed: dict[str, Any]) -> list[Any]:
        return self._session.run(None, feed)

    def outputs(self, call: Call) -> list[Tensor]:
        """Return the file's outputs, on the CPU."""
        return [torch.as_tensor(array) for array in self.run(self.feed(call))]


def fits(declared: list[list[str | int | None]], call: Call) -> bool:
    """Return whether the call's shapes fit those that a file declares."""
    shapes = [tensor.shape for tensor in trees.tensors(call)]
    return [*map(len, declared)] == [*map(len, shapes)] and all(
        fixed == length or not isinstance(fixed, int)
        for pair in zip(declared, shapes, strict=True)
        for fixed, length in zip(*pair, strict=True)
    )


def write_calls(calls: Sequence[Call], file: Path) -> None:
    """Save the arguments as `on_device.read_calls` takes them."""
    arrays: dict[str, Any] = {
        f"{number}_{place}": as_array(tensor)
        for number, call in enumerate(calls)
        for place, tensor in enumerate(trees.tensors(call))
    }
    np.savez(file, **arrays)


def open_on_target(
    file: Path | bytes,
    target: Target,
    profile_in: Path | None = None,
    lengths: dict[str, int] | None = None,
) -> onnxruntime.InferenceSession:
    """Open a file, and refuse the runtime's silent fallback from a GPU to the CPU."""
    if target.runtime in RUNTIMES and (other := resolve_name(RUNTIMES[target.runtime]).session):
        return other(file, target.threads, lengths)
    session = open_session(file, target.threads, profile_in, providers(target), lengths)
    if torch.device(target.device).type == "cuda":
        if _CUDA not in session.get_providers():
            raise SecateursError(
                f"onnxruntime lists CUDA but could not load it for '{target.device}', and would "
                "run on the CPU. Install the CUDA and cuDNN versions that onnxruntime-gpu needs, "
                f"or use {option('device', 'cpu')}."
            )
        session.disable_fallback()
    return session


def providers(target: Target) -> list[Any]:
    if (device := torch.device(target.device)).type != "cuda":
        return ["CPUExecutionProvider"]
    require_gpu_provider()
    return [(_CUDA, {"device_id": device.index or 0}), "CPUExecutionProvider"]


def require_gpu_provider() -> None:
    if _CUDA not in onnxruntime.get_available_providers():
        raise SecateursError(
            "onnxruntime has no GPU on this machine. Install onnxruntime-gpu, or use "
            f"{option('device', 'cpu')}."
        )
