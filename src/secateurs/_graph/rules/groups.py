"""Gathering joined labels into units, and units into groups.

A unit is a set of joined labels: the least that can be removed. A group is all the units that lie
on the same axes in the same numbers, so that any of them saves as much as any other.
"""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from secateurs._graph.rules.flow import Flow
from secateurs._graph.rules.labels import FREE, Axis, Labels, Links, Pin
from secateurs._graph.rules.products import Product, resolve
from secateurs._graph.trace.sites import Site

# What the model's Python code needs beyond its operators: labels to join, or labels to pin.
Constraint = tuple[Labels, Labels | Pin]


@dataclass(frozen=True)
class Group:
    """Units that are interchangeable in cost, such as one layer's channels or heads."""

    name: str
    width: int  # in units
    channels: int  # that the first layer makes
    makers: tuple[str, ...]  # the layers that write the channels
    readers: tuple[str, ...]  # the other modules whose tensors have them
    pin: Pin | None
    min_width: int = 1  # a router needs at least as many experts as it chooses


@dataclass(frozen=True, eq=False)
class Coupling:
    """A model's groups. Units are numbered through those that can be cut; others are -1."""

    groups: list[Group]
    pinned: list[Group]
    unit_of: np.ndarray  # by label
    chosen: dict[Product, Labels]

    @cached_property
    def widths(self) -> np.ndarray:
        return np.array([group.width for group in self.groups], np.int64)

    @cached_property
    def starts(self) -> np.ndarray:
        """Return the number of each group's first unit."""
        return np.cumsum(self.widths) - self.widths

    @cached_property
    def group_of(self) -> np.ndarray:
        """Return each unit's group, with a last entry of -1 for the unit -1."""
        return np.append(np.repeat(np.arange(len(self.groups)), self.widths), -1)

    @cached_property
    def group_of_label(self) -> np.ndarray:
        return self.group_of[self.unit_of]

    def widths_kept(self, kept: np.ndarray) -> np.ndarray:
        units = np.unique(self.unit_of[kept & (self.unit_of >= 0)])
        return np.bincount(self.group_of[units], minlength=len(self.groups))

    def can_cut(self, labels: Axis) -> bool:
        return labels is not None and bool((self.unit_of[labels] >= 0).any())

    def keeping(self, orders: Sequence[np.ndarray], widths: Iterable[int]) -> np.ndarray:
        """Return a mask of the labels that stay if each group keeps the start of its order."""
        kept = np.zeros(self.widths.sum() + 1, bool)
        kept[-1] = True
        for group, start, order, width in zip(
            self.groups, self.starts, orders, widths, strict=True
        ):
            kept[start + order[: max(width, group.min_width)]] = True
        return kept[self.unit_of]


def couple(
    flow: Flow, layers: dict[str, list[Site]], constraints: Iterable[Constraint], align: bool = True
) -> Coupling:
    """Find the groups. Without `align`, the needs of grouped matrix products are ignored."""
    links = flow.links.copy()
    if align:
        _align_grouped_inputs(flow, links)
    for labels, other in constraints:
        if isinstance(other, Pin):
            links.pin(labels, other)
        else:
            links.join(labels, other)
    chosen = resolve(links, [p for facts in flow.facts.values() for p in facts.products])
    roots = links.roots(np.arange(links.count))
    made = _made_channels(flow, layers)
    _pin_unread(flow, links, roots, made)

    pins = links.pin_numbers(roots)
    kinds = _signatures(flow, roots) + pins.astype(np.uint64)
    units: dict[int, dict[int, None]] = {}  # by kind, in the order in which layers make them
    makers: dict[int, dict[str, int]] = {}
    sources: dict[int, str] = {}
    for name, labels, source in made:
        for root, kind in zip(roots[labels].tolist(), kinds[roots[labels]].tolist(), strict=True):
            units.setdefault(kind, {})[root] = None
            counts = makers.setdefault(kind, {})
            counts[name] = counts.get(name, 0) + 1
            sources.setdefault(kind, source)
    holders: dict[int, dict[str, None]] = {kind: {} for kind in units}
    for value, name in flow.trace.weights.items():
        for labels in flow.labels_of([value]):
            for kind in set(kinds[roots[labels]].tolist()) & holders.keys():
                holders[kind][_module_name(name)] = None

    groups: list[Group] = []
    pinned: list[Group] = []
    unit_of, count = np.full(links.count, -1), 0
    for kind, members in units.items():
        number = pins[next(iter(members))]
        pin = None if number == FREE else links.pins[number]
        if pin is None and len(members) == 1:
            pin = Pin("they can only go all together")
        if pin is not None:
            pin = Pin(pin.reason, pin.source or sources[kind])
        name, channels = next(iter(makers[kind].items()))
        readers = tuple(holder for holder in holders[kind] if holder not in makers[kind])
        least = max([m.top_k for m, each in flow.experts if roots[each[0]] in members], default=1)
        group = Group(name, len(members), channels, tuple(makers[kind]), readers, pin, least)
        if pin is None:
            unit_of[list(members)] = count + np.arange(group.width)
            count += group.width
            groups.append(group)
        else:
            pinned.append(group)
    return Coupling(groups, pinned, unit_of[roots], chosen)


def _align_grouped_inputs(flow: Flow, links: Links) -> None:
    """Join channels in runs, because the grouped kernel needs rows of a multiple of 16 bytes."""
    for value in flow.trace.grouped_inputs:
        if (labels := flow.axes[value][-1]) is not None:
            # Runs of 8 keep a float32 model usable in half precision too.
            runs = labels.reshape(-1, math.gcd(len(labels), 8))
            links.join(runs[:, :1], runs[:, 1:])


def _module_name(tensor_name: str) -> str:
    path, _, attribute = tensor_name.rpartition(".")
    standard = attribute in ("weight", "bias", "running_mean", "running_var")
    return path if standard and path else tensor_name


def _made_channels(flow: Flow, layers: dict[str, list[Site]]) -> list[tuple[str, Labels, str]]:
    """Return the output channels of layers and embeddings. Only these form groups."""
    # The matrices of a stack have the same channels, which are counted once.
    distinct: dict[str, Site] = {}
    for key, (site, *_) in layers.items():
        distinct.setdefault(re.sub(r"#\[\d+\]", "#", key), site)
    made = [
        (site.node, key.partition("#")[0], flow.axes[site.output][dim])
        for key, site in distinct.items()
        for dim in site.output_dims
    ]
    tables: set[str] = set()
    for node in flow.trace.nodes:
        if node.name in ("embedding", "embedding_bag"):
            name = flow.trace.learned.get(node.inputs[0])
            if name is not None and name not in tables:
                tables.add(name)
                made.append((node, name, flow.axes[node.outputs[0]][-1]))
    made.sort(key=lambda entry: entry[0].index)
    return [
        (_module_name(name), axis, node.source) for node, name, axis in made if axis is not None
    ]


def _pin_unread(
    flow: Flow, links: Links, roots: Labels, made: list[tuple[str, Labels, str]]
) -> None:
    """Pin the channels that no layer reads, since they are a result, such as unused logits."""
    read = np.zeros(links.count, bool)
    for facts in flow.facts.values():
        for value, dim in facts.sums:
            if (labels := flow.axes[value][dim]) is not None:
                read[roots[labels]] = True
    for _, labels in flow.experts:
        read[roots[labels]] = True
    for _, labels, source in made:
        if not read[roots[labels]].all():
            links.pin(labels[~read[roots[labels]]], Pin("no layer reads them", source))


def _signatures(flow: Flow, roots: Labels) -> np.ndarray:
    """Return for each root a hash of the axes on which it lies, and how often."""
    axes = flow.labels_of(flow.axes) + [s for facts in flow.facts.values() for s in facts.sizes]
    distinct = list({id(labels): labels for labels in axes}.values())
    salts = np.random.default_rng(0).integers(2**63, size=len(distinct), dtype=np.uint64)
    signatures = np.zeros(len(roots), np.uint64)
    for labels, salt in zip(distinct, salts, strict=True):
        np.add.at(signatures, roots[labels], salt)
    return signatures
