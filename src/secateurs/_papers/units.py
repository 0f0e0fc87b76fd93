"""Where each prunable unit, such as a channel or a head, lies in a model's parameters."""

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
class UnitAxis:
    """One axis of a named tensor, and the units that lie along it."""

    name: str
    dim: int
    units: np.ndarray  # the unit at each index, or -1 where it cannot be cut

    def rows(self, tensors: Tensors) -> Tensor:
        """Return the tensor as a matrix with a row for each index of this axis."""
        return tensors[self.name].detach().float().movedim(self.dim, 0).reshape(len(self.units), -1)

    def spread(self, by_unit: Tensor, like: Tensor, others: float) -> Tensor:
        """Shape a value for each unit to broadcast over `like`. Uncut indices get `others`."""
        padded = torch.nn.functional.pad(by_unit, (0, 1), value=others)
        shape = [-1 if dim == self.dim else 1 for dim in range(like.ndim)]
        return padded[torch.from_numpy(self.units)].to(like).view(shape)


@dataclass(frozen=True)
class Units:
    """The axes of all units, by their role. It can be sent to other processes."""

    widths: np.ndarray  # by group
    readers: list[UnitAxis]  # the axes that a layer sums over
    filters: list[UnitAxis]  # the other axes of matrices and kernels
    scales: list[UnitAxis]  # of norms
    shifts: list[UnitAxis]  # of norms
    biases: list[UnitAxis]

    @property
    def count(self) -> int:
        return int(self.widths.sum())

    def by_group(self, by_unit: np.ndarray) -> list[np.ndarray]:
        return np.split(by_unit, np.cumsum(self.widths)[:-1])

    def total(self, axes: Iterable[UnitAxis], by_index: Callable[[UnitAxis], Tensor]) -> np.ndarray:
        """Sum values that are given for each index of each axis into one for each unit."""
        sums = np.zeros(self.count + 1)
        for axis in axes:
            np.add.at(sums, axis.units, by_index(axis).cpu().numpy())
        return sums[:-1]

    def mean(self, axes: list[UnitAxis], by_index: Callable[[UnitAxis], Tensor]) -> np.ndarray:
        counts = self.total(axes, lambda axis: torch.ones(len(axis.units)))
        return self.total(axes, by_index) / np.maximum(counts, 1)

    def filter_matrices(self, tensors: Tensors) -> Iterable[Tensor]:
        """Yield a matrix for each group, with a row of the weights that produce each unit."""
        group_of = np.append(np.repeat(np.arange(len(self.widths)), self.widths), -1)
        axes = defaultdict(list)
        for axis in self.filters:
            for group in np.unique(group_of[axis.units]):
                axes[group].append(axis)
        for group, width in enumerate(self.widths):
            parts = [torch.zeros(width, 1)]
            for axis in axes[group]:
                index = np.flatnonzero(group_of[axis.units] == group)
                index = index[np.argsort(axis.units[index], kind="stable")]
                parts.append(axis.rows(tensors)[index].reshape(width, -1).cpu())
            yield torch.cat(parts, 1)

    def orders(self, scores: np.ndarray, tie_break: np.ndarray) -> list[np.ndarray]:
        """Return each group's units, the highest score first."""
        pairs = zip(self.by_group(tie_break), self.by_group(scores), strict=True)
        return [np.lexsort(-np.array(keys)) for keys in pairs]


def find_units(analysis: Analysis) -> Units:
    trace, coupling = analysis.trace, analysis.coupling
    summed = _summed_axes(analysis)
    own = dict(analysis.model.named_parameters())  # this leaves out parametrized weights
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
            kind.append(UnitAxis(name, dim, coupling.unit_of[labels]))
    return units


def _summed_axes(analysis: Analysis) -> set[tuple[Value, int]]:
    """Return the (tensor, dimension) pairs that some operator sums over."""
    trace, axes = analysis.trace, analysis.flow.axes
    summed = {pair for facts in analysis.flow.facts.values() for pair in facts.sums}
    for node in trace.nodes:
        if node.name in CONVOLUTIONS:
            form, kernel = as_convolution(node), node.named["weight"]
            if form.groups == 1 or kernel.shape[1] > 1:  # a depthwise kernel sums no channels
                summed.add((kernel, 0 if form.transposed else 1))
    # A layer may be handed a view of the parameter, such as its transpose.
    for view, dim in [*summed]:
        whole, labels = trace.weights_by_name.get(trace.weight_views.get(view, "")), axes[view][dim]
        if whole is not None and whole is not view and labels is not None:
            summed.update((whole, n) for n, own in enumerate(axes[whole]) if own is labels)
    return summed
