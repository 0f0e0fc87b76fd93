"""Costs as polynomials in the options that the search chooses."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from secateurs._graph.analysis import Analysis
from secateurs._graph.branches import Branch
from secateurs._graph.rules.labels import Axis
from secateurs._graph.trace.nodes import Node, Value
from secateurs._search.polynomial import Cost, Length, Term


@dataclass(frozen=True, eq=False)
class Effect:
    """The parts of a graph whose costs are proportional to one decision's option."""

    whole: int  # the option at which the model is unchanged
    groups: Mapping[int, int] = field(default_factory=dict)  # their units for each step
    nodes: frozenset[Node] = frozenset()  # with all that they cost
    products: frozenset[Node] = frozenset()  # with only their multiply-adds
    tensors: frozenset[Value] = frozenset()
    inner_groups: frozenset[int] = frozenset()  # those that exist only inside `nodes`

    def encloses(self, other: "Effect") -> bool:
        """Whether the other decision no longer matters once this one's option is 0."""
        is_inside = self.inner_groups >= other.groups.keys() and self.nodes >= other.products
        return is_inside and bool(other.groups or other.products)


def group_effects(analysis: Analysis) -> list[Effect]:
    """Return one effect for each group of channels, whose option is its width."""
    return [Effect(width, {n: 1}) for n, width in enumerate(analysis.coupling.widths.tolist())]


def branch_effect(analysis: Analysis, branch: Branch) -> Effect:
    """Return the effect of keeping (1) or removing (0) a residual branch."""
    trace = analysis.trace
    weights = [
        value
        for value, name in trace.weights.items()
        if branch.holds(name) and not branch.nodes.isdisjoint(trace.users.get(value, ()))
    ]
    inside = [value for node in branch.nodes for value in node.outputs]
    border = [each for each in inside if not branch.nodes.issuperset(trace.users.get(each, ()))]
    inputs = [value for node in branch.nodes for value in node.inputs if value in trace.makers]
    border += [each for each in inputs if trace.makers[each] not in branch.nodes]
    inner = groups_on(analysis, inside) - groups_on(analysis, border)
    return Effect(1, nodes=branch.nodes, tensors=frozenset(weights), inner_groups=inner)


def groups_on(analysis: Analysis, values: list[Value]) -> frozenset[int]:
    """Return the groups that have channels on any axis of these tensors."""
    labels = [np.empty(0, np.int64), *analysis.flow.labels_of(values)]
    return frozenset(analysis.coupling.group_of_label[np.concatenate(labels)].tolist())


class CostTerms:
    """Builds the terms of costs that are functions of one option for each effect."""

    def __init__(self, analysis: Analysis, effects: Sequence[Effect]) -> None:
        self.analysis = analysis
        self.whole = np.array([each.whole for each in effects], np.int64)
        self._groups = {
            g: (n, units) for n, e in enumerate(effects) for g, units in e.groups.items()
        }
        self._scaled: dict[Node | Value | None, set[int]] = defaultdict(set)
        self._products: dict[Node, set[int]] = defaultdict(set)
        for number, effect in enumerate(effects):
            for node in effect.nodes:
                self._scaled[node].add(number)
            for value in effect.tensors:
                self._scaled[value].add(number)
            for node in effect.products:
                self._products[node].add(number)

    def cost(self, terms: Iterable[Term]) -> Cost:
        return Cost(terms, len(self.whole))

    def once(self, node: Node, amount: float) -> Term:
        """Return the term for a cost that a node has whatever its widths are."""
        return amount, self._shares(self._scaled[node])

    def per_mac(self, node: Node, amount: float) -> Iterator[Term]:
        shares = self._shares(self._scaled[node] | self._products[node])
        for factor, axes in self.analysis.flow.facts[node].macs:
            yield amount * factor, [self._length(len(labels), labels) for labels in axes] + shares

    def per_element(self, value: Value, amount: float, node: Node | None = None) -> Term:
        """Return the term for each element of a tensor, paid by a node or else for its storage."""
        axes = zip(value.shape, self.analysis.flow.axes[value], strict=True)
        shares = self._shares(self._scaled[node] | self._scaled[value])
        if (experts := self.analysis.flow.shares.get(value)) is not None:
            # An expert module's tensor is there as often as experts are kept.
            amount, shares = amount / len(experts), [*shares, self._length(len(experts), experts)]
        return amount, [self._length(*axis) for axis in axes] + shares

    def _shares(self, numbers: set[int]) -> list[Length]:
        return [Length(0, ((n, 1 / int(self.whole[n])),)) for n in sorted(numbers)]

    def _length(self, length: int, labels: Axis) -> Length:
        if labels is None:
            return Length(length)
        coupling, per_step = self.analysis.coupling, Counter[int]()
        groups, counts = np.unique(coupling.group_of_label[labels], return_counts=True)
        for group, count in zip(groups.tolist(), counts.tolist(), strict=True):
            if group in self._groups:
                number, units = self._groups[group]
                per_step[number] += count // int(coupling.widths[group]) * units
                length -= count
        return Length(length, tuple(per_step.items()))
