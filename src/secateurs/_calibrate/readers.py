"""What each layer that reads a group knows about it, from the layer's statistics."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from secateurs._calibrate.moments import centred, centred_rows, column_scales, damped_cholesky
from secateurs._calibrate.statistics import LayerStatistics
from secateurs._graph.analysis import Analysis
from secateurs._graph.trace.replay import Program
from secateurs._graph.trace.sites import Site
from secateurs._graph.trace.tails import offset_of

_DAMPING = 0.01
_WIDEST_BLOCK = 2048


@dataclass(frozen=True)
class Reader:
    """One layer's view of a group. Each unit has a run of columns."""

    inverse: Tensor  # (groups, columns, columns), of H
    weight: Tensor  # (groups, outputs, columns), times the root of G

    def restricted(self, columns: Tensor) -> "Reader":
        columns = columns.to(self.weight.device)
        return Reader(self.inverse[:, columns[:, None], columns], self.weight[:, :, columns])


def columns_by_group(analysis: Analysis, site: Site) -> Iterator[tuple[int, Tensor]]:
    """The groups that a layer reads, each with its columns, unit by unit."""
    coupling, axes = analysis.coupling, analysis.flow.axes[site.weight]
    for dim in site.column_dims:
        if (labels := axes[dim]) is None or not coupling.can_cut(labels):
            continue
        shape = [-1 if each == dim else 1 for each in range(site.weight.ndim)]
        spread = torch.from_numpy(coupling.unit_of[labels]).view(shape).expand(site.weight.shape)
        table = site.weight_matrix(spread.int())[:, 0]
        if (table != table[0]).any():
            continue  # whole groups of a convolution pass their channels on, and mix nothing
        units = table[0].numpy()
        for group in np.unique(coupling.group_of[units[units >= 0]]):
            columns = np.flatnonzero(coupling.group_of[units] == group)
            yield int(group), torch.from_numpy(columns[np.argsort(units[columns], kind="stable")])


def readers_of(
    analysis: Analysis, key: str, seen: LayerStatistics, refitted: bool, wanted: dict[int, Tensor]
) -> Iterator[tuple[int, Reader]]:
    """`wanted` holds each group's columns."""
    sites = analysis.layers[key]
    weight, total = weighted_matrix(analysis, sites[0], seen), max(seen.weight, 1e-30)
    is_centred = refitted and offset_of(analysis.trace, sites) is not None
    if (rows := seen.inputs.rows()) is None:
        gram = seen.inputs.total().div_(total)
        whole = _reader(centred(gram) if is_centred else gram[:, :-1, :-1], weight, seen, refitted)
        yield from ((group, whole.restricted(columns)) for group, columns in wanted.items())
        return
    rows = centred_rows(rows) if is_centred else rows
    for group, columns in wanted.items():
        units, widest = analysis.coupling.groups[group].width, min(_WIDEST_BLOCK, seen.count)
        blocks = _blocks(columns, units, widest).to(rows.device)
        part, weights = (
            each[:, :, blocks].transpose(1, 2).flatten(0, 1) for each in (rows, weight)
        )
        yield group, _reader(part.mT @ part / total, weights, seen, refitted)


def variance_of(analysis: Analysis, key: str, seen: LayerStatistics) -> float:
    """Of the layer's output, in the units of the model's."""
    weight, total = (
        weighted_matrix(analysis, analysis.layers[key][0], seen),
        max(seen.weight, 1e-30),
    )
    if (rows := seen.inputs.rows()) is not None:
        return (centred_rows(rows) @ weight.mT).square().sum().item() / total
    return ((weight @ centred(seen.inputs.total())) * weight).sum().item() / total


def _blocks(columns: Tensor, units: int, widest: int) -> Tensor:
    """Columns to treat as independent of the others: a like part of every unit's run."""
    run = len(columns) // units
    fitting = (n for n in range(1, run) if run % n == 0 and len(columns) <= n * widest)
    return columns.view(units, next(fitting, run), -1).transpose(0, 1).flatten(1)


def _reader(gram: Tensor, weight: Tensor, seen: LayerStatistics, refitted: bool) -> Reader:
    scales = column_scales(gram.diagonal(dim1=1, dim2=2))
    if refitted:
        # With few rows for each column, columns seem to explain each other better than they do.
        damping = _DAMPING + 0.1 * gram.shape[1] / max(seen.count, 1)
        correlation = gram.div_(scales[:, None]).div_(scales[:, :, None])
        inverse = torch.cholesky_inverse(damped_cholesky(correlation, damping))
    else:
        inverse = torch.diag_embed(torch.ones_like(scales))
    return Reader(inverse.contiguous(), weight * scales[:, None])


def weighted_matrix(analysis: Analysis, site: Site, seen: LayerStatistics) -> Tensor:
    """The weight matrix, times the root of G."""
    program = Program(analysis.trace, analysis.tensors)
    live = program.peek([site.weight], analysis.trace.constants)
    weight = site.weight_matrix(program.tensor(site.weight, live)).detach().float()
    gradients = seen.gradients.total()
    if gradients.shape[1] != weight.shape[1]:
        return gradients.view(len(weight), -1, 1).sqrt() * weight
    size = gradients.diagonal(dim1=1, dim2=2).mean().clamp_min(1e-30)
    return damped_cholesky(gradients / size, 1e-3).mT @ weight * size.sqrt()
