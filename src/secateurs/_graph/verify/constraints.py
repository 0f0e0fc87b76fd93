"""Choosing the weakest constraint that lets the model's code follow a cut."""

from collections.abc import Iterator, Sequence

import numpy as np

from secateurs._graph.rules.flow import Flow
from secateurs._graph.rules.groups import Constraint, Coupling
from secateurs._graph.rules.labels import Labels, Pin
from secateurs._graph.verify.bindings import Binding
from secateurs._graph.verify.check import Mismatch

_MOST_TIES = 2
_RECENT_NODES = 8


def ties(
    mismatch: Mismatch,
    flow: Flow,
    coupling: Coupling,
    kept: np.ndarray,
    bindings: Sequence[Binding],
) -> list[Constraint]:
    """Return joins that may fix a mismatch, as when code reshapes heads to its input's width."""
    node = mismatch.node
    own = sorted(filter(coupling.can_cut, flow.labels_at(node)), key=len)
    bound = [binding.labels for binding in bindings if binding.integer.name in mismatch.names]
    earlier = flow.visible_in(node.scope)
    hinted = [
        each for each in flow.labels_of(earlier) + bound if kept[each].sum() in mismatch.integers
    ]
    others = [*hinted, *flow.labels_of(node.scope.inputs)]

    joins: dict[bytes, Constraint] = {}
    if (rows := flow.facts[node].in_step) is not None:
        joins[b""] = rows[:1], rows[1:]
    for other in filter(coupling.can_cut, others):
        units = coupling.unit_of[other]
        multiple = next((labels for labels in own if len(labels) % len(other) == 0), None)
        if multiple is not None and not np.isin(units, coupling.unit_of[multiple]).all():
            joins.setdefault(units.tobytes(), (other, multiple.reshape(-1, len(other))))
    return list(joins.values())[:_MOST_TIES]


def narrowest_pin(
    mismatch: Mismatch,
    flow: Flow,
    coupling: Coupling,
    kept: np.ndarray,
    bindings: Sequence[Binding],
) -> list[Constraint]:
    """Pin the fewest channels that could have caused the mismatch."""
    node = mismatch.node
    pin = Pin(
        f"`{node.name}` cannot follow a cut: it relies on a number that is written into the code, "
        "or that has another use too",
        node.source,
    )
    for suspects in _widening(mismatch, flow, coupling, bindings):
        if cut := [labels for labels in suspects if not kept[labels].all()]:
            break
    return [(labels, pin) for labels in cut]


def _widening(
    mismatch: Mismatch, flow: Flow, coupling: Coupling, bindings: Sequence[Binding]
) -> Iterator[list[Labels]]:
    """Yield the labels that may have caused a mismatch, from the nearest to the farthest."""
    node = mismatch.node
    # With the chosen factor of a product pinned, another factor gets its turn.
    yield [coupling.chosen[each] for each in flow.facts[node].products if each in coupling.chosen]
    yield flow.labels_at(node)
    # A number may become a tensor of its own, some operators before it meets the channels.
    user = node
    while user.outputs and (users := flow.trace.users.get(user.outputs[0])):
        yield flow.labels_at(user := users[0])
        if user.scope is not node.scope:
            break
    for scope in node.scope.outwards():
        yield [b.labels for b in bindings if b.integer.address.rpartition(".")[0] == scope.path]
        # The number was probably read from a tensor that the code had just handled.
        recent = flow.trace.nodes[max(scope.start, node.index - _RECENT_NODES) : node.index]
        yield from map(flow.labels_at, reversed(recent))
        inside = flow.trace.nodes[scope.start : scope.end]
        yield [labels for each in inside for labels in flow.labels_at(each)]
