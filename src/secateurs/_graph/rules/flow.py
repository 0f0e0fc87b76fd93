"""Following labels from the weights through every operator of a recording."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from secateurs._errors import option
from secateurs._graph.rules.labels import Labels, Links, Pin
from secateurs._graph.rules.operators import Axes, Facts, RuleStep, rule_for
from secateurs._graph.trace.mixtures import Mixture
from secateurs._graph.trace.nodes import Node, Scope, Trace, Value


@dataclass(frozen=True, eq=False)
class Flow:
    """The labels on every axis of a recording, and which of them are joined or pinned."""

    trace: Trace
    links: Links
    axes: dict[Value, Axes]
    facts: dict[Node, Facts]
    # For each mixture whose experts may go: one label an expert.
    experts: tuple[tuple[Mixture, Labels], ...] = ()
    # For the tensors of expert modules: those labels. They shrink in number, and not in size.
    shares: dict[Value, Labels] = field(default_factory=dict)

    def labels_of(self, values: Iterable[Value]) -> list[Labels]:
        return [labels for value in values for labels in self.axes[value] if labels is not None]

    def kept_indices(self, value: Value, kept: np.ndarray) -> dict[int, np.ndarray]:
        """Return the indices that stay on each axis that is cut. `kept` is a mask of labels."""
        masks = {dim: kept[axis] for dim, axis in enumerate(self.axes[value]) if axis is not None}
        return {dim: np.flatnonzero(mask) for dim, mask in masks.items() if not mask.all()}

    def labels_at(self, node: Node) -> list[Labels]:
        """Return all the labels that a node's shapes and integer arguments might count."""
        facts = self.facts[node]
        factors = [factor for product in facts.products for factor in product.factors]
        everything = [*facts.sizes, *self.labels_of([*node.outputs, *node.inputs]), *factors]
        return list({id(labels): labels for labels in everything}.values())

    def visible_in(self, scope: Scope) -> list[Value]:
        """Return the tensors that a module's own code handles, leaving out its children's."""
        values = [*scope.inputs, *scope.outputs]
        for node in self.trace.nodes[scope.start : scope.end]:
            if node.scope is scope:
                values += node.outputs
            elif child := next((s for s in node.scope.outwards() if s.parent is scope), None):
                values += child.outputs if child.start == node.index else []
        return values


def follow_labels(
    trace: Trace,
    parameters: Mapping[str, Tensor],
    protected: set[str],
    twins: Sequence[Sequence[Value]] = (),
) -> Flow:
    """Label every axis of the recording. `twins` are pairs of weights that must be cut alike."""
    flow = Flow(trace, Links(), {}, {})
    # A set reports its earliest pin, and these two are the most informative.
    flow.links.pins += [
        Pin(f"protected by {option('protect')}"),
        Pin("they are an output of the model"),
    ]
    for value in (*trace.inputs, *trace.constants):
        flow.axes[value] = [None] * value.ndim
    for value, name in trace.weights.items():
        flow.axes[value] = [flow.links.fresh(n) if n > 1 else None for n in value.shape]
        if name in protected:
            _pin(flow, [value], 0)
    for first, second in twins:
        for pair in zip(flow.labels_of([first]), flow.labels_of([second]), strict=True):
            flow.links.join(*pair)
    for node in trace.nodes:
        _apply_rule(flow, node)
    _pin(flow, trace.outputs, 1)
    for value, source in trace.escapes:
        _pin(flow, [value], Pin("their values leave torch, through .numpy() or .tolist()", source))
    _pin_for_idle_modules(flow, parameters)
    return flow


def _pin(flow: Flow, values: Iterable[Value], pin: Pin | int) -> None:
    for labels in flow.labels_of(values):
        flow.links.pin(labels, pin)


def _apply_rule(flow: Flow, node: Node) -> None:
    flow.facts[node] = Facts()
    rule = rule_for(node.op)
    results: Axes | tuple[Axes, ...]
    if rule is None or not node.outputs or "out" in node.kwargs:
        _pin(
            flow, node.inputs, Pin(f"there is no rule for the operator `{node.name}`", node.source)
        )
        results = tuple([None] * value.ndim for value in node.outputs)
    else:
        results = rule(RuleStep(node, flow.trace, flow.links, flow.axes, flow.facts[node]))
    for number, value in enumerate(node.outputs):
        axes = results[number] if isinstance(results, tuple) else results
        lengths = zip(axes, value.shape, strict=True)
        flow.axes[value] = [labels if length else None for labels, length in lengths]


def _pin_for_idle_modules(flow: Flow, parameters: Mapping[str, Tensor]) -> None:
    """Pin the channels that a layer which did not run on the example might share."""
    used = set(flow.trace.weights.values())
    calls: dict[str, list[Scope]] = {}
    for scope in flow.trace.scopes:
        calls.setdefault(scope.path, []).append(scope)
    wanted: dict[str, dict[int, str]] = {}
    for name, parameter in parameters.items():
        if name not in used:
            caller = name
            while (caller := caller.rpartition(".")[0]) not in calls:
                pass
            lengths = parameter.shape[:2] if parameter.shape[:1] != (1,) else parameter.shape
            for length in lengths:
                wanted.setdefault(caller, {}).setdefault(length, name)
    for caller, names in wanted.items():
        for value in (value for scope in calls[caller] for value in flow.visible_in(scope)):
            maker = flow.trace.makers.get(value)
            for labels in flow.labels_of([value]):
                if name := names.get(len(labels), ""):
                    reason = f"'{name}' did not run on this example, and might share them"
                    flow.links.pin(labels, Pin(reason, maker.source if maker else ""))
