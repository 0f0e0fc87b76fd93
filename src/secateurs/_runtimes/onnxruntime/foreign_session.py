"""The part of ONNX Runtime's session that we use, for another runtime to implement."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper


class Port(NamedTuple):
    """An input or an output. A dynamic axis has a name in place of its length."""

    name: str
    shape: list[int | str]
    dtype: np.dtype


class ForeignSession:
    inputs: list[Port]
    outputs: list[Port]
    reads_onnx = False  # whether the open file is an ONNX file

    def get_inputs(self) -> list[Port]:
        return self.inputs

    def get_outputs(self) -> list[Port]:
        return self.outputs

    def run(self, _: None, feed: dict[str, np.ndarray]) -> list[np.ndarray]:
        raise NotImplementedError

    def bound(self, feed: dict[str, np.ndarray]) -> Callable[[], Any]:
        """Return a function to time, which does not convert the inputs again."""
        return partial(self.run, None, feed)

    def as_graph(self) -> onnx.GraphProto:
        """Return a graph without nodes that declares the same inputs and outputs."""

        def declared(port: Port) -> onnx.ValueInfoProto:
            kind = helper.np_dtype_to_tensor_dtype(port.dtype)
            return helper.make_tensor_value_info(port.name, kind, port.shape)

        inputs, outputs = ([*map(declared, side)] for side in (self.inputs, self.outputs))
        return helper.make_graph([], "interface", inputs, outputs)
