"""Gram matrices of a layer's rows, accumulated batch by batch."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from secateurs._data.spool import Spool

_BLOCK = 512
_ROWS_AT_ONCE = 1024
# After a flatten, a layer may have far more columns than rows. The rows are then kept unsummed.
_WIDE = 4096
# With more columns a Gram matrix is never formed, so the sampler must take few rows.
TOO_WIDE = 12288


class Gram:
    """The sum of the outer products of rows, which are added as (groups, rows, columns).

    The sum is symmetric, so it is held as strips of rows that each start at the diagonal. Strips
    beyond `most_bytes` lie on disk.
    """

    def __init__(self, may_keep_rows: bool = True, most_bytes: float = math.inf) -> None:
        self._may_keep_rows, self._strips = may_keep_rows, Spool[Tensor](most_bytes)
        self._pending: list[Tensor] = []

    def add(self, rows: Tensor) -> None:
        # Rows are buffered, since adding a few at a time would be bound by memory traffic.
        self._pending.append(rows)
        count, columns = sum(each.shape[1] for each in self._pending), rows.shape[2]
        keeps_rows = self._may_keep_rows and columns > _WIDE and not self._strips
        enough = columns // 3 if keeps_rows else min(_ROWS_AT_ONCE, columns // 4)
        if count >= enough and (columns <= TOO_WIDE or not self._may_keep_rows):
            self._flush()

    def state(self) -> dict[str, list[Tensor]]:
        """Return all that has been added, in the form that `merge` takes."""
        return {"strips": [*self._strips], "rows": [*self._pending]}

    def merge(self, state: dict[str, list[Tensor]]) -> None:
        """Add the `state` of another Gram matrix to this one."""
        self._add_strips(state["strips"])
        for rows in state["rows"]:
            self.add(rows)

    def rows(self) -> Tensor | None:
        """Return the rows themselves if they are too few and wide to be summed, or else None."""
        if self._strips or self._pending[0].shape[2] <= _WIDE:
            return None
        self._pending = [torch.cat(self._pending, 1)] if len(self._pending) > 1 else self._pending
        return self._pending[0]

    def total(self) -> Tensor:
        """Return the symmetric matrix, as (groups, columns, columns)."""
        for number, strip in enumerate(self.strips()):
            (groups, height, width), start = strip.shape, number * _BLOCK
            if number == 0:
                whole = strip.new_empty(groups, width, width)
            stop, square, rest = start + height, strip[:, :, :height], strip[:, :, height:]
            whole[:, start:stop, start:stop] = square.triu().add_(square.triu(1).mT)
            whole[:, start:stop, stop:], whole[:, stop:, start:stop] = rest, rest.mT
        return whole

    def diagonal(self) -> Tensor:
        if (rows := self.rows()) is not None:
            return rows.square().sum(1)
        return torch.cat([each.diagonal(dim1=1, dim2=2).clone() for each in self.strips()], 1)

    def last_column(self) -> Tensor:
        if (rows := self.rows()) is not None:
            return (rows.mT @ rows[:, :, -1:])[:, :, 0]
        return torch.cat([each[:, :, -1].clone() for each in self.strips()], 1)

    def strips(self) -> Iterator[Tensor]:
        """Yield the sum's own tensors, or copies of those that lie on disk."""
        self._flush()
        return iter(self._strips)

    def _flush(self) -> None:
        if not self._pending:
            return
        rows = torch.cat(self._pending, 1) if len(self._pending) > 1 else self._pending[0]
        self._pending = []
        if extra := padding_for(rows.shape[1]):
            rows = torch.nn.functional.pad(rows, (0, 0, 0, extra))
        starts = range(0, rows.shape[2], _BLOCK)
        self._add_strips(rows[:, :, n : n + _BLOCK].mT @ rows[:, :, n:] for n in starts)

    def _add_strips(self, strips: Iterable[Tensor]) -> None:
        for number, strip in enumerate(strips):
            self._strips[number] = (
                self._strips[number].add_(strip) if self._strips.has(number) else strip
            )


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
    return (spread + 1e-4 * spread.mean(-1, keepdim=True)).clamp_min(1e-30).sqrt()


def damping_for(columns: int, rows: float) -> float:
    """Return the damping of a correlation matrix. Few rows overestimate the correlations."""
    return 0.01 + 0.1 * columns / max(rows, 1)


def damped_cholesky(matrix: Tensor, damping: float) -> Tensor:
    """Factor `matrix + damping * I`, with more damping if rounding has made it indefinite."""
    # The diagonal is changed and put back, since a copy of a wide matrix would set the peak memory.
    undamped = (diagonal := matrix.diagonal(dim1=-2, dim2=-1)).clone()
    while True:
        diagonal.add_(damping)
        factor, failed = torch.linalg.cholesky_ex(matrix)
        diagonal.copy_(undamped)
        if not failed.any() or damping > 1e30:
            return factor
        damping = max(10 * damping, 1e-6)
