"""The folder with which another machine measures itself."""

import json
import shutil
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from torch import nn

from secateurs._costs.latency import layer_kernels, model_digest, usable
from secateurs._data import trees
from secateurs._data.calls import Call, as_call, checked_outputs
from secateurs._data.isolation import isolated
from secateurs._data.models import throwaway
from secateurs._graph.surgery.apply import plain
from secateurs._pipeline.common import sound_copy
from secateurs._pipeline.methods import Methods
from secateurs._pipeline.precision import worthwhile_kinds
from secateurs._progress import Progress
from secateurs._runtimes.deployment import Deployment, deploy
from secateurs._runtimes.kernels import kernel_graph
from secateurs._runtimes.latency_table import kernels_to_time
from secateurs._runtimes.onnxruntime import on_device
from secateurs._runtimes.onnxruntime.quantize.int8 import overflow_probe
from secateurs._runtimes.onnxruntime.quantize.quantizer import (
    PACKED,
    Quantization,
    QuantizationError,
    Quantizer,
)
from secateurs._runtimes.onnxruntime.sessions import Session
from secateurs._runtimes.profile import FLOAT, VERSION
from secateurs._runtimes.target import Target


def write_probe(
    model: nn.Module, inputs: list[Any], methods: Methods, folder: Path, progress: Progress
) -> None:
    """`inputs` holds the arguments of some calls. The first is the one to time."""
    with isolated():
        model = sound_copy(model)
        calls = [as_call(each, model, None) for each in inputs]
        checked_outputs(calls[0], throwaway(model))
        progress.say("Exporting the original")
        original = deploy(model, calls[0], Target())
        assert original.exported is not None
        for file in original.exported.files:
            is_graph = file == original.exported.file
            shutil.copyfile(file, folder / (on_device.ORIGINAL if is_graph else file.name))
        session = Session(original.exported.file, Target())
        _write_examples([*filter(session.takes, calls)], folder / on_device.EXAMPLES)

        models, in_int8 = {FLOAT: on_device.ORIGINAL}, set[str]()
        for kind, file, keys in _quantized(original, methods, progress):
            models[kind] = f"{kind.replace(' ', '-')}.onnx"
            shutil.copyfile(file, folder / models[kind])
            in_int8.update(keys)
        progress.say("Writing the layers")
        layers = {"layers-float.onnx": _write_layers(original, (), folder / "layers-float.onnx")}
        if in_int8:
            file = folder / "layers-int8.onnx"
            layers[file.name] = _write_layers(original, in_int8, file)
        digest = model_digest(layer_kernels(plain(model), original.timed))
    manifest = {"version": VERSION, "model": digest, "models": models, "layers": layers}
    (folder / on_device.MANIFEST).write_text(json.dumps(manifest))
    (folder / on_device.OVERFLOW).write_bytes(overflow_probe())
    shutil.copyfile(on_device.__file__, folder / "on_device.py")


def _write_examples(calls: list[Call], file: Path) -> None:
    arrays: dict[str, Any] = {
        f"{number}_{place}": tensor.cpu().numpy()
        for number, call in enumerate(calls)
        for place, tensor in enumerate(trees.tensors(call))
    }
    np.savez(file, **arrays)


def _quantized(
    original: Deployment, methods: Methods, progress: Progress
) -> Iterator[tuple[str, Path, set[str]]]:
    """Each precision's kind, its file and its layers in int8. They serve only for timing."""
    if not methods.quantizes:
        return
    quantizer = Quantizer(original, [original.call], {})
    for kind in worthwhile_kinds(methods, quantizer):
        progress.say(f"Quantizing to {kind}")
        with suppress(QuantizationError):
            exported = quantizer(recipe := Quantization(kind, is_timed=True)).exported
            assert exported is not None
            yield kind, exported.file, {x.key for x in quantizer.products(recipe) if kind != PACKED}


def _write_layers(original: Deployment, in_int8: Collection[str], file: Path) -> list[str]:
    kernels = kernels_to_time(usable(layer_kernels(plain(original.model), original.timed, in_int8)))
    onnx.save(kernel_graph(kernels), file)
    return [each.name for each in kernels]
