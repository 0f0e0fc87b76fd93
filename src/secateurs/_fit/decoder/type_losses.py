"""Predicting the error that rounding a matrix to each type leaves, after compensation."""

from collections.abc import Sequence

import torch
from torch import Tensor

from secateurs._fit.moments import column_scales, damped_cholesky
from secateurs._fit.weight_types import WeightType, to_nearest


def factored(gram: Tensor, damping: float) -> Tensor:
    scales = column_scales(gram.diagonal()[None])[0]
    return damped_cholesky((gram / scales / scales[:, None])[None], damping)[0].mul_(
        scales[:, None]
    )


def type_losses(
    matrix: Tensor, rows: Tensor, factor: Tensor, types: Sequence[WeightType], count: int
) -> dict[str, float]:
    """Round a sample of the rows. After compensation, a column's error counts by its pivot."""
    pivots = factor.diagonal().square()
    sizes = torch.linalg.vector_norm(matrix, dim=1).square().clamp_min(1e-30)
    chances = (rows * sizes).clamp_min(1e-30)
    drawn = torch.multinomial(chances.cpu(), count, replacement=True)
    sample, losses = matrix[drawn].contiguous(), {}
    for kind in (x.for_rows_of(len(factor)) for x in types if len(factor) % x.tile == 0):
        importance = pivots
        if kind.codec:  # Within a tile, it makes up for nothing.
            tiles = (slice(n, n + kind.tile) for n in range(0, len(factor), kind.tile))
            importance = torch.cat([factor[each, each].square().sum(1) for each in tiles])
        errors = (to_nearest(sample, kind, importance).values() - sample).square() @ importance
        losses[kind.name] = float((errors / sizes[drawn]).mean() * chances.sum())
    return losses
