"""Ranking whole experts, and the channels inside each expert, from their layers' statistics.

An expert's statistics cover only the rows that were routed to it, and its output's gradients
include the routing weights. An expert that is chosen rarely or weakly therefore costs little.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from secateurs._fit.moments import centred, column_scales, damped_cholesky
from secateurs._fit.statistics import LayerStatistics
from secateurs._graph.analysis import Analysis
from secateurs._graph.experts import RoutedLayer, inner_groups, routed_layers
from secateurs._graph.rules.labels import Labels
from secateurs._graph.trace.mixtures import Mixture

_ROUNDS = 12
# The rows of a removed expert lose its output, and get another expert's output in its place.
_REROUTING = 2

Layers = dict[str, LayerStatistics]


def expert_rankings(
    analysis: Analysis, statistics: Layers
) -> Iterator[tuple[int, np.ndarray | None, np.ndarray]]:
    """Yield groups, each with its units in order and its loss at every width from 0 to all.

    A group inside the experts has no order, because each expert has its own.
    """
    for mixture, labels in analysis.experts:
        layers = routed_layers(analysis, mixture)
        if (group := analysis.coupling.group_of_label[labels[0]]) >= 0:
            costs = _REROUTING * _output_energies(analysis, statistics, mixture, layers)
            order = np.argsort(-costs, kind="stable")
            yield group, order, _tail_sums(costs[order])
        for group in inner_groups(analysis, mixture):
            channel_of = analysis.channels_in(group)
            orders = channel_orders(analysis, statistics, mixture, layers, channel_of)
            losses = _tail_sums(np.sum([costs for _, costs in orders], axis=0))
            yield group, None, losses[:: (len(losses) - 1) // analysis.coupling.widths[group]]


def _tail_sums(costs: np.ndarray) -> np.ndarray:
    return np.append(costs[::-1].cumsum()[::-1], 0)


def _output_energies(
    analysis: Analysis, statistics: Layers, mixture: Mixture, layers: list[RoutedLayer]
) -> np.ndarray:
    """Return how much the model's output depends on each expert's last layer."""
    last = {each.expert: each for each in sorted(layers, key=lambda each: each.site.node.index)}
    energies = np.zeros(mixture.count)
    for expert, layer in last.items():
        if expert is not None and (seen := statistics.get(layer.key)) and seen.count:
            weight = matrix_of(layer, analysis.tensors[layer.weight])
            bias = analysis.tensors[layer.bias].detach() if layer.bias else weight.new_zeros(())
            whole = torch.cat([weight, bias.float().expand(len(weight))[:, None]], 1)
            energy = (_sensitivity(whole, seen) * seen.inputs.total()[0]).sum() / seen.weight
            energies[expert] = energy.item()
    return energies


def matrix_of(layer: RoutedLayer, tensor: Tensor) -> Tensor:
    """Return the layer's weight as (outputs, columns)."""
    return layer.site.weight_matrix(layer.weight_in(tensor.detach()))[0].float()


def column_labels(analysis: Analysis, layer: RoutedLayer) -> Labels | None:
    """Return the label of each column, if the layer has one group and reads one labelled axis."""
    site = layer.site
    if len(site.column_dims) != 1 or (labels := _read_axis(analysis, layer)) is None:
        return None
    shape = [-1 if dim in site.column_dims else 1 for dim in range(site.weight.ndim)]
    spread = torch.from_numpy(labels).int().view(shape).expand(site.weight.shape)
    table = site.weight_matrix(spread)
    return table[0, 0].numpy() if len(table) == 1 else None


def _read_axis(analysis: Analysis, layer: RoutedLayer) -> Labels | None:
    return analysis.flow.axes[layer.site.weight][layer.site.column_dims[0]]


def damped_gram(layer: RoutedLayer, seen: LayerStatistics) -> Tensor:
    """Return the mean outer product of the layer's inputs, centred if it has a bias."""
    total = seen.inputs.total().double() / seen.weight
    gram = (centred(total) if layer.bias else total[:, :-1, :-1])[0]
    # With few rows for each column, columns seem to explain each other better than they do.
    damping = 1e-3 + 0.1 * len(gram) / seen.count
    return gram + torch.diag(damping * column_scales(gram.diagonal()[None])[0].square())


def folding(gram: Tensor, stays: np.ndarray) -> Tensor:
    """Return the least-squares prediction of all the columns from those that stay."""
    mask = torch.from_numpy(stays).to(gram.device)
    factor = damped_cholesky(gram[mask][:, mask][None], 0)[0]
    return torch.cholesky_solve(gram[mask], factor).T


def _sensitivity(weight: Tensor, seen: LayerStatistics) -> Tensor:
    """Return W'GW, by which an error in the layer's inputs reaches the model's output."""
    gradients = seen.gradients.total()
    is_full = gradients.shape[1] == len(weight)
    return weight.T @ (gradients[0] @ weight if is_full else gradients.view(-1, 1) * weight)


@dataclass(frozen=True)
class _ExpertReader:
    gram: Tensor
    sensitivity: Tensor
    channels: np.ndarray  # of each column, or -1 for a column outside the group


def channel_orders(
    analysis: Analysis,
    statistics: Layers,
    mixture: Mixture,
    layers: list[RoutedLayer],
    channel_of: np.ndarray,
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield for each expert its channels, the most needed first, and what each costs to lose."""
    for expert in range(mixture.count):
        readers = []
        for layer in (each for each in layers if each.expert == expert):
            labels, seen = column_labels(analysis, layer), statistics.get(layer.key)
            if labels is not None and seen and seen.count and (channel_of[labels] >= 0).any():
                weight = matrix_of(layer, analysis.tensors[layer.weight])
                sensitivity = _sensitivity(weight, seen).double()
                gram = damped_gram(layer, seen)
                readers.append(_ExpertReader(gram, sensitivity, channel_of[labels]))
        order = _backward_elimination(readers, count := channel_of.max() + 1)
        yield order, sum((_costs_in_order(each, order) for each in readers), np.zeros(count))


def _backward_elimination(readers: list[_ExpertReader], count: int) -> np.ndarray:
    alive, removed = np.ones(count, bool), []
    while alive.any():
        costs = sum((_lone_costs(reader, alive) for reader in readers), np.zeros(count))
        going = np.flatnonzero(alive)[np.argsort(costs[alive], kind="stable")]
        removed.append(going[: math.ceil(count / _ROUNDS)])
        alive[removed[-1]] = False
    return np.concatenate(removed)[::-1]


def _lone_costs(reader: _ExpertReader, alive: np.ndarray) -> np.ndarray:
    """Return what each channel would cost if it went next, by Optimal Brain Surgeon."""
    stays = np.append(alive, True)[reader.channels]
    mask = torch.from_numpy(stays).to(reader.gram.device)
    inverse = torch.cholesky_inverse(damped_cholesky(reader.gram[mask][:, mask][None], 0)[0])
    folded = reader.gram[:, mask] @ inverse
    costs = (folded * (reader.sensitivity @ folded)).sum(0) / inverse.diagonal()
    return np.bincount(reader.channels[stays] + 1, costs.cpu().numpy(), len(alive) + 1)[1:]


def _costs_in_order(reader: _ExpertReader, order: np.ndarray) -> np.ndarray:
    """Return what each channel adds to those before it, which a Cholesky factor gives exactly."""
    places = np.append(np.argsort(order), -1)[reader.channels]
    columns = np.argsort(places, kind="stable")
    factor = damped_cholesky(reader.gram[columns][:, columns][None], 0)[0]
    costs = (factor * (reader.sensitivity[columns][:, columns] @ factor)).sum(0).clamp_min(0)
    return np.bincount(places[columns] + 1, costs.cpu().numpy(), len(order) + 1)[1:]
