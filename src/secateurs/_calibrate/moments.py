"""Weighted sums over a layer's rows, which add up from batch to batch."""

import torch
from torch import Tensor

_BLOCK = 512
_ROWS_AT_ONCE = 1024
# After a flattening, a layer may have far more columns than there are rows. The rows are then kept.
_WIDE = 4096
TOO_WIDE = 12288  # for a sum, so that the sampler must take few rows


class Gram:
    """The sum of outer products of rows that come as (groups, rows, columns)."""

    def __init__(self) -> None:
        self._upper: Tensor | None = None
        self._waiting: list[Tensor] = []

    def add(self, rows: Tensor) -> None:
        # A few rows at a time would spend all their time reading and writing the sum.
        self._waiting.append(rows)
        count, columns = sum(each.shape[1] for each in self._waiting), rows.shape[2]
        keeps_rows = columns > _WIDE and self._upper is None
        enough = columns // 3 if keeps_rows else min(_ROWS_AT_ONCE, columns // 4)
        if count >= enough and columns <= TOO_WIDE:
            self._flush()

    def take_in(self, other: "Gram") -> None:
        if other._upper is not None:
            self._upper = other._upper if self._upper is None else self._upper + other._upper
        for rows in other._waiting:
            self.add(rows)

    def rows(self) -> Tensor | None:
        """All the rows, if they are fewer and wider than makes a sum worth having."""
        if self._upper is not None or self._waiting[0].shape[2] <= _WIDE:
            return None
        self._waiting = [torch.cat(self._waiting, 1)] if len(self._waiting) > 1 else self._waiting
        return self._waiting[0]

    def total(self) -> Tensor:
        upper = self._summed()
        return upper.triu().add_(upper.triu(1).mT)

    def diagonal(self) -> Tensor:
        if (rows := self.rows()) is not None:
            return rows.square().sum(1)
        return self._summed().diagonal(dim1=1, dim2=2)

    def last_column(self) -> Tensor:
        if (rows := self.rows()) is not None:
            return (rows.mT @ rows[:, :, -1:])[:, :, 0]
        return self._summed()[:, :, -1]

    def _summed(self) -> Tensor:
        self._flush()
        assert self._upper is not None
        return self._upper

    def _flush(self) -> None:
        if not self._waiting:
            return
        rows = torch.cat(self._waiting, 1) if len(self._waiting) > 1 else self._waiting[0]
        self._waiting = []
        groups, _, columns = rows.shape
        if self._upper is None:
            self._upper = rows.new_zeros(groups, columns, columns)
        for start in range(0, columns, _BLOCK):
            stop = start + _BLOCK
            self._upper[:, start:stop, start:] += rows[:, :, start:stop].mT @ rows[:, :, start:]


def with_constant(rows: Tensor, weights: Tensor) -> Tensor:
    """Rows with a last column of ones, each times the root of its weight."""
    return torch.nn.functional.pad(rows.float(), (0, 1), value=1.0).mul_(weights.sqrt()[:, None])


def centred(gram: Tensor) -> Tensor:
    """The Gram matrix of the other columns, once the constant one has explained what it can."""
    sums, count = gram[:, :-1, -1:], gram[:, -1:, -1:].clamp_min(torch.finfo(gram.dtype).tiny)
    return torch.baddbmm(gram[:, :-1, :-1], sums / count, sums.mT, alpha=-1)


def centred_rows(rows: Tensor) -> Tensor:
    """Rows whose Gram matrix is the centred one."""
    others, constant = rows[:, :, :-1], rows[:, :, -1:]
    count = (constant.mT @ constant).clamp_min(torch.finfo(rows.dtype).tiny)
    return torch.baddbmm(others, constant, constant.mT @ others / count, alpha=-1)


def column_scales(squares: Tensor) -> Tensor:
    """Each column's spread, from its sum of squares, with a floor for the dead ones."""
    spread = squares.clamp_min(0)
    return (spread + 1e-4 * spread.mean(1, keepdim=True)).clamp_min(1e-30).sqrt()


def damped_cholesky(matrix: Tensor, damping: float) -> Tensor:
    """The factor of `matrix + damping * I`, damped more where rounding made it indefinite."""
    while True:
        damped = matrix.clone()
        damped.diagonal(dim1=1, dim2=2).add_(damping)
        factor, failed = torch.linalg.cholesky_ex(damped)
        if not failed.any() or damping > 1e30:
            return factor
        damping = max(10 * damping, 1e-6)
