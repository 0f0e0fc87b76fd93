"""The interface of an operator's rule, and the registry of rules."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch
from torch._ops import OpOverload

from secateurs._graph.rules.labels import Axis, Labels, Links, Pin
from secateurs._graph.rules.products import Product
from secateurs._graph.trace.nodes import Node, Trace, Value, operator_name

Axes = list[Axis]


@dataclass
class Facts:
    """What a rule found out about one node, beyond the labels of its outputs."""

    sums: list[tuple[Value, int]] = field(default_factory=list)  # axes that are summed over
    reduces: list[Labels] = field(default_factory=list)  # axes that a mean or norm is taken over
    sizes: list[Labels] = field(default_factory=list)  # an integer argument counts these
    products: list[Product] = field(default_factory=list)
    in_step: Labels | None = None  # rows to join if the sizes turn out to be in proportion
    macs: list[tuple[float, list[Labels]]] = field(default_factory=list)  # factor, and axes
    random: bool = False


@dataclass(frozen=True)
class RuleStep:
    """One node as its rule sees it, with the means to join and pin its labels."""

    node: Node
    trace: Trace
    links: Links
    known: dict[Value, Axes]
    facts: Facts

    def __getitem__(self, argument: str) -> Any:
        return self.node.named[argument]

    @property
    def input(self) -> Value:
        return self.node.inputs[0]

    @property
    def output(self) -> Value:
        return self.node.outputs[0]

    def axes(self, value: Value | None = None) -> Axes:
        """Return the labels of a tensor's axes, by default those of the first input."""
        return list(self.known[value or self.input])

    def fresh(self, length: int, preference: int = 0) -> Axis:
        return self.links.fresh(length, preference) if length > 1 else None

    def why(self, reason: str) -> Pin:
        return Pin(reason.format(op=self.node.name), self.node.source)

    def pin(self, axes: Iterable[Axis], reason: str = "`{op}` depends on their positions") -> None:
        for labels in axes:
            if labels is not None:
                self.links.pin(labels, self.why(reason))

    def pinned(self, axes: Axes, dims: Iterable[int], **reason: str) -> Axes:
        """Pin some axes, and return all of them with those marked as fixed."""
        fixed = {dim % len(axes) for dim in dims} if axes else set()
        self.pin((axes[dim] for dim in fixed), **reason)
        return [None if dim in fixed else labels for dim, labels in enumerate(axes)]

    def join(self, *axes: Axis) -> Axis:
        """Make axes of equal length lose the same indices."""
        labelled = [labels for labels in axes if labels is not None]
        if len(labelled) < len(axes) or not axes:
            self.pin(labelled, "`{op}` ties them to an axis of fixed size, such as an input's")
            return None
        for labels in labelled[1:]:
            self.links.join(labelled[0], labels)
        return labelled[0]

    def join_rows(self, rows: Labels) -> Labels:
        """Make the rows of a table of labels lose the same columns."""
        self.links.join(rows[:1], rows[1:])
        return rows[0]

    def broadcast(
        self, shape: Sequence[int], operands: Iterable[tuple[Sequence[int], Axes]]
    ) -> Axes:
        """Join the operands' axes as broadcasting to `shape` aligns them."""
        aligned: list[Axes] = [[] for _ in shape]
        for lengths, axes in operands:
            for dim in range(-min(len(lengths), len(shape)), 0):
                if lengths[dim] == shape[dim]:
                    aligned[dim].append(axes[dim])
        return [self.join(*axes) for axes in aligned]

    def shaped(self, *values: Value | None) -> list[tuple[Sequence[int], Axes]]:
        return [(value.shape, self.axes(value)) for value in values if value is not None]

    def product(self, whole: Axis, factors: Axes, lengths: Sequence[int]) -> None:
        """Declare that `whole` runs over all combinations of the factors, the last fastest."""
        if whole is None:
            self.pin(factors, "`{op}` ties them to an axis of fixed size, such as an input's")
            return
        filled = [
            self.labelled(*pair) for pair in zip(factors, lengths, strict=True) if pair[1] > 1
        ]
        unchosen = self.why("`{op}` pairs them with another axis, which is cut instead")
        self.facts.products.append(Product(whole, tuple(filled), unchosen))

    def labelled(self, axis: Axis, length: int) -> Labels:
        """Return an axis's labels, or new pinned ones if its size is fixed."""
        if axis is not None:
            return axis
        labels = self.links.fresh(length)
        self.pin([labels], "`{op}` ties them to an axis of fixed size, such as an input's")
        return labels

    def count_macs(self, axes: Iterable[tuple[int, Axis]]) -> None:
        """Count one multiply-add for every combination of these (length, labels) axes."""
        axes = list(axes)
        fixed = math.prod(length for length, labels in axes if labels is None)
        self.facts.macs.append((fixed, [labels for _, labels in axes if labels is not None]))

    def may_keep_proportions(self, labels: Labels, bounds: Iterable[int]) -> None:
        """Note a join that would keep bounds right if they are shares of the width."""
        run = math.gcd(len(labels), *bounds)
        if 1 < run < len(labels):
            self.facts.in_step = np.reshape(labels, (-1, run))


# A rule returns the axes that all outputs share, or a tuple with the axes of each.
Rule = Callable[[RuleStep], Axes | tuple[Axes, ...]]

_AnyRule = TypeVar("_AnyRule", bound=Rule)
_RULES: dict[str, Rule] = {}


def rule(*operators: str) -> Callable[[_AnyRule], _AnyRule]:
    def register(function: _AnyRule) -> _AnyRule:
        _RULES.update(dict.fromkeys(operators, function))
        return function

    return register


@cache
def rule_for(op: OpOverload) -> Rule | None:
    name = operator_name(op)
    if name not in _RULES and torch.Tag.pointwise in op.tags:
        name = "add"
    return _RULES.get(name)
