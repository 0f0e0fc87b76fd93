"""Gram matrices of a layer's rows, accumulated batch by batch."""

import torch
from torch import Tensor

_BLOCK = 512
_ROWS_AT_ONCE = 1024
# After a flatten, a layer may have far more columns than rows. The rows are then kept unsummed.
_WIDE = 4096
# With more columns a Gram matrix is never formed, so the sampler must take few rows.
TOO_WIDE = 12288


class Gram:
    """The sum of the outer products of rows, which are added as (groups, rows, columns)."""

    def __init__(self, may_keep_rows: bool = True) -> None:
        self._may_keep_rows = may_keep_rows
        self._upper: Tensor | None = None
        self._pending: list[Tensor] = []

    def add(self, rows: Tensor) -> None:
        # Rows are buffered, since adding a few at a time would be bound by memory traffic.
        self._pending.append(rows)
        count, columns = sum(each.shape[1] for each in self._pending), rows.shape[2]
        keeps_rows = self._may_keep_rows and columns > _WIDE and self._upper is None
        enough = columns // 3 if keeps_rows else min(_ROWS_AT_ONCE, columns // 4)
        if count >= enough and (columns <= TOO_WIDE or not self._may_keep_rows):
            self._flush()

    def merge(self, other: "Gram") -> None:
        """Add another Gram matrix to this one."""
        if other._upper is not None:
            self._upper = other._upper if self._upper is None else self._upper + other._upper
        for rows in other._pending:
            self.add(rows)

    def rows(self) -> Tensor | None:
        """Return the rows themselves if they are too few and wide to be summed, or else None."""
        if self._upper is not None or self._pending[0].shape[2] <= _WIDE:
            return None
        self._pending = [torch.cat(self._pending, 1)] if len(self._pending) > 1 else self._pending
        return self._pending[0]

    def total(self) -> Tensor:
        """Return the symmetric matrix, as (groups, columns, columns)."""
        upper = self.summed()
        return upper.triu().add_(upper.triu(1).mT)

    def diagonal(self) -> Tensor:
        if (rows := self.rows()) is not None:
            return rows.square().sum(1)
        return self.summed().diagonal(dim1=1, dim2=2)

    def keep_diagonal(self) -> None:
        """Free the rest. Each column is then a group of its own."""
        if self._upper is not None or self._pending:
            self._upper, self._pending = self.diagonal().reshape(-1, 1, 1).clone(), []

    def last_column(self) -> Tensor:
        if (rows := self.rows()) is not None:
            return (rows.mT @ rows[:, :, -1:])[:, :, 0]
        return self.summed()[:, :, -1]

    def summed(self) -> Tensor:
        """Return the sum itself, of which only the upper triangle is complete."""
        self._flush()
        assert self._upper is not None
        return self._upper

    def _flush(self) -> None:
        if not self._pending:
            return
        rows = torch.cat(self._pending, 1) if len(self._pending) > 1 else self._pending[0]
        self._pending = []
        groups, count, columns = rows.shape
        if extra := padding_for(count):
            rows = torch.nn.functional.pad(rows, (0, 0, 0, extra))
        if self._upper is None:
            self._upper = rows.new_zeros(groups, columns, columns)
        for start in range(0, columns, _BLOCK):
            stop = start + _BLOCK
            self._upper[:, start:stop, start:] += rows[:, :, start:stop].mT @ rows[:, :, start:]


def padding_for(count: int) -> int:
    """Return how many rows of no weight bring a count up to one of four for each doubling.

    oneDNN compiles a kernel for every shape, and keeps a thousand of them at a megabyte each.
    """
    return -count % (1 << max(count.bit_length() - 3, 0))


def padded(index: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Repeat the last of some sampled rows with a weight of 0, as `padding_for` says."""
    extra = padding_for(len(index))
    repeats = index[-1:].repeat(extra)
    return torch.cat([index, repeats]), torch.cat([weights, weights.new_zeros(extra)])


def with_constant(rows: Tensor, weights: Tensor) -> Tensor:
    """Append a column of ones, and scale each row by the square root of its weight."""
    return torch.nn.functional.pad(rows.float(), (0, 1), value=1.0).mul_(weights.sqrt()[:, None])


def centred(gram: Tensor) -> Tensor:
    """Return the Gram matrix of the mean-centred columns, given one with a constant column."""
    sums, count = gram[:, :-1, -1:], gram[:, -1:, -1:].clamp_min(torch.finfo(gram.dtype).tiny)
    return torch.baddbmm(gram[:, :-1, :-1], sums / count, sums.mT, alpha=-1)


def centred_rows(rows: Tensor) -> Tensor:
    """Return the mean-centred columns, given rows with a constant column."""
    others, constant = rows[:, :, :-1], rows[:, :, -1:]
    count = (constant.mT @ constant).clamp_min(torch.finfo(rows.dtype).tiny)
    return torch.baddbmm(others, constant, constant.mT @ others / count, alpha=-1)


def column_scales(squares: Tensor) -> Tensor:
    """Return each column's norm from its sum of squares, with a floor for dead columns."""
    spread = squares.clamp_min(0)
    return (spread + 1e-4 * spread.mean(1, keepdim=True)).clamp_min(1e-30).sqrt()


def damped_cholesky(matrix: Tensor, damping: float) -> Tensor:
    """Factor `matrix + damping * I`, with more damping if rounding has made it indefinite."""
    while True:
        damped = matrix.clone()
        damped.diagonal(dim1=1, dim2=2).add_(damping)
        factor, failed = torch.linalg.cholesky_ex(damped)
        if not failed.any() or damping > 1e30:
            return factor
        damping = max(10 * damping, 1e-6)
