"""One recorded forward pass: its operators in order, and the tensors between them."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    """A tensor at one moment. An operator that works in place gives it a new `Value`."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    place: tuple[int, ...]  # offset and strides, which tell apart the views of one weight

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(eq=False)
class Scope:
    """One call of a module. It covers the nodes from `start` up to `end`."""

    path: str
    parent: "Scope | None"
    start: int
    end: int = 0
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    tuple_length: int | None = None  # 0 if it returned a tensor, None if it did not lead with one
    arguments: tuple[Any, Any] | None = None  # positional and keyword, if all are values or numbers

    def outwards(self) -> Iterator["Scope"]:
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent


@dataclass(frozen=True, eq=False)
class Node:
    """One call of an operator, with `Value`s in place of its tensors."""

    index: int
    op: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    scope: Scope
    source: str  # the user's file and line

    @cached_property
    def name(self) -> str:
        return operator_name(self.op)

    @cached_property
    def inputs(self) -> list[Value]:
        return found((self.args, tuple(self.kwargs.values())), Value)

    @cached_property
    def outputs(self) -> list[Value]:
        return found(self.result, Value)

    @cached_property
    def named(self) -> dict[str, Any]:
        """Return the arguments under their names in the operator's schema, with the defaults."""
        schema = self.op._schema.arguments
        defaults = {argument.name: argument.default_value for argument in schema}
        return defaults | dict(zip(defaults, self.args, strict=False)) | self.kwargs

    @property
    def mutates(self) -> bool:
        return self.op._schema.is_mutable


@dataclass(frozen=True, eq=False)
class Trace:
    """The recording of one forward pass."""

    nodes: list[Node] = field(default_factory=list)
    scopes: list[Scope] = field(default_factory=list)
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    weights: dict[Value, str] = field(default_factory=dict)  # the parameters and buffers in use
    parameters: set[Value] = field(default_factory=set)
    constants: dict[Value, Tensor] = field(default_factory=dict)  # tensors from anywhere else
    escapes: list[tuple[Value, str]] = field(default_factory=list)  # read by Python, at file:line
    retained: set[Value] = field(default_factory=set)  # outputs and caches that outlived the pass
    decisions: dict[Node, Any] = field(default_factory=dict)  # indices, masks, numbers from floats
    module_lists: Sequence[tuple[str, ...]] = ()  # the members of each ModuleList or ModuleDict
    grouped_inputs: list[Value] = field(default_factory=list)  # of grouped matrix products

    @cached_property
    def weights_by_name(self) -> dict[str, Value]:
        return {name: value for value, name in self.weights.items()}

    @cached_property
    def users(self) -> dict[Value, list[Node]]:
        users = defaultdict(list)
        for node in self.nodes:
            for value in node.inputs:
                users[value].append(node)
        return users

    @cached_property
    def makers(self) -> dict[Value, Node]:
        return {value: node for node in self.nodes for value in node.outputs}

    @cached_property
    def varying(self) -> set[Value]:
        """Return the values that depend on the model's inputs."""
        return downstream(self.inputs, self.nodes)

    @cached_property
    def needed(self) -> set[Node]:
        """Return the nodes that have any effect."""
        needed, wanted = set(), self.retained | {value for value, _ in self.escapes}
        for node in reversed(self.nodes):
            if node.mutates or not node.outputs or not wanted.isdisjoint(node.outputs):
                needed.add(node)
                wanted.update(node.inputs)
        return needed

    @cached_property
    def learned(self) -> dict[Value, str]:
        """Map each value that depends on parameters but not on inputs to a parameter's name."""
        learned = {value: name for value, name in self.weights.items() if value in self.parameters}
        for node in self.nodes:
            name = next((learned[value] for value in node.inputs if value in learned), None)
            if name is not None and self.varying.isdisjoint(node.inputs):
                learned.update(dict.fromkeys(node.outputs, name))
        return learned

    @cached_property
    def weight_views(self) -> dict[Value, str]:
        """Map each weight, and each view of a weight, to the weight's name."""
        views = dict(self.weights)
        for node in self.nodes:
            if node.op.is_view and len(node.inputs) == 1 and node.inputs[0] in views:
                views.update(dict.fromkeys(node.outputs, views[node.inputs[0]]))
        return views

    @cached_property
    def writes_through_views(self) -> bool:
        """Whether a view is written to, as in `out[:, 0] = x`. That hides dependencies."""
        makers = (self.makers.get(node.inputs[0]) for node in self.nodes if node.mutates)
        return any(
            maker.op.is_view and len(self.users[maker.inputs[0]]) > 1 for maker in makers if maker
        )

    @cached_property
    def overwritten(self) -> set[Value]:
        """Return the values whose memory an operator may change, directly or through a view."""
        changed = {node.inputs[0] for node in self.nodes if node.mutates and node.inputs}
        aliases = [node for node in self.nodes if node.op.is_view or node.name == "dropout"]
        for node in (*reversed(aliases), *aliases):
            if not changed.isdisjoint(sharing := [node.inputs[0], *node.outputs]):
                changed.update(sharing)
        return changed

    def fingerprint(self) -> int:
        """Return a hash that is equal for recordings of the same operators on the same shapes."""

        def described(value: Value) -> object:
            return value.shape, value.dtype, self.weights.get(value)

        nodes = [
            (n.op, replaced((n.args, n.kwargs, n.result), Value, described)) for n in self.nodes
        ]
        constants = [each.tolist() for each in self.constants.values()]
        return hash(repr((nodes, constants, [*map(described, self.inputs)])))


def downstream(sources: Iterable[Value], nodes: Iterable[Node]) -> set[Value]:
    """Return the sources, and the values that these nodes compute from them."""
    reached = set(sources)
    for node in nodes:
        if not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
    return reached


def operator_name(op: OpOverload) -> str:
    """Return a name that all of an operator's overloads share, in place or not."""
    name = op._schema.name.removeprefix("aten::")
    return name if name.endswith("__") else name.removesuffix("_")


def found(nested: Any, kind: type) -> list[Any]:
    """Return the instances of `kind` among an operator's arguments or results."""
    if isinstance(nested, tuple | list):
        return [each for item in nested for each in found(item, kind)]
    return [nested] if isinstance(nested, kind) else []


def replaced(nested: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """Return nested arguments with `function` applied to every instance of `kind`."""
    if isinstance(nested, tuple | list):
        items = [replaced(item, kind, function) for item in nested]
        return items if isinstance(nested, list) else tuple(items)
    if isinstance(nested, dict):
        return {key: replaced(item, kind, function) for key, item in nested.items()}
    return function(nested) if isinstance(nested, kind) else nested


def execute(node: Node, tensor_of: Callable[[Value], Tensor]) -> list[Tensor]:
    """Run a recorded operator again, on other tensors."""
    args, kwargs = replaced((node.args, node.kwargs), Value, tensor_of)
    # The tensors may lie in memory otherwise than they did, which `view` would refuse.
    op = torch.ops.aten.reshape.default if node.op is torch.ops.aten.view.default else node.op
    return found(op(*args, **kwargs), Tensor)
