"""The matrices of Optimal Brain Surgeon (OBS) for each layer that reads a group of channels.

W is the layer's weight, H the Gram matrix of its inputs, and G that of the gradients at its output.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from secateurs._fit.moments import (
    centred,
    centred_rows,
    column_scales,
    damped_cholesky,
    damping_for,
)
from secateurs._fit.statistics import LayerStatistics
from secateurs._graph.analysis import Analysis
from secateurs._graph.trace.replay import Program
from secateurs._graph.trace.sites import Site
from secateurs._graph.trace.tails import offset_of

_WIDEST_BLOCK = 2048


@dataclass(frozen=True)
class ObsMatrices:
    """One layer's matrices for the columns of one group. Each unit's columns are consecutive."""

    inverse: Tensor  # H^-1, as (groups, columns, columns)
    weight: Tensor  # G^(1/2) W, as (groups, outputs, columns)

    def restricted(self, columns: Tensor) -> "ObsMatrices":
        columns = columns.to(self.weight.device)
        return ObsMatrices(self.inverse[:, columns[:, None], columns], self.weight[:, :, columns])


def columns_by_group(analysis: Analysis, site: Site) -> Iterator[tuple[int, Tensor]]:
    """Yield each group that a layer reads, with its columns sorted by unit."""
    coupling, axes = analysis.coupling, analysis.flow.axes[site.weight]
    for dim in site.column_dims:
        if (labels := axes[dim]) is None or not coupling.can_cut(labels):
            continue
        shape = [-1 if each == dim else 1 for each in range(site.weight.ndim)]
        unit_of_weight = (
            torch.from_numpy(coupling.unit_of[labels]).view(shape).expand(site.weight.shape)
        )
        table = site.weight_matrix(unit_of_weight.int())[:, 0]
        if (table != table[0]).any():
            continue  # a convolution that is cut by whole groups does not mix those channels
        units = table[0].numpy()
        for group in np.unique(coupling.group_of[units[units >= 0]]):
            columns = np.flatnonzero(coupling.group_of[units] == group)
            yield int(group), torch.from_numpy(columns[np.argsort(units[columns], kind="stable")])


def obs_matrices(
    analysis: Analysis, key: str, stats: LayerStatistics, refitted: bool, wanted: dict[int, Tensor]
) -> Iterator[tuple[int, ObsMatrices]]:
    """Yield a layer's matrices for each group in `wanted`, which maps groups to their columns."""
    sites = analysis.layers[key]
    weight, total = weighted_matrix(analysis, sites[0], stats), max(stats.weight, 1e-30)
    is_centred = refitted and offset_of(analysis.trace, sites) is not None
    if (rows := stats.inputs.rows()) is None:
        gram = stats.inputs.total().div_(total)
        whole = _matrices(
            centred(gram) if is_centred else gram[:, :-1, :-1], weight, stats, refitted
        )
        yield from ((group, whole.restricted(columns)) for group, columns in wanted.items())
        return
    rows = centred_rows(rows) if is_centred else rows
    for group, columns in wanted.items():
        units, widest = analysis.coupling.groups[group].width, min(_WIDEST_BLOCK, stats.count)
        blocks = _blocks(columns, units, widest).to(rows.device)
        part, weights = (
            each[:, :, blocks].transpose(1, 2).flatten(0, 1) for each in (rows, weight)
        )
        yield group, _matrices(part.mT @ part / total, weights, stats, refitted)


def output_variance(analysis: Analysis, key: str, stats: LayerStatistics) -> float:
    """Return the variance of the layer's output, weighted by the model's sensitivity to it."""
    weight, total = (
        weighted_matrix(analysis, analysis.layers[key][0], stats),
        max(stats.weight, 1e-30),
    )
    if (rows := stats.inputs.rows()) is not None:
        return (centred_rows(rows) @ weight.mT).square().sum().item() / total
    return ((weight @ centred(stats.inputs.total())) * weight).sum().item() / total


def _blocks(columns: Tensor, units: int, widest: int) -> Tensor:
    """Split the columns into blocks to treat as independent, each with part of every unit."""
    run = len(columns) // units
    fitting = (n for n in range(1, run) if run % n == 0 and len(columns) <= n * widest)
    return columns.view(units, next(fitting, run), -1).transpose(0, 1).flatten(1)


def _matrices(gram: Tensor, weight: Tensor, stats: LayerStatistics, refitted: bool) -> ObsMatrices:
    scales = column_scales(gram.diagonal(dim1=1, dim2=2))
    if refitted:
        damping = damping_for(gram.shape[1], stats.count)
        correlation = gram.div_(scales[:, None]).div_(scales[:, :, None])
        inverse = torch.cholesky_inverse(damped_cholesky(correlation, damping))
    else:
        inverse = torch.diag_embed(torch.ones_like(scales))
    return ObsMatrices(inverse.contiguous(), weight * scales[:, None])


def weighted_matrix(analysis: Analysis, site: Site, stats: LayerStatistics) -> Tensor:
    """Return G^(1/2) W: the weight matrix, scaled by the model's sensitivity to its outputs."""
    program = Program(analysis.trace, analysis.tensors)
    live = program.peek([site.weight], analysis.trace.constants)
    weight = site.weight_matrix(program.tensor(site.weight, live)).detach().float()
    gradients = stats.gradients.total()
    if gradients.shape[1] != weight.shape[1]:
        return gradients.view(len(weight), -1, 1).sqrt() * weight
    size = gradients.diagonal(dim1=1, dim2=2).mean().clamp_min(1e-30)
    return damped_cholesky(gradients / size, 1e-3).mT @ weight * size.sqrt()
