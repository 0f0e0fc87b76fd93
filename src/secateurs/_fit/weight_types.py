"""Types that store a matrix as small integers with a scale for each block, and fitting the scales.

A weight is `step * level + offset`. A symmetric type has no offset, and its step may be negative,
so that a block's largest weight always falls on the longer side of the levels.

A matrix is (outputs, inputs). That of a grouped convolution has a first axis for the groups, and so
has everything that belongs to it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

_STRETCHES = (0.9, 0.94, 0.97, 1.0, 1.03, 1.07, 1.12, 1.2)  # of a block, over the levels' range
_FINE_LEVELS = 64  # With more, no weight is clipped.


class Codec(Protocol):
    """A runtime's own quantizer, for a type that has a codebook in place of levels."""

    def encode(self, matrix: Tensor, importance: Tensor) -> Tensor:
        """Return the bytes of each row."""

    def decode(self, stored: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class WeightType:
    name: str
    bits: float  # for each weight, with its share of the scales
    levels: tuple[int, ...] = ()  # ascending. A float type has none.
    block: int = 1
    offset: Literal["none", "free", "zero point"] = "none"
    # In a K-quant, the blocks' scales are integers in this range, with a scale of their own.
    superblock: int = 0
    scale_range: tuple[int, int] = (0, 0)
    is_fitted: bool = True  # If not, the largest weight sets the step, which stays in float32.
    has_bfloat16_steps: bool = False  # that are exact in float16 too
    codec: Codec | None = None
    # The method that asks for this type, if inputs are rounded to it too. Each row is one block.
    with_activations: str | None = None
    rounds_inputs: bool = False  # whether its kernel rounds each tile of the inputs to 8 bits
    remainder_share: float = 0  # of a token table's rows, which get a `Remainder`

    @property
    def input_type(self) -> "WeightType | None":
        if self.rounds_inputs:
            return WeightType("inputs", 8, tuple(range(-127, 128)), self.tile)
        return self if self.with_activations else None

    def for_rows_of(self, columns: int) -> "WeightType":
        return replace(self, block=columns) if self.with_activations else self

    def remainder_rows(self, rows: int) -> int:
        return int(rows * self.remainder_share)

    @property
    def tile(self) -> int:
        """The columns whose scales are fitted together."""
        return self.superblock or self.block

    def in_blocks(self, matrix: Tensor) -> Tensor:
        """Split the last axis into blocks, and fill up the last of them with zeros."""
        if missing := -matrix.shape[-1] % self.block:
            matrix = F.pad(matrix, (0, missing))
        return matrix.unflatten(-1, (-1, self.block))

    def nearest_levels(self, scaled: Tensor) -> Tensor:
        """Round, overwriting `scaled`."""
        low, high = self.levels[0], self.levels[-1]
        if high - low < len(self.levels):
            return scaled.round_().clamp_(low, high)
        halves = scaled.clamp_(low, high).sub_(low).mul_(2).int()
        table = _level_by_half(self.levels, scaled.device)
        return table.index_select(0, halves.flatten()).view(scaled.shape)

    def codes_of(self, levels: Tensor) -> Tensor:
        places = (levels - self.levels[0]).byte()
        if self.levels[-1] - self.levels[0] < len(self.levels):
            return places
        table = torch.zeros(256, dtype=torch.uint8)
        table[torch.tensor(self.levels) - self.levels[0]] = torch.arange(len(self.levels)).byte()
        return table.to(places.device).index_select(0, places.flatten().int()).view(places.shape)


@cache
def _level_by_half(levels: tuple[int, ...], device: torch.device) -> Tensor:
    """Levels are integers, so the nearest one changes only at multiples of a half."""
    values, points = torch.tensor(levels).float(), torch.arange(levels[0], levels[-1] + 0.5, 0.5)
    return values[(points[:, None] + 0.25 - values).abs().argmin(1)].to(device)


class Scales(NamedTuple):
    """The scales as they are stored, for each row of the matrix."""

    step: Tensor  # for each block. In a K-quant, in units of `step_unit`.
    offset: Tensor
    step_unit: Tensor  # for each tile
    offset_unit: Tensor

    def by_block(self) -> tuple[Tensor, Tensor]:
        each = self.step.shape[-1] // self.step_unit.shape[-1]
        return (
            self.step * self.step_unit.repeat_interleave(each, -1),
            self.offset * self.offset_unit.repeat_interleave(each, -1),
        )


class Remainder(NamedTuple):
    """What rounding left of a token table's most used rows, itself rounded."""

    rows: Tensor
    matrix: "Rounded"


@dataclass(frozen=True)
class Rounded:
    """A matrix that is rounded to a type."""

    type: WeightType
    codes: Tensor  # each weight's index in the type's levels, or what its codec has encoded
    scales: Scales
    remainder: Remainder | None = None

    @staticmethod
    def encoded(kind: WeightType, stored: Tensor) -> "Rounded":
        return Rounded(kind, stored, Scales(*torch.empty(4, len(stored), 0)))

    def packed(self) -> list[Tensor]:
        """Return it compactly and on the CPU, for a type whose scales are exact in float16."""
        rest = (
            [self.remainder.rows.cpu(), *self.remainder.matrix.packed()] if self.remainder else []
        )
        return [self.codes.cpu(), *(each.half().cpu() for each in self.scales), *rest]

    @staticmethod
    def unpacked(kind: WeightType, packed: list[Tensor]) -> "Rounded":
        rest = Remainder(packed[5], Rounded.unpacked(kind, packed[6:])) if packed[5:] else None
        return Rounded(kind, packed[0], Scales(*(each.float() for each in packed[1:5])), rest)

    def values(self) -> Tensor:
        if self.type.codec:
            return self.type.codec.decode(self.codes.cpu()).to(self.codes.device)
        codes = self.type.in_blocks(self.codes)
        table = torch.tensor(self.type.levels, dtype=torch.float32, device=codes.device)
        levels = table.index_select(0, codes.flatten().int()).view(codes.shape)
        step, offset = (each[..., None] for each in self.scales.by_block())
        values = levels.mul_(step).add_(offset).flatten(-2)[..., : self.codes.shape[-1]]
        if self.remainder:
            values[self.remainder.rows] += self.remainder.matrix.values()
        return values

    def rows(self, index: Tensor | slice) -> "Rounded":
        """Any remainder is left out."""
        return Rounded(self.type, self.codes[index], Scales(*(x[index] for x in self.scales)))

    @staticmethod
    def blank(kind: WeightType, rows: int, columns: int, seed: int) -> "Rounded":
        """Return a matrix of small weights, which costs the time and size of any other.

        Each needs its own seed: a runtime may keep equal matrices once, and they would stay cached.
        """
        values = 1e-3 * torch.randn(1, columns, generator=torch.Generator().manual_seed(seed))
        row = to_nearest(values, kind, torch.ones(columns))
        scales = Scales(*(each.expand(rows, -1) for each in row.scales))
        return Rounded(kind, row.codes.expand(rows, -1), scales)


def to_nearest(matrix: Tensor, kind: WeightType, importance: Tensor) -> Rounded:
    """Round each weight on its own. `importance` weights the columns' squared errors."""
    if kind.codec:
        stored = kind.codec.encode(matrix.cpu(), importance.cpu())
        return Rounded.encoded(kind, stored.to(matrix.device))
    scales = fit_scales(matrix, kind, importance)
    return Rounded(kind, kind.codes_of(kind.nearest_levels(in_steps(matrix, kind, scales))), scales)


def input_errors(rows: Tensor, kind: WeightType) -> Tensor:
    """Return what a kernel changes by rounding its inputs. Each block's largest sets the step."""
    blocks = kind.for_rows_of(rows.shape[-1]).in_blocks(rows)
    step = blocks.abs().amax(-1, keepdim=True) / kind.levels[-1]
    rounded = kind.nearest_levels(blocks * inverse(step)).mul_(step)
    return rounded.sub_(blocks).flatten(-2)[..., : rows.shape[-1]]


def in_steps(matrix: Tensor, kind: WeightType, scales: Scales) -> Tensor:
    """Return each weight's level before it is rounded."""
    step, offset = (each[..., None] for each in scales.by_block())
    levels = (kind.in_blocks(matrix) - offset).mul_(inverse(step))
    return levels.flatten(-2)[..., : matrix.shape[-1]]


def inverse(step: Tensor) -> Tensor:
    """A block whose step is zero takes the level nearest to zero."""
    return step.reciprocal().nan_to_num_(0, 0, 0)


def fit_scales(matrix: Tensor, kind: WeightType, importance: Tensor) -> Scales:
    """Try several ranges for each block, refit each by least squares, and keep the best."""
    blocks, weights = kind.in_blocks(matrix), kind.in_blocks(importance).unsqueeze(-3)
    if not kind.is_fitted:
        step = blocks.abs().amax(-1) / kind.levels[-1]
        step = _half(step.bfloat16()) if kind.has_bfloat16_steps else step
        return Scales(step, torch.zeros_like(step), torch.ones_like(step), torch.ones_like(step))
    weights = weights / weights.sum(-1, keepdim=True).clamp_min(1e-30)
    fits = (_with_offset if kind.offset != "none" else _symmetric)(blocks, weights, kind)
    options = torch.stack([torch.stack(each) for each in fits])
    _, step, offset = options.take_along_dim(options[:, :1].min(0, keepdim=True).indices, 0)[0]
    ones = torch.ones_like(step)
    if kind.offset == "zero point":
        return Scales(_half(step), (offset * inverse(step)).round(), ones, _half(step))
    if not kind.superblock:
        step = step.bfloat16() if kind.has_bfloat16_steps else step
        return Scales(_half(step), _half(offset), ones, ones)
    (step, step_unit), (offset, offset_unit) = (_as_integers(x, kind) for x in (step, offset))
    return Scales(step, offset, step_unit, offset_unit)


_Fit = tuple[Tensor, Tensor, Tensor]  # each block's error up to a constant, step and offset


def _stretches(kind: WeightType) -> tuple[float, ...]:
    if len(kind.levels) > _FINE_LEVELS:
        return (1.0,)
    return tuple(each ** min(16 / len(kind.levels), 2) for each in _STRETCHES)


def _symmetric(blocks: Tensor, weights: Tensor, kind: WeightType) -> Iterator[_Fit]:
    low, high = blocks.amin(-1), blocks.amax(-1)
    peak, weighted = torch.where(high > -low, high, low), blocks * weights
    unit = blocks * inverse(peak)[..., None]
    for stretch in _stretches(kind):
        levels = kind.nearest_levels(unit * (kind.levels[0] * stretch))
        cross = (levels * weighted).sum(-1)
        step = cross * inverse(levels.square_().mul_(weights).sum(-1))
        yield -cross * step, step, torch.zeros_like(step)


def _with_offset(blocks: Tensor, weights: Tensor, kind: WeightType) -> Iterator[_Fit]:
    low, high, top = blocks.amin(-1).clamp(max=0), blocks.amax(-1).clamp(min=0), kind.levels[-1]
    weighted = blocks * weights
    mean = weighted.sum(-1)
    for stretch in _stretches(kind):
        step = (high - low) / (top * stretch)
        zero = top / 2 - (high + low) / 2 * inverse(step)
        zero = zero.round().clamp(0, top) if kind.offset == "zero point" else zero
        levels = kind.nearest_levels((blocks * inverse(step)[..., None]).add_(zero[..., None]))
        cross, first = (levels * weighted).sum(-1), (levels * weights).sum(-1)
        second = levels.square_().mul_(weights).sum(-1)
        if kind.offset == "zero point":
            step = (cross - zero * mean) * inverse(second - 2 * zero * first + zero.square())
            offset = -zero * step
        else:
            variance = second - first.square()
            step = torch.where(variance > 1e-3, (cross - first * mean) / variance, step)
            offset = (mean - step * first).clamp(max=0)  # K-quants store no other sign.
        error = step * (step * second + 2 * (offset * first - cross)) + offset * (offset - 2 * mean)
        yield error, step, offset


def _as_integers(values: Tensor, kind: WeightType) -> tuple[Tensor, Tensor]:
    """Return the blocks' values as integers, and each superblock's unit."""
    grouped, (low, high) = values.unflatten(-1, (-1, kind.tile // kind.block)), kind.scale_range
    peak = grouped.take_along_dim(grouped.abs().argmax(-1, keepdim=True), -1)
    unit = _half(peak / (low or high))
    return (grouped * inverse(unit)).round().clamp(low, high).flatten(-2), unit[..., 0]


def _half(values: Tensor) -> Tensor:
    return values.half().float()
