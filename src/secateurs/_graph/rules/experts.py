"""Labels for mixtures of experts: for experts that did not run, and for whole experts."""

from dataclasses import replace

import numpy as np
from torch import nn

from secateurs._data.models import named_tensors
from secateurs._graph.rules.flow import Flow
from secateurs._graph.rules.labels import Axis
from secateurs._graph.surgery.integers import Integers
from secateurs._graph.trace.mixtures import Mixture
from secateurs._graph.trace.nodes import Trace, Value


def are_alike(model: nn.Module, paths: tuple[str, ...]) -> bool:
    """Whether the modules have the same classes, integers and shapes, and share no tensor."""
    tensors, integers = named_tensors(model), Integers(model)

    def outline(path: str) -> str:
        module = model.get_submodule(path)
        shapes = [(n[len(path) :], t.shape) for n, t in tensors.items() if n.startswith(f"{path}.")]
        numbers = [(each.name, each.value) for each in integers.of(path)]
        return repr((module, shapes, numbers))

    return len(set(map(outline, paths))) == 1


def idle_experts(model: nn.Module, trace: Trace, mixtures: list[Mixture]) -> dict[str, str]:
    """Map each expert module that the example did not reach to one like it that ran."""
    ran, siblings = {scope.path for scope in trace.scopes}, dict[str, str]()
    for mixture in mixtures:
        idle = [path for path in mixture.members if path not in ran]
        if idle and are_alike(model, mixture.members):
            siblings |= dict.fromkeys(idle, next(filter(ran.__contains__, mixture.members)))
    return siblings


def with_idle_weights(trace: Trace, idle: dict[str, str]) -> tuple[Trace, list[list[Value]]]:
    """Add the idle experts' tensors to a recording, and pair each with the one that it follows."""
    weights, parameters, pairs = dict(trace.weights), set(trace.parameters), []
    for path, sibling in idle.items():
        for value, name in trace.weights.items():
            if name.startswith(f"{sibling}."):
                weights[twin := replace(value)] = path + name.removeprefix(sibling)
                parameters |= {twin} if value in trace.parameters else set()
                pairs.append([value, twin])
    return (replace(trace, weights=weights, parameters=parameters) if idle else trace), pairs


def label_experts(flow: Flow, mixture: Mixture) -> Flow | None:
    """Give each expert a label, on the router's output and on the expert's own tensors.

    Expert modules are also tied to one width, so that removing any of them saves the same.
    """
    if (scores := flow.axes[mixture.router.output][-1]) is None:
        return None
    links = flow.links.copy()
    labels, roots = links.fresh(mixture.count), links.roots(scores)

    def relabelled(axis: Axis) -> Axis:
        fits = axis is not None and len(axis) == len(roots)
        return labels if axis is not None and fits and (links.roots(axis) == roots).all() else axis

    axes = {value: [*map(relabelled, each)] for value, each in flow.axes.items()}
    for value in mixture.stacked:
        axes[value][0] = labels
    shares, first = dict(flow.shares), dict[str, Value]()
    for value, name in flow.trace.weights.items():
        if (member := mixture.member_of(name)) is not None:
            shares[value] = labels
            like = first.setdefault(name.removeprefix(mixture.members[member]), value)
            for pair in zip(flow.labels_of([like]), flow.labels_of([value]), strict=True):
                links.join(*pair)

    facts, is_dense = dict(flow.facts), _runs_every_expert(flow.trace, mixture)
    for node in flow.trace.nodes[mixture.router.node.index : mixture.block.end]:
        macs = facts[node].macs
        if node is mixture.router.node:
            macs = [(n, [labels if a is scores else a for a in each]) for n, each in macs]
        elif is_dense and mixture.member_of(node.scope.path) is not None:
            macs = [(n / mixture.count, [*each, labels]) for n, each in macs]
        facts[node] = replace(facts[node], macs=macs)
    experts = (*flow.experts, (mixture, labels))
    return replace(flow, links=links, axes=axes, facts=facts, shares=shares, experts=experts)


def _runs_every_expert(trace: Trace, mixture: Mixture) -> bool:
    """Whether all experts see all rows. Only then does removing one save multiply-adds."""
    calls = [scope for scope in trace.scopes if scope.path in mixture.members and scope.outputs]
    rows = sum(np.prod(scope.outputs[0].shape[:-1]) for scope in calls)
    is_whole = len({scope.path for scope in calls}) == mixture.count
    return is_whole and bool(rows >= mixture.count * mixture.router.rows)
