"""Dividing a recording into blocks, between which a single activation passes."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from secateurs._graph.trace.nodes import Node, Trace, Value
from secateurs._graph.trace.replay import Program
from secateurs._graph.trace.sites import Site

# Blocks of six layers lose less than those of two, or of eighteen, in the same time.
_LEAST_LAYERS = 6


class Boundary(NamedTuple):
    position: int  # of the node that follows
    values: Sequence[Value]


# Each is named by the layer that follows it, which a cut model shares with its original. The
# model's start and end have the names below.
Boundaries = dict[str, Boundary]
START, END = "<start>", "<end>"


def boundaries(
    trace: Trace, layers: Mapping[str, list[Site]], factored: Collection[str] = ()
) -> Boundaries:
    """Find the last place before each layer at which only one activation is still needed."""
    first_calls = {sites[0].node: key for key, sites in reversed([*layers.items()])}
    found, live, latest = {START: Boundary(0, ())}, set[Value](), None
    for node in trace.nodes:
        if len(live) == 1:
            latest = Boundary(node.index, [*live])
        if key := first_calls.get(node):
            layer = key.rsplit(".", 2)[0]
            if latest:
                found.setdefault(f"{layer}.weight" if layer in factored else key, latest)
            latest = None
        if any(each in live or each in trace.learned for each in node.inputs):
            live.update(trace.varying.intersection(node.outputs))
        live -= {each for each in (*node.inputs, *node.outputs) if _is_spent(trace, each, node)}
    return found | {END: Boundary(len(trace.nodes), trace.outputs)}


def block_ends(program: Program, usable: Boundaries) -> list[str]:
    """Choose the boundaries that leave enough layers in every block."""
    layers = sorted(sites[0].node.index for sites in program.layers.values())
    chosen, done = [START], 0
    for name, (position, _) in usable.items():
        before = sum(index < position for index in layers)
        if min(before - done, len(layers) - before) >= _LEAST_LAYERS:
            chosen, done = [*chosen, name], before
    return [*chosen, END]


def own_parameters(trace: Trace, start: int, stop: int) -> list[str]:
    """Name the parameters that only these nodes use. Tables are left out: most rows get no data."""

    def uses(nodes: list[Node]) -> Counter[str]:
        return Counter(
            trace.weight_views[value]
            for node in nodes
            if node.outputs and node.outputs[0] not in trace.weight_views
            for value in node.inputs
            if value in trace.weight_views and value in trace.learned
        )

    inside = uses([node for node in trace.nodes[start:stop] if node.name != "embedding"])
    everywhere = uses(trace.nodes)
    return [name for name, count in inside.items() if count == everywhere[name]]


def _is_spent(trace: Trace, value: Value, node: Node) -> bool:
    users = trace.users.get(value)
    return value not in trace.outputs and (not users or users[-1] is node)
