"""Timing single layers on a target, without the model and without an export.

All the layers run one after another, so that their weights compete for the caches as a model's do.
"""

import json
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

from secateurs._runtimes.sessions import Session
from secateurs._runtimes.target import Target, torch_threads
from secateurs._structure.contractions import Convolution

_LEAST_RUNS = 6
_MOST_RUNS = 60
_SECONDS = 1.5
_LEAST_MS = 1e-3
_FLOAT = onnx.TensorProto.FLOAT


@dataclass(frozen=True)
class Kernel:
    """A convolution, or without a `form` a linear layer."""

    rows: int  # a convolution's examples
    inputs: int
    outputs: int
    size: tuple[int, ...] = ()  # of the input's positions
    form: Convolution | None = None

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.rows, self.inputs, *self.size

    @property
    def weight_shape(self) -> tuple[int, ...]:
        if self.form is None:
            return self.inputs, self.outputs
        whole, split = (self.outputs, self.inputs)[:: -1 if self.form.transposed else 1]
        return whole, split // self.form.groups, *self.form.kernel


def time_kernels(kernels: Sequence[Kernel], target: Target) -> list[float]:
    """Milliseconds for each. A busy machine only ever adds time, so a low quantile is taken."""
    times = (_in_torch if target.runtime == "torch" else _in_onnx_runtime)(kernels, target)
    return [float(np.quantile(each[1:], 0.25)) for each in times]


def _repeat(run: Callable[[], object]) -> None:
    end = time.perf_counter() + _SECONDS
    for count in range(_MOST_RUNS):
        if count < _LEAST_RUNS or time.perf_counter() < end:
            run()


def _filled(shape: tuple[int, ...]) -> np.ndarray:
    return np.full(shape, 0.01, np.float32)


def _in_torch(kernels: Sequence[Kernel], target: Target) -> list[list[float]]:
    device = torch.device(target.device)
    calls, times = [], [list[float]() for _ in kernels]
    for kernel in kernels:
        shapes = kernel.input_shape, kernel.weight_shape
        x, weight = (torch.from_numpy(_filled(shape)).to(device) for shape in shapes)
        if (form := kernel.form) is None:
            calls.append(partial(torch.nn.functional.linear, x, weight.T.contiguous()))
        else:
            steps = (
                form.stride,
                form.padding,
                form.dilation,
                form.transposed,
                [0] * len(kernel.size),
            )
            calls.append(partial(torch.convolution, x, weight, None, *steps, form.groups))

    def run() -> None:
        for call, own in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            own.append(1e3 * (time.perf_counter() - start))

    with torch_threads(target.threads), torch.inference_mode():
        _repeat(run)
    return times


def _in_onnx_runtime(kernels: Sequence[Kernel], target: Target) -> list[list[float]]:
    """By its profiler, which leaves out the changes of layout that only a lone layer needs."""
    kernels = [*kernels, *[Kernel(1, 1, 1)] * 3]  # these show what the profiler itself takes
    with tempfile.TemporaryDirectory(prefix="secateurs-") as folder:
        onnx.save(_graph(kernels), file := Path(folder, "kernels.onnx"))
        session = Session(file, target, profile_in=Path(folder))
        feed = {f"in{number}": _filled(each.input_shape) for number, each in enumerate(kernels)}
        _repeat(partial(session.run, feed))
        events = json.loads(session.profile().read_bytes())
    times = defaultdict(list)
    for event in events:
        if event["name"].startswith("layer:"):
            times[int(event["name"].split(":")[1])].append(event["dur"] / 1e3)
    real, empty = np.split(np.array([times[number] for number in range(len(kernels))]), [-3])
    return (np.maximum(real - np.quantile(empty[:, 1:], 0.25), 0) + _LEAST_MS).tolist()


def _graph(kernels: Sequence[Kernel]) -> onnx.ModelProto:
    graph = helper.make_graph([], "kernels", [], [])
    for number, kernel in enumerate(kernels):
        # The runtime names a node that it has rewritten after the node or after its output.
        x, weight, output = f"in{number}", f"weight{number}", f"layer:{number}:"
        operator, settings = "MatMul", {}
        if form := kernel.form:
            operator = "ConvTranspose" if form.transposed else "Conv"
            settings = {
                "strides": form.stride,
                "pads": form.padding * 2,
                "dilations": form.dilation,
            }
        node = helper.make_node(operator, [x, weight], [output], output, **settings)  # type: ignore[arg-type]
        if form:
            node.attribute.append(helper.make_attribute("group", form.groups))
        graph.node.append(node)
        graph.input.append(helper.make_tensor_value_info(x, _FLOAT, kernel.input_shape))
        graph.output.append(helper.make_tensor_value_info(output, _FLOAT, None))
        graph.initializer.append(numpy_helper.from_array(_filled(kernel.weight_shape), weight))
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
