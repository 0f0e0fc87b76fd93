"""Quantizing a weight of (groups, outputs, columns) so that the layer's outputs change little."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from secateurs._fit.moments import column_scales, damped_cholesky

_BLOCK = 64
_CLIPS = (1.0, 0.94, 0.88, 0.82)  # shares of a block's range, for 4 bits


@dataclass(frozen=True)
class Grid:
    """The representable values `step * (code - zero)`, for codes from 0 to `top`.

    Each block of columns has a step and a zero point of its own.
    """

    step: Tensor  # (groups, outputs, blocks)
    zero: Tensor
    top: int
    block: int

    def spread(self, columns: int) -> tuple[Tensor, Tensor]:
        """Return the step and the zero point of every weight."""
        blocks = torch.arange(columns) // self.block
        return self.step[:, :, blocks], self.zero[:, :, blocks]

    def values(self, codes: Tensor) -> Tensor:
        step, zero = self.spread(codes.shape[2])
        return (codes - zero).mul_(step)


def channel_grid(weight: Tensor, bits: int) -> Grid:
    """Return the grid of ONNX Runtime's quantizer: symmetric, with a step for each output."""
    half = 127 if bits == 8 else 64
    step = (weight.abs().amax(2, keepdim=True) / half).clamp_min(1e-30)
    return Grid(step, torch.full_like(step, half), 2 * half, weight.shape[2])


def block_grid(weight: Tensor, bits: int, block: int, energy: Tensor) -> Grid:
    """Return an asymmetric grid, with each block clipped so that its squared error is least.

    `energy` weights the columns' errors, and has the shape (groups, columns).
    """
    top, padding = 2**bits - 1, (0, -weight.shape[2] % block)
    blocks, energy = (
        F.pad(t, padding).unflatten(2, (-1, block)) for t in (weight, energy[:, None])
    )
    low, high = blocks.amin(3, keepdim=True).clamp(max=0), blocks.amax(3, keepdim=True).clamp(min=0)
    options = []
    for clip in _CLIPS if bits == 4 else _CLIPS[:1]:
        # Steps are stored in half precision.
        step = ((high - low) * clip / top).half().float().clamp_min(2**-24)
        zero = (-low * clip / step).round().clamp(0, top)
        errors = (blocks / step).round_().clamp_(-zero, top - zero).mul_(step).sub_(blocks)
        options.append(torch.cat([errors.square_().mul_(energy).sum(3, True), step, zero], 3))
    stacked = torch.stack(options)
    best = stacked.take_along_dim(stacked[..., :1].argmin(0, keepdim=True), 0)[0]
    return Grid(best[..., 1], best[..., 2], top, block)


def nearest(weight: Tensor, grid: Grid) -> Tensor:
    """Round each weight to the nearest code."""
    step, zero = grid.spread(weight.shape[2])
    return (weight / step).round_().add_(zero).clamp_(0, grid.top)


def compensated(weight: Tensor, grid: Grid, gram: Tensor, damping: float) -> Tensor:
    """Round column by column, and let the remaining columns make up for the error (GPTQ).

    The columns with the largest inputs are rounded first.
    """
    scales = column_scales(gram.diagonal(dim1=1, dim2=2))
    order = scales.mean(0).argsort()
    scales = scales[:, order]
    correlation = gram[:, order][:, :, order] / scales[:, None] / scales[:, :, None]
    # With H = U U^T for an upper triangular U, column j takes U[i, j] / U[j, j] of i's error.
    upper = (scales[:, :, None] * damped_cholesky(correlation, damping)).flip(1, 2)
    transfer = (upper / upper.diagonal(dim1=1, dim2=2)[:, None]).mT.contiguous()
    order = order.flip(0)
    exact, step, zero = (t.mT[:, order].contiguous() for t in (weight, *grid.spread(len(order))))
    errors, codes = torch.zeros_like(exact), torch.empty_like(exact)
    for start in range(0, len(order), _BLOCK):
        block = slice(start, start + _BLOCK)
        wanted = torch.baddbmm(exact[:, block], transfer[:, block, :start], errors[:, :start])
        for j in range(start, min(start + _BLOCK, len(order))):
            correction = (transfer[:, j : j + 1, start:j] @ errors[:, start:j])[:, 0]
            code = correction.add_(wanted[:, j - start]).div_(step[:, j]).round_().add_(zero[:, j])
            codes[:, j] = code.clamp_(0, grid.top)
            errors[:, j] = exact[:, j] - code.sub_(zero[:, j]).mul_(step[:, j])
    return codes[:, order.argsort()].mT.contiguous()


def balanced(weight: Tensor, grid: Grid, taps: int) -> Tensor:
    """Round without data, so that the errors cancel within each kernel and each output (SQuant).

    The columns go through all the channels for one of a kernel's `taps`, then for the next.
    """
    step, zero = grid.spread(weight.shape[2])
    exact = (weight / step + zero).clamp(0, grid.top).unflatten(2, (taps, -1)).mT
    codes = exact.round()
    if taps > 1:
        codes -= _flips(codes - exact, (codes - exact).sum(3, keepdim=True))
    errors = codes - exact
    # Each kernel proposes the one flip that moves its own sum back towards zero at the least cost.
    candidate = (errors * errors.sum(3, keepdim=True).sign()).argmax(3, keepdim=True)
    flips = _flips(errors.gather(3, candidate)[..., 0], errors.sum((2, 3))[..., None])
    return codes.scatter_add_(3, candidate, -flips[..., None]).mT.flatten(2)


def _flips(errors: Tensor, total: Tensor) -> Tensor:
    """Choose roundings to reverse: as many of the largest errors of its sign as cancel `total`."""
    aligned = errors * total.sign()
    least = aligned.argsort(dim=-1, descending=True, stable=True)
    wanted = torch.arange(errors.shape[-1]) < total.abs().round()
    chosen = torch.zeros_like(wanted).scatter_(-1, least, wanted)
    return total.sign() * (chosen & (aligned > 0))
