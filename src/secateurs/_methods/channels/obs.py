"""Ranking each group's units by Optimal Brain Surgeon (OBS) on the layers that read them.

Take a layer with weights W, the Gram matrix H of its inputs and the Gram matrix G of its output's
gradients. Removing the columns S and refitting the others costs tr(G W_S ((H^-1)_SS)^-1 W_S^T),
as a loss of the model's output. Units are removed greedily by that cost, summed over the
layers that read them.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from secateurs._fit.experts import expert_rankings
from secateurs._fit.moments import damped_cholesky
from secateurs._fit.readers import (
    ObsMatrices,
    columns_by_group,
    obs_matrices,
    output_variance,
)
from secateurs._fit.statistics import LayerStatistics
from secateurs._graph.analysis import Analysis
from secateurs._graph.branches import Branch

_ROUNDS = 48
_COMPACT_BELOW = 0.75


@dataclass(frozen=True)
class UnitRanking:
    """The order in which a group's units are kept, and what each width loses."""

    order: np.ndarray  # the units, the most important first
    losses: np.ndarray  # the predicted loss at each width, from 0 to full


def rank_units(
    analysis: Analysis, statistics: dict[str, LayerStatistics], refitted: set[str]
) -> list[UnitRanking | None]:
    """Return each group's ranking, or None for a group that no layer with weights reads."""
    readers: dict[int, list[ObsMatrices]] = defaultdict(list)
    columns_by_layer = {
        key: dict(columns_by_group(analysis, sites[0])) for key, sites in analysis.layers.items()
    }
    last_reader = {group: key for key in columns_by_layer for group in columns_by_layer[key]}
    rankings: list[UnitRanking | None] = [None] * len(analysis.coupling.groups)
    for key, columns_of in columns_by_layer.items():
        if columns_of and key in statistics:
            is_refitted = key in refitted or key in analysis.routed
            for group, reader in obs_matrices(
                analysis, key, statistics[key], is_refitted, columns_of
            ):
                readers[group].append(reader)
        for group in columns_of:
            if last_reader[group] == key and group in readers:
                rankings[group] = eliminate(
                    readers.pop(group), analysis.coupling.groups[group].width
                )
    for group, order, losses in expert_rankings(analysis, statistics):
        shared = ranked.order if (ranked := rankings[group]) else np.arange(len(losses) - 1)
        rankings[group] = UnitRanking(shared if order is None else order, losses)
    return rankings


def removal_loss(
    analysis: Analysis, statistics: dict[str, LayerStatistics], branch: Branch
) -> float:
    """Return the predicted loss of removing a residual branch.

    It is the variance of the branch's output, weighted by the model's sensitivity to that output.
    The mean costs nothing, since the biases of later layers can absorb it.
    """
    if (stats := statistics.get(branch.last_layer)) is None:
        return math.inf
    return output_variance(analysis, branch.last_layer, stats)


def eliminate(readers: list[ObsMatrices], width: int) -> UnitRanking:
    """Rank the units by removing the cheapest few at a time. This overwrites the matrices."""
    unit_sizes = [reader.weight.shape[2] // width for reader in readers]
    held, alive = np.arange(width), np.ones(width, bool)  # the units that the matrices still have
    removed, losses = [], []
    while alive.any():
        costs = np.sum([*map(_single_unit_costs, readers, unit_sizes)], axis=0)
        leaving = np.flatnonzero(alive)[np.argsort(costs[alive], kind="stable")]
        leaving = leaving[: math.ceil(width / _ROUNDS)]
        losses.append(
            sum(_remove(*pair, leaving) for pair in zip(readers, unit_sizes, strict=True))
        )
        removed.append(held[leaving])
        alive[leaving] = False
        # Copying the matrices is slower than updating them, so they are compacted only rarely.
        if 0 < alive.mean() < _COMPACT_BELOW:
            remaining = np.flatnonzero(alive)
            readers = [
                r.restricted(_columns_of(remaining, n))
                for r, n in zip(readers, unit_sizes, strict=True)
            ]
            held, alive = held[remaining], alive[remaining]
    return UnitRanking(
        np.concatenate(removed)[::-1], np.append(np.hstack(losses).cumsum()[::-1], 0)
    )


def _columns_of(units: np.ndarray, unit_size: int) -> Tensor:
    return torch.from_numpy((units[:, None] * unit_size + np.arange(unit_size)).ravel())


def _single_unit_costs(reader: ObsMatrices, unit_size: int) -> np.ndarray:
    """Return the cost of removing each unit alone."""
    groups, outputs, _ = reader.weight.shape
    units = reader.weight.shape[2] // unit_size
    blocks = reader.inverse.view(groups, units, unit_size, units, unit_size).diagonal(
        dim1=1, dim2=3
    )
    if unit_size == 1:
        costs = reader.weight.square().sum(1) / blocks[:, 0, 0].clamp_min(1e-12)
    else:
        factors = damped_cholesky(blocks.permute(0, 3, 1, 2).flatten(0, 1), 0)
        columns = reader.weight.mT.reshape(groups * units, unit_size, outputs)
        inner = torch.cholesky_inverse(factors) * (columns @ columns.mT)
        costs = inner.sum((1, 2)).view(groups, units)
    return costs.sum(0).double().cpu().numpy()


def _remove(reader: ObsMatrices, unit_size: int, leaving: np.ndarray) -> np.ndarray:
    """Remove units and refit in place. Return each one's cost once those before it are gone."""
    out = _columns_of(leaving, unit_size).to(reader.weight.device)
    rows = reader.inverse.index_select(1, out)
    factor = damped_cholesky(rows.index_select(2, out), 0)
    errors = torch.linalg.solve_triangular(
        factor, reader.weight.index_select(2, out).mT, upper=False
    )
    update = torch.linalg.solve_triangular(factor, rows, upper=False)
    reader.inverse.baddbmm_(update.mT, update, alpha=-1)
    reader.weight.baddbmm_(errors.mT, update, alpha=-1)
    # Rounding residue in the removed columns would decay into denormal numbers, which are slow.
    reader.inverse.index_fill_(1, out, 0).index_fill_(2, out, 0)[:, out, out] = 1
    return errors.square().sum((0, 2)).view(-1, unit_size).sum(1).double().cpu().numpy()
