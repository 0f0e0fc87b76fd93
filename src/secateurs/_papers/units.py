"""Where the units lie in a model's parameters. Plain data, which other processes can be sent."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from secateurs._graph.analysis import Analysis
from secateurs._graph.trace.contractions import CONVOLUTIONS, as_convolution
from secateurs._graph.trace.nodes import Value

Tensors = Mapping[str, Tensor]


@dataclass(frozen=True)
class Place:
    name: str
    dim: int
    units: np.ndarray  # by index; -1 where it cannot be cut

    def rows(self, tensors: Tensors) -> Tensor:
        return tensors[self.name].detach().float().movedim(self.dim, 0).reshape(len(self.units), -1)

    def spread(self, by_unit: Tensor, like: Tensor, others: float) -> Tensor:
        """A value for each index, shaped to broadcast over the parameter."""
        padded = torch.nn.functional.pad(by_unit, (0, 1), value=others)
        shape = [-1 if dim == self.dim else 1 for dim in range(like.ndim)]
        return padded[torch.from_numpy(self.units)].to(like).view(shape)


@dataclass(frozen=True)
class Units:
    widths: np.ndarray  # by group
    readers: list[Place]  # the axes that a layer sums over
    filters: list[Place]  # the other axes of matrices and kernels
    scales: list[Place]  # of norms
    shifts: list[Place]
    biases: list[Place]

    @property
    def count(self) -> int:
        return int(self.widths.sum())

    def by_group(self, by_unit: np.ndarray) -> list[np.ndarray]:
        return np.split(by_unit, np.cumsum(self.widths)[:-1])

    def total(self, places: Iterable[Place], by_index: Callable[[Place], Tensor]) -> np.ndarray:
        sums = np.zeros(self.count + 1)
        for place in places:
            np.add.at(sums, place.units, by_index(place).cpu().numpy())
        return sums[:-1]

    def mean(self, places: list[Place], by_index: Callable[[Place], Tensor]) -> np.ndarray:
        counts = self.total(places, lambda place: torch.ones(len(place.units)))
        return self.total(places, by_index) / np.maximum(counts, 1)

    def filter_matrices(self, tensors: Tensors) -> Iterable[Tensor]:
        """For each group, a row of all the weights that make each unit."""
        group_of = np.append(np.repeat(np.arange(len(self.widths)), self.widths), -1)
        places = defaultdict(list)
        for place in self.filters:
            for group in np.unique(group_of[place.units]):
                places[group].append(place)
        for group, width in enumerate(self.widths):
            parts = [torch.zeros(width, 1)]
            for place in places[group]:
                index = np.flatnonzero(group_of[place.units] == group)
                index = index[np.argsort(place.units[index], kind="stable")]
                parts.append(place.rows(tensors)[index].reshape(width, -1).cpu())
            yield torch.cat(parts, 1)

    def orders(self, scores: np.ndarray, tie_break: np.ndarray) -> list[np.ndarray]:
        """Each group's units, the highest score first."""
        pairs = zip(self.by_group(tie_break), self.by_group(scores), strict=True)
        return [np.lexsort(-np.array(keys)) for keys in pairs]


def find_units(analysis: Analysis) -> Units:
    trace, coupling = analysis.trace, analysis.coupling
    summed = _summed_axes(analysis)
    own = dict(analysis.model.named_parameters())  # without those that are computed
    units = Units(coupling.widths, [], [], [], [], [])
    for value, name in trace.weights.items():
        path, _, attribute = name.rpartition(".")
        is_norm = getattr(own.get(f"{path}.weight"), "ndim", None) == 1
        for dim, labels in enumerate(analysis.flow.axes[value]):
            if name not in own or labels is None or not coupling.can_cut(labels):
                continue
            if value.ndim > 1:
                kind = units.readers if (value, dim) in summed else units.filters
            elif is_norm:
                kind = units.scales if attribute == "weight" else units.shifts
            else:
                kind = units.biases
            kind.append(Place(name, dim, coupling.unit_of[labels]))
    return units


def _summed_axes(analysis: Analysis) -> set[tuple[Value, int]]:
    trace, axes = analysis.trace, analysis.flow.axes
    summed = {pair for facts in analysis.flow.facts.values() for pair in facts.sums}
    for node in trace.nodes:
        if node.name in CONVOLUTIONS:
            form, kernel = as_convolution(node), node.named["weight"]
            if form.groups == 1 or kernel.shape[1] > 1:  # a depthwise kernel sums no channels
                summed.add((kernel, 0 if form.transposed else 1))
    # A layer may be handed a view of the parameter, such as its transpose.
    by_name = {name: value for value, name in trace.weights.items()}
    for view, dim in [*summed]:
        whole, labels = by_name.get(trace.weight_views.get(view, "")), axes[view][dim]
        if whole is not None and whole is not view and labels is not None:
            summed.update((whole, n) for n, own in enumerate(axes[whole]) if own is labels)
    return summed
