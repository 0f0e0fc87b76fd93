"""Looking backwards from a tensor through an ONNX graph, in order to match a pattern of nodes."""

from collections import Counter

import numpy as np
from onnx import GraphProto, numpy_helper


class Patterns:
    def __init__(self, graph: GraphProto) -> None:
        self.producers = {name: node for node in graph.node for name in node.output}
        self.constants = {each.name: each for each in graph.initializer}
        self.readers = Counter(name for node in graph.node for name in node.input)
        self.readers.update(each.name for each in graph.output)

    def inputs(self, name: str, op_type: str) -> list[str]:
        """Return the inputs of the node that produces a tensor, if the node is of that type."""
        producer = self.producers.get(name)
        return list(producer.input) if producer and producer.op_type == op_type else []

    def array(self, name: str) -> np.ndarray:
        return numpy_helper.to_array(self.constants[name])

    def scalar(self, name: str) -> float | None:
        tensor = self.constants.get(name)
        if tensor is None or any(length != 1 for length in tensor.dims):
            return None
        return float(self.array(name).item())
