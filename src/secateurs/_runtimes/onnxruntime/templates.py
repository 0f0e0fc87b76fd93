"""Editing an exported graph for other widths of the same topology, which spares an export.

Both models are recorded. A size that differs between the recordings is changed in the nodes that
came from that module, and the weights are taken by name. The caller checks the outputs.
"""

from ast import literal_eval
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from torch import nn

from secateurs._data.calls import as_array
from secateurs._data.models import all_names
from secateurs._graph.trace.nodes import Trace, Value, replaced
from secateurs._runtimes.onnxruntime.quantize.editing import GraphWriter

Changes = dict[int, set[int]]  # the sizes that an old one has become

_ROOT = "model"  # the attribute under which the exported module holds the model


@dataclass(frozen=True)
class Recording:
    topology: tuple[Any, ...]  # all but the sizes and the weights
    sizes: list[tuple[str, int]]  # of the operators' arguments and outputs, each with its module

    @staticmethod
    def of(trace: Trace) -> "Recording":
        steps: list[Any] = [hash(as_array(each).tobytes()) for each in trace.constants.values()]
        sizes = []
        for node in trace.nodes:
            own = [n for value in node.outputs for n in value.shape]
            rest = replaced((node.args, node.kwargs), int, own.append)
            rest = replaced(rest, Value, lambda x: (x.dtype, x.ndim, trace.weights.get(x)))
            steps.append((node.scope.path, node.op, rest, len(own)))
            sizes += [(node.scope.path, int(n)) for n in own]
        return Recording(tuple(steps), sizes)


@dataclass(frozen=True)
class Template:
    """An exported graph without its weights, before its constants were folded."""

    graph: ir.Model
    recording: Recording


def can_be_template(graph: ir.Model) -> bool:
    """A length that is rounded hides numbers from the recording, and from a check at few sizes."""
    divisors = (x.inputs[1] for x in graph.graph.all_nodes() if x.op_type in ("Div", "Mod"))
    return all(_integers(each) is None for each in divisors)


def template_of(graph: ir.Model, model: nn.Module, recording: Recording) -> Template:
    for value, _ in _weights(graph := graph.clone(), model):
        value.const_value = None
    return Template(graph, recording)


def edited_for(templates: Sequence[Template], model: nn.Module, recording: Recording) -> ir.Model:
    """Return the model's graph, or raise `ValueError` if no template can be edited to give it."""
    template = next((x for x in templates if x.recording.topology == recording.topology), None)
    if template is None:
        raise ValueError("its topology is new")
    changes, anywhere = defaultdict[str, Changes](dict), Changes()
    for (path, old), (_, new) in zip(template.recording.sizes, recording.sizes, strict=True):
        changes[path].setdefault(old, set()).add(new)
        anywhere.setdefault(old, set()).add(new)
    edited = template.graph.clone()
    for value, weight in _weights(edited, model):
        value.const_value, value.shape = ir.Tensor(as_array(weight)), ir.Shape(weight.shape)
    write = GraphWriter(edited.graph, "width")
    for node in [*edited.graph.all_nodes()]:
        # The last of these names is the operator's.
        scopes = literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))[:-1]
        if scopes and node.op_type != "Constant":
            _resize(node, changes[scopes[-1].removeprefix(_ROOT).lstrip(".")], anywhere, write)
    return edited


def _weights(graph: ir.Model, model: nn.Module) -> list[tuple[ir.Value, Any]]:
    named = {f"{_ROOT}.{name}": weight for name, weight in all_names(model).items()}
    return [(x, named[name]) for name, x in graph.graph.initializers.items() if name in named]


def _resize(node: ir.Node, changes: Changes, anywhere: Changes, write: GraphWriter) -> None:
    """The exporter may count a node to another module, whose sizes are then found `anywhere`."""

    def known(old: Any) -> Any:
        new = changes.get(old, anywhere.get(old, set())) if isinstance(old, int) else {old}
        return min(new) if len(new) == 1 else None

    def certain(old: int) -> int:
        if (new := known(old)) is None and old in changes:
            raise ValueError(f"several sizes of one module were {old}, and now differ")
        return old if new is None else new

    for value in node.outputs:
        if value.shape is not None:  # Unknown lengths are inferred when constants are folded.
            value.shape = ir.Shape([*map(known, value.shape)])
    if (groups := node.attributes.get_int("group", 1)) > 1:
        node.attributes["group"] = ir.AttrInt64("group", certain(groups))
    for place, value in enumerate(node.inputs):
        if (old := _integers(value)) is not None:
            new = np.array([*map(certain, old.ravel().tolist())], np.int64).reshape(old.shape)
            if not np.array_equal(old, new):
                node.replace_input_with(place, write.constant(new))


def _integers(value: ir.Value | None) -> np.ndarray | None:
    """Return the values of a constant that may hold sizes."""
    if value is None or str(value.name).startswith(f"{_ROOT}."):
        return None
    stored = ir.convenience.get_const_tensor(value)
    holds_sizes = stored is not None and stored.dtype == ir.DataType.INT64 and len(stored.shape) < 2
    return stored.numpy() if holds_sizes else None
