"""What a user's file takes and returns, which a result must keep."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from onnx import GraphProto, ModelProto, ValueInfoProto, helper
from torch import Tensor

from secateurs._errors import SecateursError
from secateurs._graph.onnx.operators import torch_type
from secateurs._graph.onnx.protos import all_nodes

_SHAPED_BY_VALUES = {"NonMaxSuppression", "NonZero", "Compress", "Unique", "Loop"}
_DESCRIPTION = (
    *("producer_name", "producer_version", "domain", "model_version"),
    *("doc_string", "metadata_props"),
)


@dataclass(frozen=True)
class Declared:
    """An input, as the file declares it."""

    name: str
    dtype: np.dtype
    shape: tuple[int | str | None, ...] | None  # a dynamic axis is its name, or None

    @staticmethod
    def of(value: ValueInfoProto) -> "Declared":
        dtype = helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        return Declared(value.name, dtype, _shape(value))

    def converted(self, given: Any) -> Tensor:
        """Give it the declared type. A scalar may come once for each example."""
        tensor = torch.as_tensor(given)
        if self.shape == () and tensor.ndim:
            if len(values := tensor.unique()) != 1:
                raise SecateursError(
                    f"The file takes one value of '{self.name}' in a call, but a batch holds "
                    f"{len(values)}. Give all the examples the same, or pass a list of calls."
                )
            tensor = values[0]
        converted = tensor.to(torch_type(self.dtype))
        if not (converted.is_floating_point() or (converted == tensor).all()):
            raise SecateursError(
                f"The file takes whole numbers as '{self.name}', and {self.dtype} cannot hold "
                "those in the data."
            )
        return converted


@dataclass(frozen=True)
class Interface:
    inputs: tuple[Declared, ...]
    outputs: tuple[str, ...]  # of the module, which ends before the tail
    opsets: dict[str, int]
    only_batch_size: int
    outline: bytes  # what `outline_of` returns, with the nodes of the tail


def only_batch_size(graph: GraphProto, given: Iterable[ValueInfoProto]) -> int:
    """Return a fixed batch size if the results of several calls cannot be joined, and else 0."""
    inputs = [*map(_shape, given)]
    if not (inputs and inputs[0] and isinstance(size := inputs[0][0], int)):
        return 0
    has_rows = all(x is None or x[:1] == (size,) for x in (*inputs, *map(_shape, graph.output)))
    is_regular = _SHAPED_BY_VALUES.isdisjoint(node.op_type for node in all_nodes(graph))
    return 0 if has_rows and is_regular else size


def outline_of(model: ModelProto) -> ModelProto:
    """Return the model's description, opsets, inputs and outputs, without its nodes."""
    old, fields = model.graph, ("ir_version", "opset_import", *_DESCRIPTION)
    weights = {each.name for each in old.initializer}  # Older files list them as inputs too.
    inputs = [each for each in old.input if each.name not in weights]
    graph = helper.make_graph([], old.name, inputs, old.output, None, old.doc_string)
    return ModelProto(graph=graph, **{x.name: v for x, v in model.ListFields() if x.name in fields})


def restore_outline(model: ModelProto, outline: ModelProto) -> None:
    """Undo what tools have changed in the description and in the declared outputs."""
    for field in _DESCRIPTION:
        model.ClearField(field)
    model.MergeFrom(ModelProto(**{field: getattr(outline, field) for field in _DESCRIPTION}))
    model.graph.name, model.graph.doc_string = outline.graph.name, outline.graph.doc_string
    model.graph.ClearField("output")
    model.graph.output.extend(outline.graph.output)
    versions = {x.domain: x.version for x in (*outline.opset_import, *model.opset_import)}
    used = {"", *(each.domain for each in (*outline.opset_import, *all_nodes(model.graph)))}
    model.ClearField("opset_import")
    model.opset_import.extend(helper.make_opsetid(*x) for x in versions.items() if x[0] in used)


def _shape(value: ValueInfoProto) -> tuple[int | str | None, ...] | None:
    kind = value.type.tensor_type
    lengths = (x.dim_param or (x.dim_value if x.dim_value > 0 else None) for x in kind.shape.dim)
    return (*lengths,) if kind.HasField("shape") else None
