"""Rounding a matrix onto a block type with error compensation (GPTQ; Frantar et al., 2023).

A tile's scales are fitted only when its turn comes, to weights that already make up for the errors
of the tiles before it.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from secateurs._fit.moments import column_scales, damped_cholesky
from secateurs._fit.precision import exact_products
from secateurs._fit.weight_types import Rounded, Scales, WeightType, fit_scales, inverse

_COLUMNS_AT_ONCE = 32


@dataclass(frozen=True)
class Compensation:
    """The order in which a layer's inputs are rounded, and how each one's error is passed on."""

    order: Tensor
    transfer: Tensor  # upper triangular with a unit diagonal, in that order
    importance: Tensor  # of each input's squared error once later ones make up for it, by input


@exact_products()
def compensation(gram: Tensor, tile: int, damping: float) -> Compensation:
    """Tiles stay together. Those with the largest inputs come first, as do their columns."""
    scales = column_scales(gram.diagonal()[None])[0]
    by_tile = scales.view(-1, tile)
    tiles = by_tile.square().mean(1).argsort(stable=True)
    order = (tiles[:, None] * tile + by_tile[tiles].argsort(dim=1, stable=True)).flatten()
    correlation = gram[order][:, order].div_(scales[order]).div_(scales[order, None])
    # In the reverse order H = U U^T for an upper triangular U, and GPTQ needs the inverse of U.
    upper = damped_cholesky(correlation[None], damping)[0].mul_(scales[order, None]).flip(0, 1)
    pivots, order = upper.diagonal().clone(), order.flip(0)
    transfer = torch.linalg.solve_triangular(upper, torch.diag(pivots), upper=True, left=False)
    return Compensation(order, transfer, pivots.square()[order.argsort()])


@exact_products()
def with_compensation(matrix: Tensor, kind: WeightType, how: Compensation) -> Rounded:
    """`matrix` is (outputs, inputs), and `how` must have been made for the type's tile."""
    work = matrix.T[how.order].contiguous()  # A finished row holds its error.
    levels, scales = torch.empty_like(work), {}
    for start in range(0, len(work), kind.tile):
        tile = slice(start, start + kind.tile)
        work[tile].addmm_(how.transfer[:start, tile].T, work[:start], alpha=-1)
        columns, places = how.order[tile].sort()
        fitted = fit_scales(work[tile][places].T.contiguous(), kind, how.importance[columns])
        scales[int(columns[0])], blocks = fitted, how.order[tile] % kind.tile // kind.block
        step, offset = (each.T[blocks] for each in fitted.by_block())
        _round_tile(work[tile], levels[tile], how.transfer[tile, tile], step, offset, kind)
    codes = kind.codes_of(levels)[how.order.argsort()].T.contiguous()
    parts = zip(*(scales[first] for first in sorted(scales)), strict=True)
    return Rounded(kind, codes, Scales(*(torch.cat(each, 1) for each in parts)))


def _round_tile(
    work: Tensor, levels: Tensor, transfer: Tensor, step: Tensor, offset: Tensor, kind: WeightType
) -> None:
    reciprocal = inverse(step)
    work -= offset
    for start in range(0, len(work), _COLUMNS_AT_ONCE):
        stop = min(start + _COLUMNS_AT_ONCE, len(work))
        work[start:stop].addmm_(transfer[:start, start:stop].T, work[:start], alpha=-1)
        for n in range(start, stop):
            column = work[n].addmv_(work[start:n].T, transfer[start:n, n], alpha=-1)
            levels[n] = level = kind.nearest_levels(column * reciprocal[n])
            column.addcmul_(level, step[n], value=-1)
