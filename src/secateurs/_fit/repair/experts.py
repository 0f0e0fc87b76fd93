"""Repairing the layers that follow a router, from the original's statistics alone.

The cut model may route a row to other experts than the original did, so their rows cannot be
paired as in `refit`. Each layer instead folds its lost inputs into the kept ones, by least squares.
"""

import numpy as np
import torch
from torch import Tensor, nn

from secateurs._data.models import named_tensors
from secateurs._fit.experts import (
    Layers,
    channel_orders,
    column_labels,
    damped_gram,
    folding,
    matrix_of,
)
from secateurs._fit.statistics import LayerStatistics
from secateurs._graph.analysis import Analysis
from secateurs._graph.experts import RoutedLayer, expert_tensors, inner_groups, routed_layers
from secateurs._graph.surgery.apply import plain
from secateurs._graph.surgery.reparametrized import assign, can_assign
from secateurs._graph.trace.mixtures import Mixture


def refit_experts(
    small: nn.Module, analysis: Analysis, kept: np.ndarray, statistics: Layers
) -> None:
    """Give each expert its own best channels, and refit the layers that lost inputs."""
    present = named_tensors(plain(small)).keys() if analysis.mixtures else set[str]()
    values = {name: value for value, name in analysis.trace.weights.items()}
    for mixture in analysis.mixtures:
        layers = routed_layers(analysis, mixture)
        kept_by_expert = _own_channels(analysis, kept, statistics, mixture, layers)
        whole: dict[str, Tensor] = {}
        if inner_groups(analysis, mixture):
            whole = {name: _copy(analysis, name) for name in expert_tensors(analysis, mixture)}
        for layer in layers:
            own = kept if layer.expert is None else kept_by_expert[layer.expert]
            if (seen := statistics.get(layer.key)) and seen.count:
                _fold_lost_inputs(analysis, layer, seen, own, whole)
        for name in whole.keys() & present - analysis.protected:
            axes, member = analysis.flow.axes[values[name]], mixture.member_of(name)
            if values[name] in mixture.stacked:
                stays = np.flatnonzero(kept[axes[0]])
                parts = [_sliced(whole[name][n], axes[1:], kept_by_expert[n]) for n in stays]
                tensor = torch.stack(parts)
            else:
                own = kept if member is None else kept_by_expert[member]
                tensor = _sliced(whole[name], axes, own)
            if can_assign(small, name):
                assign(small, name, tensor)


def _own_channels(
    analysis: Analysis,
    kept: np.ndarray,
    statistics: Layers,
    mixture: Mixture,
    layers: list[RoutedLayer],
) -> list[np.ndarray]:
    """Return the kept labels for each expert: as many as in `kept`, but of its own choice."""
    masks = [kept.copy() for _ in range(mixture.count)]
    for group in inner_groups(analysis, mixture):
        channel_of = analysis.channels_in(group)
        inside = channel_of >= 0
        if kept[inside].all():
            continue
        width = len(np.unique(channel_of[inside & kept]))
        orders = channel_orders(analysis, statistics, mixture, layers, channel_of)
        for mask, (order, _) in zip(masks, orders, strict=True):
            mask[inside] = np.isin(channel_of[inside], order[:width])
    return masks


def _fold_lost_inputs(
    analysis: Analysis,
    layer: RoutedLayer,
    seen: LayerStatistics,
    kept: np.ndarray,
    whole: dict[str, Tensor],
) -> None:
    """Write the refitted layer into `whole`, which holds tensors of the original's shapes."""
    if (labels := column_labels(analysis, layer)) is None or (stays := kept[labels]).all():
        return
    for name in filter(None, [layer.weight, layer.bias]):
        if name not in whole:
            whole[name] = _copy(analysis, name)
    before = matrix_of(layer, analysis.tensors[layer.weight]).double()
    after = torch.zeros_like(before)
    after[:, stays] = before @ folding(damped_gram(layer, seen), stays)
    view = layer.site.weight_view(layer.weight_in(whole[layer.weight]))
    view.copy_(after.reshape(view.shape))
    if layer.bias:
        sums = seen.inputs.last_column()[0].double()
        whole[layer.bias] += ((before - after) @ (sums[:-1] / sums[-1])).to(whole[layer.bias])


def _copy(analysis: Analysis, name: str) -> Tensor:
    tensor = analysis.tensors[name].detach()
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def _sliced(tensor: Tensor, axes: list[np.ndarray | None], kept: np.ndarray) -> Tensor:
    for dim, labels in enumerate(axes):
        if labels is not None:
            index = torch.from_numpy(np.flatnonzero(kept[labels]))
            tensor = tensor.index_select(dim, index.to(tensor.device))
    return tensor
