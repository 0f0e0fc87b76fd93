"""Making whole experts removable, and listing the layers whose rows a router decides."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor, nn

from secateurs._data.calls import Call
from secateurs._data.closeness import close
from secateurs._graph.analysis import Analysis
from secateurs._graph.rules.experts import are_alike, label_experts
from secateurs._graph.rules.labels import Pin
from secateurs._graph.surgery.apply import plain
from secateurs._graph.surgery.placeholders import KeptModules
from secateurs._graph.trace.mixtures import Mixture, find_mixtures
from secateurs._graph.trace.record import record
from secateurs._graph.trace.sites import Site, find_layers, owns_weight, stack_index, stacked_key
from secateurs._graph.verify.experts import block_calls, count_guesses, masked_outputs

_FIXED_COUNT = Pin(
    "without some experts the block fails or routes otherwise: its code relies on their number, "
    "or chooses them in groups"
)


def with_experts(analysis: Analysis) -> Analysis:
    """Add a group for each mixture, whose units are its experts. Ranking them needs data."""
    routers = Counter(analysis.trace.learned[each.router.weight] for each in analysis.mixtures)
    mixtures = [
        each
        for each in analysis.mixtures
        if routers[analysis.trace.learned[each.router.weight]] == 1 and _may_remove(analysis, each)
    ]
    calls = block_calls(analysis.plain_model, analysis.call, mixtures) if mixtures else {}
    for mixture in mixtures:
        if flow := label_experts(analysis.flow, mixture):
            analysis = _bind_expert_count(replace(analysis, flow=flow), calls[mixture])
    return analysis


def _may_remove(analysis: Analysis, mixture: Mixture) -> bool:
    model, trace = analysis.plain_model, analysis.trace
    if mixture.members:
        holder = model.get_submodule(mixture.members[0].rpartition(".")[0])
        is_list = type(holder) in (nn.ModuleList, KeptModules)
        if not (is_list and are_alike(model, mixture.members)):
            return False
    names = {trace.learned[mixture.router.weight], *map(trace.weights.get, mixture.stacked)}
    is_protected = any(n in names or mixture.member_of(n) is not None for n in analysis.protected)
    return mixture.top_k < mixture.count and not is_protected


def _bind_expert_count(analysis: Analysis, block_call: Call) -> Analysis:
    """Find the integers that count the last mixture's experts, by removing the first expert."""
    mixture, labels = analysis.experts[-1]
    kept = np.ones(analysis.flow.links.count, bool)
    kept[labels[0]] = False
    taken = {binding.integer.address for binding in analysis.bindings}
    masks, block = [(mixture, kept[labels])], mixture.block.path
    pinned = replace(analysis, pins=(*analysis.pins, (labels, _FIXED_COUNT)))
    try:
        (expected,) = masked_outputs(analysis.plain_model, block_call, masks, block)
    except Exception:
        return pinned
    for guess in count_guesses(analysis.plain_model, mixture, labels, taken):
        trial = replace(analysis, bindings=(*analysis.bindings, *guess))
        with suppress(Exception):  # a wrong guess may make the block fail
            (actual,) = masked_outputs(plain(trial.unrepaired(kept)), block_call, block=block)
            if close(actual, expected):
                return trial
    return pinned


@dataclass(frozen=True, eq=False)
class RoutedLayer:
    """A layer that runs after a router, in its block. It may belong to an expert."""

    key: str
    site: Site  # its own, or that of the same layer of an expert that the example reached
    weight: str  # the name of the tensor that holds its weight
    bias: str | None
    expert: int | None
    offset: int  # of its weight within that tensor's memory

    def weight_in(self, tensor: Tensor) -> Tensor:
        """Return its weight as a view of a tensor that is laid out like the original."""
        shape, (_, *strides) = self.site.weight.shape, self.site.weight.place
        return tensor.as_strided(shape, strides, tensor.storage_offset() + self.offset)


def routed_layers(analysis: Analysis, mixture: Mixture) -> list[RoutedLayer]:
    """List the layers after a router that own their weights, for every expert, used or not."""
    trace, layers = analysis.trace, dict[str, RoutedLayer]()
    for key, (site, *_) in analysis.layers.items():
        if not mixture.follows_router(site.node) or not owns_weight(trace, analysis.layers, key):
            continue
        name, index = trace.weight_views[site.weight], stack_index(trace, site.weight)
        bias = trace.weights.get(site.bias) if site.bias else None
        whole = trace.weights_by_name[name]
        offset = site.weight.place[0] - whole.place[0]
        layers[key] = RoutedLayer(key, site, name, bias, mixture.member_of(name), offset)
        if whole in mixture.stacked and index is not None:
            for expert in range(mixture.count):
                twin = key.replace(stacked_key(name, index), stacked_key(name, expert))
                shifted = offset + (expert - index) * whole.place[1]
                layers[twin] = RoutedLayer(twin, site, name, None, expert, shifted)
        for path, sibling in analysis.idle.items():
            if name.startswith(f"{sibling}."):
                twin, weight = (path + each.removeprefix(sibling) for each in (key, name))
                own_bias = bias and path + bias.removeprefix(sibling)
                expert_number = mixture.member_of(path)
                layers[twin] = RoutedLayer(twin, site, weight, own_bias, expert_number, offset)
    return list(layers.values())


def expert_paths(model: nn.Module, call: Call) -> list[str]:
    """Return the paths of the modules that are experts of a mixture."""
    trace = record(model, call)
    return [path for each in find_mixtures(trace, find_layers(trace)) for path in each.members]


def expert_tensors(analysis: Analysis, mixture: Mixture) -> list[str]:
    return [
        name
        for value, name in analysis.trace.weights.items()
        if value in mixture.stacked or mixture.member_of(name) is not None
    ]


def inner_groups(analysis: Analysis, mixture: Mixture) -> list[int]:
    """Return the groups that lie inside all the experts of a mixture, and nowhere else.

    Such a group has one width, but each expert may fill it with its own choice of channels.
    """
    labels = dict(analysis.experts).get(mixture)
    if labels is None:
        return []
    own, group_of = set(expert_tensors(analysis, mixture)), analysis.coupling.group_of_label
    inside, outside = set[int](), {-1, *group_of[labels].tolist()}
    for value, name in analysis.trace.weights.items():
        for axis in analysis.flow.labels_of([value]):
            (inside if name in own else outside).update(np.unique(group_of[axis]).tolist())
    return sorted(inside - outside)
