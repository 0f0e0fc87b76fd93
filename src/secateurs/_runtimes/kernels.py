"""Timing single layers on a target, without the model and without an export.

All the layers run one after another, so that their weights compete for the caches as a model's do.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

from secateurs._graph.trace.contractions import Convolution
from secateurs._runtimes.onnxruntime.on_device import (
    EMPTY_LAYERS,
    layer_times,
    open_session,
    usual_time,
)
from secateurs._runtimes.onnxruntime.sessions import providers
from secateurs._runtimes.target import Target, torch_threads

_LEAST_RUNS = 6
_MOST_RUNS = 60
_SECONDS = 1.5


@dataclass(frozen=True)
class Kernel:
    """A convolution, or without a `form` a linear layer."""

    rows: int  # a convolution's examples
    inputs: int
    outputs: int
    size: tuple[int, ...] = ()  # of the input's positions
    form: Convolution | None = None
    int8: bool = False

    @property
    def name(self) -> str:
        """As saved profiles know it."""
        return str(astuple(self))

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
    """Milliseconds for each."""
    times = (_in_torch if target.runtime == "torch" else _in_onnx_runtime)(kernels, target)
    return [*map(usual_time, times)]


def _repeat(run: Callable[[], object]) -> None:
    end = time.perf_counter() + _SECONDS
    for count in range(_MOST_RUNS):
        if count < _LEAST_RUNS or time.perf_counter() < end:
            run()


def _filled(shape: tuple[int, ...], dtype: type = np.float32) -> np.ndarray:
    return np.ones(shape, dtype)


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
    model = kernel_graph(kernels).SerializeToString()
    opener = partial(open_session, model, target.threads, providers=providers(target))
    return layer_times(opener, _repeat)


def kernel_graph(kernels: Sequence[Kernel]) -> onnx.ModelProto:
    kernels = [*kernels, *[Kernel(1, 1, 1)] * EMPTY_LAYERS]
    graph = helper.make_graph([], "kernels", [], [])
    constants = {"scale": np.float32(0.1), "unsigned": np.uint8(0), "signed": np.int8(0)}
    graph.initializer.extend(numpy_helper.from_array(np.array(v), k) for k, v in constants.items())
    for number, kernel in enumerate(kernels):
        # The runtime names a node that it has rewritten after the node or after its output.
        x, weight, output = f"in{number}", f"weight{number}", f"layer:{number}:"
        graph.node.append(_node(kernel, x, weight, output))
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(_input_type(kernel)))
        graph.input.append(helper.make_tensor_value_info(x, kind, kernel.input_shape))
        graph.output.append(helper.make_tensor_value_info(output, kind, None))
        weights = _filled(kernel.weight_shape, np.int8 if kernel.int8 else np.float32)
        graph.initializer.append(numpy_helper.from_array(weights, weight))
    operators = [helper.make_opsetid("", 18), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=operators, ir_version=9)


def _input_type(kernel: Kernel) -> type:
    """Convolutions are quantized statically, and linear layers dynamically."""
    return np.uint8 if kernel.int8 and kernel.form else np.float32


def _node(kernel: Kernel, x: str, weight: str, output: str) -> onnx.NodeProto:
    operator, inputs = "MatMul", [x, weight]
    settings: dict[str, Any] = {}
    if form := kernel.form:
        operator = "ConvTranspose" if form.transposed else "Conv"
        settings = {"strides": form.stride, "pads": form.padding * 2}
        settings |= {"dilations": form.dilation, "group": form.groups}
    if kernel.int8 and form:
        operator = "QLinearConv"
        inputs = [x, "scale", "unsigned", weight, "scale", "signed", "scale", "unsigned"]
    elif kernel.int8:
        operator, inputs = "DynamicQuantizeMatMul", [x, weight, "scale", "signed"]
        settings = {"domain": "com.microsoft"}
    return helper.make_node(operator, inputs, [output], output, **settings)
