"""A model compiled by OpenVINO, behind the part of ONNX Runtime's interface that we use."""

import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from secateurs._extras import optional
from secateurs._runtimes.onnxruntime.foreign_session import ForeignSession, Port

FILE_NAME, WEIGHTS_NAME = "openvino_model.xml", "openvino_model.bin"
_TELEMETRY = "openvino_telemetry"


def library() -> Any:
    """Import OpenVINO without its telemetry, which would report the import to its makers."""
    if _TELEMETRY in sys.modules:  # The user's own code has loaded it.
        return optional("openvino")
    sys.modules[_TELEMETRY] = None  # type: ignore[assignment]
    try:
        return optional("openvino")
    finally:
        del sys.modules[_TELEMETRY]


@cache
def _core() -> Any:
    return library().Core()


def _port(value: Any, declared: Mapping[str, list[Any]]) -> Port:
    name = (
        next((each for each in declared if each in value.get_names()), None) or value.get_any_name()
    )
    names = declared.get(name) or [""] * len(value.get_partial_shape())
    lengths = zip(value.get_partial_shape(), names, strict=True)
    shape = [each.get_length() if each.is_static else axis or "dynamic" for each, axis in lengths]
    return Port(name, shape, np.dtype(value.get_element_type().to_dtype()))


class CompiledModel(ForeignSession):
    def __init__(
        self, file: Path | bytes, threads: int | None, lengths: Mapping[str, int] | None = None
    ) -> None:
        """`lengths` fixes dynamic axes, by the names that they have in an ONNX file."""
        model, declared = _core().read_model(file), {}
        self.reads_onnx = isinstance(file, Path) and file.suffix.lower() != ".xml"
        if isinstance(file, Path) and self.reads_onnx:
            graph = onnx.load(file, load_external_data=False).graph
            declared = {
                x.name: [d.dim_param for d in x.type.tensor_type.shape.dim]
                for x in (*graph.input, *graph.output)
            }
        self.inputs = [_port(each, declared) for each in model.inputs]
        self.outputs = [_port(each, {name: [] for name in declared}) for each in model.outputs]
        if lengths:
            model.reshape(
                {
                    x.name: [lengths.get(n, -1) if isinstance(n, str) else n for n in x.shape]
                    for x in self.inputs
                }
            )
        options = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads or 0}
        self._request = _core().compile_model(model, "CPU", options).create_infer_request()

    def run(self, _: None, feed: dict[str, np.ndarray]) -> list[np.ndarray]:
        return [*self._request.infer(feed, share_inputs=True).to_tuple()]


def write_ir(onnx_file: Path, folder: Path) -> int:
    """Save the model in OpenVINO's own files, as it was measured, and return their size."""
    library().save_model(_core().read_model(onnx_file), folder / FILE_NAME, compress_to_fp16=False)
    return sum((folder / name).stat().st_size for name in (FILE_NAME, WEIGHTS_NAME))
