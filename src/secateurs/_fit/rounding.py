"""Rounding a matrix so that its errors cancel in the layer's outputs.

GPTQ (Frantar et al., 2023) rounds column by column, and lets the remaining columns make up for each
error. It needs the Gram matrix of the layer's inputs. SQuant (Guo et al., 2022) needs no data.
"""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from secateurs._fit.moments import column_scales, damped_cholesky
from secateurs._fit.precision import exact_products
from secateurs._fit.weight_types import (
    Rounded,
    Scales,
    WeightType,
    fit_scales,
    in_steps,
    inverse,
    to_nearest,
)

_COLUMNS_AT_ONCE, _PROBES = 64, 256
_DAMPINGS = (0.03, 0.1, 0.3, 1.0, 3.0)


@dataclass(frozen=True)
class Compensation:
    """The order in which a layer's inputs are rounded, and how each one's error is passed on."""

    order: Tensor
    transfer: Tensor  # [j, i] is the share of column i's error that goes to j, in that order
    importance: Tensor  # of each input's squared error once later ones make up for it, by input


@exact_products()
def compensation(gram: Tensor, tile: int, damping: float) -> Compensation:
    """Prepare GPTQ for a layer. Tiles stay together, and the largest inputs are rounded first."""
    scales = column_scales(gram.diagonal(dim1=-2, dim2=-1))
    tiles = torch.atleast_2d(scales).mean(0).cpu().split(tile)
    # This is the reverse order. A tile that is too short is rounded last.
    ranked = sorted(range(len(tiles)), key=lambda n: (len(tiles[n]), tiles[n].norm().item()))
    order = torch.cat([n * tile + tiles[n].argsort(stable=True) for n in ranked]).to(gram.device)
    scales = scales[..., order, None]
    correlation = gram[..., order[:, None], order].div_(scales).div_(scales.mT)
    # With H = U U^T for an upper triangular U, column j takes U[i, j] / U[j, j] of i's error.
    lower = damped_cholesky(correlation, damping).mul_(scales).mT.flip(-2, -1)
    pivots, order = lower.diagonal(dim1=-2, dim2=-1).clone(), order.flip(0)
    transfer = lower.div_(pivots[..., None])
    # Solve for the change of a whole tile that best makes up for the errors of earlier ones.
    for start in range(tile, len(order), tile):
        rows = slice(start, start + tile)
        own, earlier = transfer[..., rows, rows], transfer[..., rows, :start]
        earlier.copy_(torch.linalg.solve_triangular(own, earlier, upper=False))
    return Compensation(order, transfer, pivots.square()[..., order.argsort()])


@exact_products()
def held_out_damping(fitted: Tensor, held_out: Tensor) -> float:
    """Return the damping with which rounding for one Gram matrix errs least by the other.

    Rounding errors are taken as noise, which the compensation then passes on.
    """
    best = len(_DAMPINGS) // 2
    if not held_out.any():
        return _DAMPINGS[best]
    scales, order = column_scales(fitted.diagonal()).sort()
    fitted, held_out = (
        x[order[:, None], order].div_(scales).div_(scales[:, None]) for x in (fitted, held_out)
    )
    noise = torch.randn(_PROBES, len(scales), generator=torch.Generator().manual_seed(0))
    noise = noise.to(scales) * scales

    @cache
    def loss(place: int) -> float:
        lower = damped_cholesky(fitted, _DAMPINGS[place])
        errors = torch.linalg.solve_triangular(
            lower, noise * lower.diagonal(), upper=False, left=False
        )
        return float((errors @ held_out * errors).sum())

    for step in (1, -1):  # The loss has one minimum, and each try costs a factorization.
        while 0 <= best + step < len(_DAMPINGS) and loss(best + step) < loss(best):
            best += step
    return _DAMPINGS[best]


@exact_products()
def with_compensation(matrix: Tensor, kind: WeightType, how: Compensation) -> Rounded:
    """Round by GPTQ. `how` must have been made for the type's tile.

    A tile's scales are fitted only when its turn comes, to weights that already make up for the
    errors of the tiles before it.
    """
    work = matrix.mT[..., how.order, :].contiguous()  # A finished row holds its error.
    if kind.codec:
        return _encoded_by_tiles(work, kind, how)
    levels, scales = torch.empty_like(work), {}
    for start in range(0, len(how.order), kind.tile):
        tile = slice(start, start + kind.tile)
        correction = how.transfer[..., tile, :start] @ work[..., :start, :]
        weights = work[..., tile, :].add_(correction)
        columns, places = how.order[tile].sort()
        unsorted = weights[..., places, :].mT.contiguous()
        fitted = fit_scales(unsorted, kind, how.importance[..., columns])
        scales[int(columns[0])], blocks = fitted, how.order[tile] % kind.tile // kind.block
        step, offset = (each.mT[..., blocks, :] for each in fitted.by_block())
        transfer = how.transfer[..., tile, tile]
        _round_tile(weights.sub_(offset), levels[..., tile, :], transfer, step, kind)
        weights -= correction  # Later tiles need the errors against the original weights.
    codes = kind.codes_of(levels)[..., how.order.argsort(), :].mT.contiguous()
    parts = zip(*(scales[first] for first in sorted(scales)), strict=True)
    return Rounded(kind, codes, Scales(*(torch.cat(each, -1) for each in parts)))


def _encoded_by_tiles(work: Tensor, kind: WeightType, how: Compensation) -> Rounded:
    """A codec takes a whole tile at once, so errors are made up for only between the tiles."""
    stored = {}
    for start in range(0, len(how.order), kind.tile):
        tile = slice(start, start + kind.tile)
        columns, places = how.order[tile].sort()
        wanted = work[tile] + how.transfer[tile, :start] @ work[:start]
        importance = how.importance[how.order[tile]] @ how.transfer[tile, tile].square()
        encoded = to_nearest(wanted[places].T, kind, importance[places])
        stored[int(columns[0])] = encoded.codes
        work[tile] -= encoded.values().T[places.argsort()]
    return Rounded.encoded(kind, torch.cat([stored[first] for first in sorted(stored)], 1))


def _round_tile(
    work: Tensor, levels: Tensor, transfer: Tensor, step: Tensor, kind: WeightType
) -> None:
    """Fill in the levels of the weights in `work`, and leave their errors there."""
    reciprocal = inverse(step)
    for start in range(0, work.shape[-2], _COLUMNS_AT_ONCE):
        batch = slice(start, start + _COLUMNS_AT_ONCE)
        wanted = (transfer[..., batch, :start] @ work[..., :start, :]).add_(work[..., batch, :])
        for n, target in enumerate(wanted.unbind(-2), start):
            target += (transfer[..., n, None, start:n] @ work[..., start:n, :]).squeeze(-2)
            levels[..., n, :] = level = kind.nearest_levels(target.mul_(reciprocal[..., n, :]))
            work[..., n, :].addcmul_(level, step[..., n, :], value=-1)


def with_balanced_errors(
    matrix: Tensor, kind: WeightType, importance: Tensor, taps: int
) -> Rounded:
    """Round by SQuant, to a type whose levels are evenly spaced."""
    scales = fit_scales(matrix, kind, importance)
    exact = in_steps(matrix, kind, scales).clamp_(kind.levels[0], kind.levels[-1])
    return Rounded(kind, kind.codes_of(balanced(exact, taps)), scales)


def balanced(numbers: Tensor, taps: int) -> Tensor:
    """Round (groups, outputs, columns) so that errors cancel within each kernel and each output.

    The columns go through all the channels for one of a kernel's `taps`, then for the next.
    """
    exact = numbers.unflatten(2, (taps, -1)).mT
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
