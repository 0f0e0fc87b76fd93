"""A .tflite file with one layer, to time that layer on its own."""

import math

import numpy as np

from secateurs._runtimes.kernels import Kernel
from secateurs._runtimes.litert.graph import with_new
from secateurs._runtimes.litert.session import schema
from secateurs._runtimes.litert.writing import Writer

_STEP = 0.01


def kernel_file(kernel: Kernel) -> bytes:
    """A convolution of another rank, or a transposed one, is timed as a like one in two axes."""
    empty = {"subgraphs": [schema().SubGraphT()], "buffers": [schema().BufferT()]}
    writer = Writer(with_new(schema().ModelT(), version=3, operatorCodes=[], **empty))
    if (form := kernel.form) is None:
        kind, options, settings = "FULLY_CONNECTED", "FullyConnectedOptions", {}
        before, after, weight = [kernel.rows], [kernel.rows], [kernel.outputs, kernel.inputs]
    else:
        stride = (1,) if form.transposed else form.stride
        size, taps, stride = (
            (math.prod(x[:-1]), x[-1]) for x in (kernel.size, form.kernel, stride)
        )
        before = [kernel.rows, *size]
        after = [kernel.rows, *(-(-n // step) for n, step in zip(size, stride, strict=True))]
        kind, options, settings = (
            "CONV_2D",
            "Conv2DOptions",
            {"strideH": stride[0], "strideW": stride[1]},
        )
        weight = [kernel.outputs, *taps, kernel.inputs // form.groups]
        if form.groups == kernel.inputs > 1:
            kind, options = "DEPTHWISE_CONV_2D", "DepthwiseConv2DOptions"
            settings["depthMultiplier"] = kernel.outputs // kernel.inputs
            weight = [1, *taps, kernel.outputs]

    def tensor(shape: list[int], dtype: str, is_stored: bool, steps: list[float]) -> int:
        like = with_new(schema().TensorT(), shape=shape, type=getattr(schema().TensorType, dtype))
        if dtype != "FLOAT32":
            like.quantization = with_new(
                schema().QuantizationParametersT(),
                scale=steps,
                zeroPoint=[0] * len(steps),
                quantizedDimension=3 * (is_stored and len(shape) == 4 and kind != "CONV_2D"),
            )
        values = np.ones(shape, dtype.lower()) if is_stored else None
        return writer.tensor(like, f"t{len(writer.main.tensors)}", values)

    is_static, each = kernel.int8 and form is not None, [_STEP] * kernel.outputs
    activations = "INT8" if is_static else "FLOAT32"
    inputs = (
        tensor([*before, kernel.inputs], activations, False, [1]),
        tensor(weight, "INT8" if kernel.int8 else "FLOAT32", True, each),
        tensor([kernel.outputs], "INT32" if is_static else "FLOAT32", True, each),
    )
    output = tensor([*after, kernel.outputs], activations, False, [1])
    writer.operator(kind, inputs, output, options, **settings)
    writer.main.inputs, writer.main.outputs = [inputs[0]], [output]
    return writer.to_bytes()
