"""Loss against width for every group, by Optimal Brain Surgeon on the layers that read it.

Take a layer with weights W, the Gram matrix H of its inputs and the Gram matrix G of its output's
gradients. Removing the columns S and refitting the others costs tr(G W_S ((H^-1)_SS)^-1 W_S^T),
in the units of the model's output. Units go greedily by that cost, summed over their readers.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from secateurs._calibrate.moments import damped_cholesky
from secateurs._calibrate.readers import Reader, columns_by_group, readers_of, variance_of
from secateurs._calibrate.statistics import LayerStatistics
from secateurs._graph.analysis import Analysis
from secateurs._graph.branches import Branch

_ROUNDS = 48
_COMPACT_BELOW = 0.75


@dataclass(frozen=True)
class UnitRanking:
    order: np.ndarray  # the units, the most needed first
    losses: np.ndarray  # by width, from 0 to all


def rank_units(
    analysis: Analysis, statistics: dict[str, LayerStatistics], refitted: set[str]
) -> list[UnitRanking | None]:
    """None for a group that no layer with weights reads, of which nothing can be said."""
    readers: dict[int, list[Reader]] = defaultdict(list)
    waiting = {
        key: dict(columns_by_group(analysis, sites[0])) for key, sites in analysis.layers.items()
    }
    last_reader = {group: key for key in waiting for group in waiting[key]}
    curves: list[UnitRanking | None] = [None] * len(analysis.coupling.groups)
    for key, columns_of in waiting.items():
        if columns_of and key in statistics:
            for group, reader in readers_of(
                analysis, key, statistics[key], key in refitted, columns_of
            ):
                readers[group].append(reader)
        for group in columns_of:
            if last_reader[group] == key and group in readers:
                curves[group] = eliminate(readers.pop(group), analysis.coupling.groups[group].width)
    return curves


def removal_loss(
    analysis: Analysis, statistics: dict[str, LayerStatistics], branch: Branch
) -> float:
    """All that the branch's last layer says beyond a constant, which later layers can make up."""
    if (seen := statistics.get(branch.last_layer)) is None:
        return math.inf
    return variance_of(analysis, branch.last_layer, seen)


def eliminate(readers: list[Reader], width: int) -> UnitRanking:
    """Remove all the units, the cheapest few at a time. The readers are used up."""
    runs = [reader.weight.shape[2] // width for reader in readers]
    held, alive = np.arange(width), np.ones(width, bool)  # the units that the matrices still have
    removed, losses = [], []
    while alive.any():
        costs = np.sum([*map(_lone_costs, readers, runs)], axis=0)
        going = np.flatnonzero(alive)[np.argsort(costs[alive], kind="stable")]
        going = going[: math.ceil(width / _ROUNDS)]
        losses.append(sum(_remove(*pair, going) for pair in zip(readers, runs, strict=True)))
        removed.append(held[going])
        alive[going] = False
        # Copying the matrices takes longer than updating them, so it waits until it pays.
        if 0 < alive.mean() < _COMPACT_BELOW:
            staying = np.flatnonzero(alive)
            readers = [r.restricted(_runs(staying, n)) for r, n in zip(readers, runs, strict=True)]
            held, alive = held[staying], alive[staying]
    return UnitRanking(
        np.concatenate(removed)[::-1], np.append(np.hstack(losses).cumsum()[::-1], 0)
    )


def _runs(units: np.ndarray, run: int) -> Tensor:
    return torch.from_numpy((units[:, None] * run + np.arange(run)).ravel())


def _lone_costs(reader: Reader, run: int) -> np.ndarray:
    """What each unit would cost if it went alone."""
    groups, outputs, _ = reader.weight.shape
    units = reader.weight.shape[2] // run
    blocks = reader.inverse.view(groups, units, run, units, run).diagonal(dim1=1, dim2=3)
    if run == 1:
        costs = reader.weight.square().sum(1) / blocks[:, 0, 0].clamp_min(1e-12)
    else:
        factors = damped_cholesky(blocks.permute(0, 3, 1, 2).flatten(0, 1), 0)
        columns = reader.weight.mT.reshape(groups * units, run, outputs)
        inner = torch.cholesky_inverse(factors) * (columns @ columns.mT)
        costs = inner.sum((1, 2)).view(groups, units)
    return costs.sum(0).double().cpu().numpy()


def _remove(reader: Reader, run: int, going: np.ndarray) -> np.ndarray:
    """Refit in place, and return what each unit costs once those before it are gone."""
    out = _runs(going, run).to(reader.weight.device)
    rows = reader.inverse.index_select(1, out)
    factor = damped_cholesky(rows.index_select(2, out), 0)
    errors = torch.linalg.solve_triangular(
        factor, reader.weight.index_select(2, out).mT, upper=False
    )
    spread = torch.linalg.solve_triangular(factor, rows, upper=False)
    reader.inverse.baddbmm_(spread.mT, spread, alpha=-1)
    reader.weight.baddbmm_(errors.mT, spread, alpha=-1)
    # What rounding leaves of the removed columns would decay into slow, denormal numbers.
    reader.inverse.index_fill_(1, out, 0).index_fill_(2, out, 0)[:, out, out] = 1
    return errors.square().sum((0, 2)).view(-1, run).sum(1).double().cpu().numpy()
