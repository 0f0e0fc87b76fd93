"""Reading and editing an ONNX graph: folding its constants, and finding its weights."""

import copy
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper
from torch import Tensor

from secateurs._data.scratch import Scratch
from secateurs._graph.onnx.protos import (
    all_nodes,
    attributes_of,
    inputs_of,
    rename_values,
    replace_all,
    subgraphs,
)

_SMALLEST_TABLE, _LARGE_TABLE = 1024, 2**20
_LARGEST_VALUE = 1e4  # a constant with larger values is a mask


@dataclass(frozen=True, eq=False)
class Weight:
    """An initializer that can be quantized, with its view as (groups, outputs, columns)."""

    name: str
    values: Tensor
    axes: tuple[int, ...]  # in the order of the matrix form
    rows: tuple[int, int]  # groups and outputs
    nodes: list[NodeProto]  # the convolutions or matrix products that apply it; none for a table
    is_looked_up: bool = False  # whether it is a table of which only Gathers read rows

    @property
    def is_large_lookup(self) -> bool:
        """Whether unpacking all of it, as the file is opened, would take much time and memory."""
        return self.is_looked_up and self.values.numel() >= _LARGE_TABLE

    @property
    def matrix(self) -> Tensor:
        return self.values.permute(self.axes).reshape(*self.rows, -1)

    @property
    def is_convolution(self) -> bool:
        return any(node.op_type == "Conv" for node in self.nodes)

    @property
    def kernel_size(self) -> int:
        return math.prod(self.values.shape[2:]) if self.nodes else 1

    def shaped(self, matrix: Tensor) -> np.ndarray:
        """Give a matrix the initializer's own layout."""
        permuted = matrix.reshape(self.values.permute(self.axes).shape)
        return permuted.permute(*np.argsort(self.axes)).contiguous().numpy()


class ConstantWriter:
    """Adds nodes and their constants to a graph. Calling it adds a node, and names its output."""

    def __init__(self, graph: GraphProto, prefix: str) -> None:
        self._graph, self._nodes = graph, list[NodeProto]()
        self._names = (f"{prefix}{number}" for number in itertools.count())

    def constant(self, values: np.ndarray | np.generic | list[int]) -> str:
        # Shapes must be int64, which NumPy 1 on Windows does not choose by itself.
        array = np.asarray(values, np.int64 if isinstance(values, list) else None)
        return add_constant(self._graph, next(self._names), array)

    def __call__(self, operator: str, *inputs: Any, output: str = "", **attributes: Any) -> str:
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        output = output or next(self._names)
        self._nodes.append(helper.make_node(operator, names, [output], output, **attributes))
        return output

    def take_nodes(self) -> list[NodeProto]:
        """Hand over the nodes so far, for a caller who places them."""
        nodes, self._nodes = self._nodes, []
        return nodes

    def rewriting(self) -> Iterator[NodeProto]:
        """Yield each node of the graph, and put what is written meanwhile before it.

        If the last node written has the same output, it takes that node's place.
        """
        nodes: list[NodeProto] = []
        for node in self._graph.node:
            yield node
            written = self.take_nodes()
            nodes += written if written and written[-1].output == node.output else [*written, node]
        replace_all(self._graph.node, nodes)

    def finish(self) -> None:
        """Put the nodes before all others, and drop the initializers that they replace."""
        computed = {node.output[0] for node in self._nodes}
        _drop_initializers(self._graph, computed)
        replace_all(self._graph.node, [*self.take_nodes(), *self._graph.node])


def folded(file: Path, keeps_names: bool = False) -> ModelProto:
    """Load a file with norms folded into convolutions, and linear layers as plain MatMuls.

    Each node has a name of its own: with `keeps_names`, the one that it had if that can be.
    """
    scratch, options = Scratch(), onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(scratch.path / file.name)
    if file.with_name(data := f"{file.name}.data").exists():
        options.add_session_config_entry(
            "session.optimized_model_external_initializers_file_name", data
        )
    onnxruntime.InferenceSession(
        file, options, ["CPUExecutionProvider"], disabled_optimizers=["MatMulAddFusion"]
    )
    model = onnx.load(options.optimized_model_filepath)
    used = {"", "com.microsoft", *(node.domain for node in all_nodes(model.graph))}
    replace_all(model.opset_import, [each for each in model.opset_import if each.domain in used])
    _lift_weights(model.graph)
    _split_gemms(model.graph)
    counts = Counter(node.name for node in all_nodes(model.graph))
    for number, node in enumerate(all_nodes(model.graph)):
        if not (keeps_names and node.name and counts[node.name] == 1):
            node.name = f"{node.op_type}{'_renamed' * keeps_names}{number}"
    return model


def _lift_weights(graph: GraphProto) -> None:
    """Move the subgraphs' weights to the main graph. An LSTM is quantized only beside its own."""
    for number, inner in enumerate([*subgraphs(*graph.node)]):
        staying = {x for node in inner.node if node.op_type == "LSTM" for x in node.input}
        staying |= {each.name for each in (*inner.input, *inner.output)}
        weights = [x for x in inner.initializer if len(x.dims) > 1 and x.name not in staying]
        names = {each.name: f"{each.name}_of_graph{number}" for each in weights}
        for each in weights:
            add_constant(graph, names[each.name], numpy_helper.to_array(each))
        rename_values(inner, names)
        _drop_initializers(inner, {*names})


def find_weights(graph: GraphProto, parameters: Sequence[Tensor]) -> list[Weight]:
    """A weight that equals one of the module's `parameters` shares its memory."""
    users, weights = users_of(graph), []
    for tensor in graph.initializer:
        if tensor.data_type != onnx.TensorProto.FLOAT or len(shape := tensor.dims) < 2:
            continue
        values = _shared(numpy_helper.to_array(tensor), parameters)
        nodes = [node for node in users[tensor.name] if node.input[1:2] == [tensor.name]]
        kinds = {node.op_type for node in nodes} if nodes == users[tensor.name] else set()
        axes = tuple(range(len(shape)))
        if kinds == {"Conv"}:
            groups = attributes_of(nodes[0]).get("group", 1)
            rows = groups, shape[0] // groups
            weights.append(Weight(tensor.name, values, (0, *axes[2:], 1), rows, nodes))
        elif kinds == {"MatMul"} and len(shape) == 2:
            weights.append(Weight(tensor.name, values, (1, 0), (1, shape[1]), nodes))
        elif values.numel() >= _SMALLEST_TABLE and values.norm(torch.inf) < _LARGEST_VALUE:
            rows = 1, values.numel() // shape[-1] if shape[-1] >= 16 else shape[0]
            is_looked_up = (
                len(shape) == 2
                and rows[1] == shape[0]
                and all(
                    node.op_type == "Gather" and not attributes_of(node).get("axis")
                    for node in users[tensor.name]
                )
            )
            weights.append(Weight(tensor.name, values, axes, rows, [], is_looked_up))
    return weights


def _shared(array: np.ndarray, parameters: Sequence[Tensor]) -> Tensor:
    for each in (x.detach() for x in parameters if x.shape == array.shape):
        is_comparable = each.is_cpu and each.dtype == torch.float32 and each.is_contiguous()
        if is_comparable and all(map(np.array_equal, each.numpy(), array)):
            return each
    return torch.from_numpy(array.copy())


def users_of(graph: GraphProto) -> dict[str, list[NodeProto]]:
    users = defaultdict(list)
    for node in graph.node:
        for name in inputs_of(node):
            users[name].append(node)
    return users


def shift_outputs(graph: GraphProto, layer: str, shift: Tensor) -> None:
    """Add to the bias of the node of that name, if it has one."""
    node = next(each for each in graph.node if each.name == layer)
    if node.op_type == "MatMul":
        after = users_of(graph)[node.output[0]]
        if [each.op_type for each in after] != ["Add"]:
            return
        node, places = after[0], range(2)
    else:
        places = range(2, len(node.input))
    biases = {each.name: each for each in graph.initializer if each.dims == [len(shift)]}
    for place in places:
        if node.input[place] in biases:
            # Under a new name, since layers with equal biases share them.
            values = numpy_helper.to_array(biases[node.input[place]]) + shift.numpy()
            node.input[place] = add_constant(graph, f"{layer}_shifted_bias", values)


def add_constant(graph: GraphProto, name: str, values: np.ndarray) -> str:
    graph.initializer.append(numpy_helper.from_array(values, name))
    return name


def drop_unused(graph: GraphProto) -> None:
    """Delete the initializers that nothing reads, and the declared shapes of inner tensors."""
    _drop_initializers(graph, {each.name for each in graph.initializer} - _names_read(graph))
    del graph.value_info[:]


def without(model: ModelProto, initializers: set[str]) -> ModelProto:
    """Delete these, and return a copy, since protobuf frees nothing until a whole message goes."""
    _drop_initializers(model.graph, initializers)
    return copy.deepcopy(model)


def _drop_initializers(graph: GraphProto, names: set[str]) -> None:
    for number in reversed(range(len(graph.initializer))):
        if graph.initializer[number].name in names:
            del graph.initializer[number]


def drop_unread_nodes(graph: GraphProto) -> None:
    while True:
        used = _names_read(graph)
        unread = [n for n, node in enumerate(graph.node) if used.isdisjoint(node.output)]
        if not unread:
            return
        for number in reversed(unread):
            del graph.node[number]


def _names_read(graph: GraphProto) -> set[str]:
    return {each.name for each in graph.output}.union(users_of(graph))


def pool_means(graph: GraphProto, images: set[str]) -> None:
    """Rewrite these 4-D tensors' spatial means as GlobalAveragePool, which runs in 8 bits."""
    constants = {each.name: each for each in graph.initializer}
    for node in graph.node:
        if node.op_type == "ReduceMean" and node.input[0] in images:
            given: dict[str, Any] = {"axes": [], "keepdims": 1} | attributes_of(node)
            if node.input[-1] in constants:
                given["axes"] = numpy_helper.to_array(constants[node.input[-1]]).flat
            if sorted(each % 4 for each in given["axes"]) == [2, 3] and given["keepdims"]:
                node.CopyFrom(
                    helper.make_node("GlobalAveragePool", node.input[:1], node.output, node.name)
                )


def _split_gemms(graph: GraphProto) -> None:
    """Rewrite each Gemm as MatMul and Add, since the 4-bit and dynamic kernels take no Gemm."""
    constants = {each.name: each for each in graph.initializer}
    write = ConstantWriter(graph, "gemm_product")
    for node in write.rewriting():
        attributes = {"alpha": 1, "beta": 1, "transA": 0} | attributes_of(node)
        is_plain = (attributes["alpha"], attributes["beta"], attributes["transA"]) == (1, 1, 0)
        if node.op_type != "Gemm" or not is_plain or node.input[1] not in constants:
            continue
        x, weight, *bias = filter(None, node.input)
        if attributes.get("transB"):
            if f"{weight}_T" not in constants:
                add_constant(graph, f"{weight}_T", numpy_helper.to_array(constants[weight]).T)
                constants[f"{weight}_T"] = graph.initializer[-1]
            weight += "_T"
        if bias:
            write("Add", write("MatMul", x, weight), *bias, output=node.output[0])
        else:
            write("MatMul", x, weight, output=node.output[0])
    drop_unused(graph)
