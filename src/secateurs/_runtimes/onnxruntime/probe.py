"""The folder with which another machine measures itself."""

import json
import shutil
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

import onnx

from secateurs._data.calls import Call
from secateurs._progress import Progress
from secateurs._runtimes.kernels import layer_kernels, model_digest, non_empty, timed_trace
from secateurs._runtimes.latency_table import kernels_to_time
from secateurs._runtimes.onnxruntime import on_device
from secateurs._runtimes.onnxruntime.artifact import OnnxArtifact
from secateurs._runtimes.onnxruntime.kernel_graph import kernel_graph
from secateurs._runtimes.onnxruntime.quantize.files import copy_model
from secateurs._runtimes.onnxruntime.quantize.int8 import overflow_probe
from secateurs._runtimes.onnxruntime.quantize.quantizer import OnnxQuantizer
from secateurs._runtimes.onnxruntime.sessions import write_calls
from secateurs._runtimes.protocol import Quantization, QuantizationError


def write_probe(
    original: OnnxArtifact,
    calls: list[Call],
    precisions: list[str],
    folder: Path,
    progress: Progress,
) -> None:
    for file in original.exported.files:
        is_graph = file == original.exported.file
        shutil.copyfile(file, folder / (on_device.ORIGINAL if is_graph else file.name))
    write_calls([*filter(original.session().takes, calls)], folder / on_device.EXAMPLES)

    models, in_int8 = {on_device.FLOAT: on_device.ORIGINAL}, set[str]()
    for precision, artifact in _quantized(original, precisions, progress):
        models[precision] = f"{precision.replace(' ', '-')}.onnx"
        copy_model(artifact.exported.file, folder / models[precision])
        in_int8.update(artifact.int8_layers)
    progress.say("Writing the layers")
    layers = {"layers-float.onnx": _write_layers(original, (), folder / "layers-float.onnx")}
    if in_int8:
        layers["layers-int8.onnx"] = _write_layers(original, in_int8, folder / "layers-int8.onnx")
    digest = model_digest(layer_kernels(timed_trace(original.model, original.call)))
    manifest = {"version": on_device.VERSION, "model": digest, "models": models, "layers": layers}
    (folder / on_device.MANIFEST).write_text(json.dumps(manifest))
    (folder / on_device.OVERFLOW).write_bytes(overflow_probe())
    shutil.copyfile(on_device.__file__, folder / "on_device.py")


def _quantized(
    original: OnnxArtifact, wanted: list[str], progress: Progress
) -> Iterator[tuple[str, OnnxArtifact]]:
    """Yield the model in each precision that suits it. These files serve only for timing."""
    if wanted:
        quantizer = OnnxQuantizer(original, [original.call], {})
        for precision in filter(quantizer.suits, wanted):
            progress.say(f"Quantizing to {precision}")
            with suppress(QuantizationError):
                yield precision, quantizer(Quantization(precision, is_timed=True))


def _write_layers(original: OnnxArtifact, in_int8: Collection[str], file: Path) -> list[str]:
    kernels = kernels_to_time(
        non_empty(layer_kernels(timed_trace(original.model, original.call), in_int8))
    )
    onnx.save(kernel_graph(kernels), file)
    return [each.name for each in kernels]
