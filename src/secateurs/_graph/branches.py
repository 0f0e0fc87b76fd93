"""Finding residual branches to remove whole, which often saves more time than narrowing them."""

import heapq
import inspect
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from torch import nn

from secateurs._graph.surgery.plan import Placeholders
from secateurs._graph.trace.nodes import Node, Scope, Trace, Value
from secateurs._graph.trace.sites import Site
from secateurs._graph.trace.tails import tail_of


@dataclass(frozen=True, eq=False)
class Branch:
    """The side of a residual sum that holds layers, such as a feed-forward sublayer."""

    nodes: frozenset[Node]
    last_layer: str  # the key of the layer that feeds the sum
    modules: tuple[str, ...]  # the paths of those that hold its weights, in order
    replacements: tuple[Placeholders, ...]  # ways to take it out, the cheapest to run first

    def holds(self, tensor_name: str) -> bool:
        return tensor_name.startswith(tuple(f"{path}." for path in self.modules))


def find_branches(
    model: nn.Module, trace: Trace, layers: dict[str, list[Site]], protected: set[str]
) -> list[Branch]:
    layer_nodes = {site.node for sites in layers.values() for site in sites}
    calls = Counter(scope.path for scope in trace.scopes if scope.parent)
    found: dict[Node, Branch] = {}
    for key, (site, *_) in layers.items():
        tail = tail_of(trace, site.output)
        if tail.total is None or tail.skip is None:
            continue
        nodes = _only_feeding(trace, tail.total, tail.end)
        shortcut = _only_feeding(trace, tail.total, tail.skip)
        shortcut_inputs = {value for node in shortcut for value in node.inputs}
        origins = {tail.skip, *shortcut_inputs} & trace.varying
        forks = any(not origins.isdisjoint(node.inputs) for node in nodes)
        if not forks or not layer_nodes.isdisjoint(shortcut) or not nodes.isdisjoint(found):
            continue
        scopes = _weighted_modules(model, trace, nodes)
        if not scopes or any(calls[each.path] > 1 or each.tuple_length is None for each in scopes):
            continue
        replacements = tuple(_replacements(trace, tail.total, nodes, scopes))
        branch = Branch(frozenset(nodes), key, tuple(each.path for each in scopes), replacements)
        if _is_self_contained(trace, branch, site, protected) and not _may_cache(model, branch):
            found[tail.total] = branch
    return list(found.values())


def _only_feeding(trace: Trace, total: Node, value: Value) -> set[Node]:
    """Return the nodes whose results reach nothing but this operand of the sum."""
    nodes: set[Node] = set()
    waiting = [-trace.makers[value].index] if value in trace.makers else []
    while waiting:
        node = trace.nodes[-heapq.heappop(waiting)]
        if node not in nodes and all(
            output not in trace.retained
            and all(
                user in nodes or user not in trace.needed or (user is total and output is value)
                for user in trace.users.get(output, ())
            )
            for output in node.outputs
        ):
            nodes.add(node)
            for each in filter(trace.makers.__contains__, node.inputs):
                heapq.heappush(waiting, -trace.makers[each].index)
    return nodes


def _weighted_modules(model: nn.Module, trace: Trace, nodes: set[Node]) -> list[Scope]:
    """Return the outermost modules with parameters that lie wholly inside the branch."""

    @cache
    def is_inside(scope: Scope) -> bool:
        own = trace.nodes[scope.start : scope.end]
        return all(node in nodes or node not in trace.needed for node in own)

    outermost = {[None, *filter(is_inside, node.scope.outwards())][-1] for node in nodes}
    weighted = [s for s in outermost if s and list(model.get_submodule(s.path).parameters())]
    return sorted(weighted, key=lambda scope: scope.start)


def _replacements(
    trace: Trace, total: Node, nodes: set[Node], scopes: list[Scope]
) -> Iterator[Placeholders]:
    """Yield the ways to put placeholders in the branch's place, the cheapest to run first."""
    block = total.scope
    # The whole block can go if it only adds the branch, perhaps with a ReLU that has no effect.
    rest = [node.name for node in trace.nodes[block.start : block.end] if node not in nodes]
    before = trace.makers.get(block.inputs[0]) if block.inputs else None
    harmless = {"relu"} if before and before.name == "relu" else set()
    only_adds = [name for name in rest if name not in harmless] == ["add"]
    if only_adds and block.path and block.tuple_length is not None:
        yield {block.path: ("input", block.tuple_length)}
    zeros = {scope.path: ("zeros", scope.tuple_length or 0) for scope in scopes}
    yield zeros | {scopes[-1].path: ("zero", scopes[-1].tuple_length or 0)}
    yield zeros


def _is_self_contained(trace: Trace, branch: Branch, last: Site, protected: set[str]) -> bool:
    """Whether the branch holds its last layer, and no protected or shared weight."""
    held = [value for value, name in trace.weights.items() if branch.holds(name)]
    return (
        branch.holds(trace.learned[last.weight])
        and not any(map(branch.holds, protected))
        and all(
            user in branch.nodes or user not in trace.needed
            for value in held
            for user in trace.users.get(value, ())
        )
    )


def _may_cache(model: nn.Module, branch: Branch) -> bool:
    """Whether the branch may fill a KV cache in generation, even if the example had none."""
    modules = [inner for path in branch.modules for inner in model.get_submodule(path).modules()]
    arguments = {name for each in modules for name in inspect.signature(each.forward).parameters}
    causal = hasattr(model, "generate") or any(
        getattr(each, "is_causal", False) for each in modules
    )
    return causal and any("past" in name or "cache" in name for name in arguments)
