"""A .tflite file in LiteRT's interpreter, which takes and gives tensors as the module does."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from secateurs._data.isolation import silenced
from secateurs._extras import optional
from secateurs._runtimes.litert.layout import METADATA, Layout, guessed_layout
from secateurs._runtimes.onnxruntime.foreign_session import ForeignSession, Port

FILE_NAME = "model.tflite"

Details = dict[str, Any]  # of a tensor, as the interpreter gives them


def schema() -> Any:
    return optional("ai_edge_litert.schema_py_generated")


def open_interpreter(content: bytes, threads: int | None) -> Any:
    library = optional("ai_edge_litert.interpreter")
    with silenced():  # It announces its delegate.
        interpreter = library.Interpreter(model_content=content, num_threads=threads)
        interpreter.allocate_tensors()
    return interpreter


class LiteRtSession(ForeignSession):
    def __init__(self, file: Path | bytes, threads: int | None, lengths: object = None) -> None:
        content = file.read_bytes() if isinstance(file, Path) else file
        self.interpreter = interpreter = open_interpreter(content, threads)
        model = schema().Model.GetRootAs(content)
        self.file_inputs = _by_name(interpreter.get_input_details(), model, "Inputs")
        self.file_outputs = _by_name(interpreter.get_output_details(), model, "Outputs")
        sides = self.file_inputs, self.file_outputs
        shapes = [{name: x["shape"].tolist() for name, x in side.items()} for side in sides]
        self.layout = _stored_layout(model) or guessed_layout(*shapes)
        self.inputs, self.outputs = ([*map(self._port, side, side.values())] for side in sides)

    def run(self, _: None, feed: dict[str, np.ndarray]) -> list[np.ndarray]:
        tokens = next((feed[name].shape[1] for name in self.layout.padding), None)
        found = zip(self.file_outputs.items(), self.bound(feed)(), strict=True)
        return [self.layout.for_module(name, _real(x, own), tokens) for (name, own), x in found]

    def bound(self, feed: dict[str, np.ndarray]) -> Callable[[], list[np.ndarray]]:
        interpreter, outputs = self.interpreter, [x["index"] for x in self.file_outputs.values()]
        arrays = {
            own["index"]: _stored(
                self.layout.for_file(name, feed[name], own["shape"].tolist()), own
            )
            for name, own in self.file_inputs.items()
        }

        def run() -> list[np.ndarray]:
            for index, array in arrays.items():
                interpreter.set_tensor(index, array)
            interpreter.invoke()
            return [*map(interpreter.get_tensor, outputs)]

        return run

    def operators(self) -> list[str]:
        """List the operators that run. Each DELEGATE is one of XNNPACK's partitions."""
        listed = (
            self.interpreter._get_ops_details()
        )  # The replaced ones come before their delegate.
        makers = {int(index): each for each in listed for index in each["outputs"]}
        wanted, used = [each["index"] for each in self.file_outputs.values()], {}
        for index in wanted:
            if (maker := makers.get(index)) and maker["index"] not in used:
                used[maker["index"]] = maker["op_name"]
                wanted += maker["inputs"].tolist()
        return [*used.values()]

    def _port(self, name: str, details: Details) -> Port:
        dtype = np.float32 if details["quantization"][0] else details["dtype"]
        return Port(
            name, self.layout.module_shape(name, details["shape"].tolist()), np.dtype(dtype)
        )


def _by_name(tensors: list[Details], model: Any, side: str) -> dict[str, Details]:
    """Take the names from the file's signature, if it has one."""
    names: dict[int, str] = {}
    if signature := model.SignatureDefsLength() and model.SignatureDefs(0):
        entries = map(getattr(signature, side), range(getattr(signature, f"{side}Length")()))
        names = {each.TensorIndex(): each.Name().decode() for each in entries}
    return {names.get(each["index"], str(each["name"])): each for each in tensors}


def _stored_layout(model: Any) -> Layout | None:
    for entry in map(model.Metadata, range(model.MetadataLength())):
        if entry.Name() == METADATA:
            return Layout(**json.loads(model.Buffers(entry.Buffer()).DataAsNumpy().tobytes()))
    return None


def _stored(array: np.ndarray, details: Details) -> np.ndarray:
    """Other tools' files may take quantized inputs."""
    step, zero = details["quantization"]
    if step:
        limits = np.iinfo(details["dtype"])
        array = (np.round(array / step) + zero).clip(limits.min, limits.max)
    return np.array(array, details["dtype"], order="C")


def _real(array: np.ndarray, details: Details) -> np.ndarray:
    step, zero = details["quantization"]
    return (array.astype(np.float32) - zero) * np.float32(step) if step else array
