"""Finding mixtures of experts in a recording: a router, and the experts that it chooses among.

The experts are either slices of stacked weights, of shape (experts, outputs, inputs), or the
members of a `ModuleList` or `ModuleDict`. Which of them run, and on how many rows, changes with
the input and with every change to an earlier layer.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from secateurs._data import trees
from secateurs._graph.trace.nodes import Node, Scope, Trace, Value, downstream
from secateurs._graph.trace.sites import Site, stack_index

_CHOICES = ("topk", "argmax", "max", "sort", "argsort")
_MOST_STEPS_TO_ROUTER = 16


@dataclass(frozen=True, eq=False)
class Mixture:
    block: Scope  # the module call that holds both the router and the experts
    router: Site
    top_k: int  # how many experts each row goes to
    stacked: tuple[Value, ...]  # the tensors whose first axis runs over the experts
    members: tuple[str, ...]  # or else the paths of the expert modules

    @property
    def count(self) -> int:
        return self.router.output.shape[-1]

    def follows_router(self, node: Node) -> bool:
        """Whether the node runs in the block, after the router."""
        return self.router.node.index < node.index < self.block.end

    def member_of(self, name: str) -> int | None:
        """Return the number of the expert module that holds a tensor or a submodule."""
        found = (n for n, path in enumerate(self.members) if f"{name}.".startswith(f"{path}."))
        return next(found, None)


def find_mixtures(trace: Trace, layers: dict[str, list[Site]]) -> list[Mixture]:
    sites = {site.node: site for each in layers.values() for site in each}
    top_k: dict[Site, int] = {}
    for node in trace.decisions:
        if node.name in _CHOICES and (router := _router_of(trace, sites, node)):
            top_k[router] = max(top_k.get(router, 1), node.named.get("k", 1))
    mixtures = []
    for router, k in top_k.items():
        for block in router.node.scope.outwards():
            stacked, members = _stacked(trace, sites, router, block), _members(trace, router, block)
            if block.arguments is not None and (stacked or members):
                mixtures.append(Mixture(block, router, k, stacked, () if stacked else members))
                break
    return mixtures


def _router_of(trace: Trace, sites: dict[Node, Site], choice: Node) -> Site | None:
    """Return the layer that computes the scores among which an operator chooses."""
    scores = value = choice.inputs[0]
    for _ in range(_MOST_STEPS_TO_ROUTER):
        if (maker := trace.makers.get(value)) is None or value not in trace.varying:
            break
        if site := sites.get(maker):
            is_last_axis = site.output_dims == (site.output.ndim - 1,)
            return site if is_last_axis and site.output.shape[-1:] == scores.shape[-1:] else None
        value = next(filter(trace.varying.__contains__, maker.inputs))
    return None


def _stacked(
    trace: Trace, sites: dict[Node, Site], router: Site, block: Scope
) -> tuple[Value, ...]:
    count, nodes = router.output.shape[-1], trace.nodes[router.node.index + 1 : block.end]
    owners = {
        trace.weight_views[site.weight].rpartition(".")[0]
        for site in filter(None, map(sites.get, nodes))
        if stack_index(trace, site.weight) is not None
    }
    used = {trace.weight_views.get(value) for node in nodes for value in node.inputs}
    used.discard(trace.learned[router.weight])
    stacked = [
        value
        for value, name in trace.weights.items()
        if name in used and name.rpartition(".")[0] in owners
        if value.ndim > 1 and value.shape[0] == count
    ]
    return tuple(stacked) if any(each.ndim == 3 for each in stacked) else ()


def _members(trace: Trace, router: Site, block: Scope) -> tuple[str, ...]:
    """Return the members of a list that run after the router, side by side and not in a chain."""
    for members in trace.module_lists:
        if len(members) != router.output.shape[-1]:
            continue
        calls = [s for s in trace.scopes if s.path in members and block in s.outwards()]
        if not calls or calls[0].start <= router.node.index:
            continue
        results = [value for call in calls for value in call.outputs]
        reached = downstream(results, trace.nodes[calls[0].start : calls[-1].end])
        if all(reached.isdisjoint(call.inputs) for call in calls):
            return members
    return ()


@dataclass(frozen=True)
class _BlockCall:
    """Takes the place of an operator in a recording, and calls a module."""

    path: str
    module: nn.Module = field(repr=False)

    namespace, is_view, tags = "secateurs", False, ()
    _schema = torch._C.parse_schema("secateurs::mixture(Tensor[] inputs) -> Tensor[]")

    def __call__(self, *args: Any, **kwargs: Any) -> list[Tensor]:
        return trees.tensors(self.module(*args, **kwargs))


def with_live_routing(trace: Trace, mixtures: list[Mixture], model: nn.Module) -> Trace:
    """Replace all that follows a router in its block by one node, which calls the block.

    A replay then routes its rows anew, where the recorded operators fit only the recorded routes.
    """
    nodes: list[Node] = []
    hidden: set[Value] = set()  # made inside a block, so that no replay has them
    for node in trace.nodes:
        mixture = next((each for each in mixtures if each.follows_router(node)), None)
        if mixture is None and hidden.isdisjoint(node.inputs):
            nodes.append(replace(node, index=len(nodes)))
            continue
        hidden.update(node.outputs)
        if mixture is None or node.index < (block := mixture.block).end - 1:
            continue
        if block.arguments is not None and hidden.isdisjoint(block.inputs):
            args, kwargs = block.arguments
            call: Any = _BlockCall(block.path, model.get_submodule(block.path))
            nodes.append(Node(len(nodes), call, args, kwargs, block.outputs, block, node.source))
            hidden.difference_update(block.outputs)
    return replace(trace, nodes=nodes)
