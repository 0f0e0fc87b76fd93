"""GGUF's types of tensors, and the bytes of their blocks."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from secateurs._extras import optional
from secateurs._fit.weight_types import Rounded, Scales, WeightType
from secateurs._runtimes.llamacpp.ggml import GgmlCodec

FILE_NAME = "model.gguf"
_CODEBOOKS = {
    "IQ2_XXS": 2.0625,
    "IQ2_XS": 2.3125,
    "IQ2_S": 2.5625,
    "IQ3_XXS": 3.0625,
    "IQ3_S": 3.4375,
}
_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _signed(bits: int) -> tuple[int, ...]:
    return tuple(range(-(2 ** (bits - 1)), 2 ** (bits - 1)))


F16 = WeightType("F16", 16)
_TYPES = (
    *(WeightType(x, bits, superblock=256, codec=GgmlCodec(x)) for x, bits in _CODEBOOKS.items()),
    WeightType("Q2_K", 2.625, tuple(range(4)), 16, "free", 256, (0, 15)),
    WeightType("Q3_K", 3.4375, _signed(3), 16, "none", 256, (-32, 31)),
    WeightType("IQ4_XS", 4.25, _NONLINEAR, 32, "none", 256, (-32, 31)),
    WeightType("Q4_K", 4.5, tuple(range(16)), 32, "free", 256, (0, 63)),
    WeightType("Q4_0", 4.5, _signed(4), 32),
    WeightType("IQ4_NL", 4.5, _NONLINEAR, 32),
    WeightType("Q4_1", 5, tuple(range(16)), 32, "free"),
    WeightType("Q5_K", 5.5, tuple(range(32)), 32, "free", 256, (0, 63)),
    WeightType("Q5_0", 5.5, _signed(5), 32),
    WeightType("Q5_1", 6, tuple(range(32)), 32, "free"),
    WeightType("Q6_K", 6.5625, _signed(6), 16, "none", 256, (-128, 127)),
    # Without -128, which some kernels cannot negate.
    WeightType("Q8_0", 8.5, _signed(8)[1:], 32),
)
TYPES = tuple(replace(each, rounds_inputs=True) for each in _TYPES)


def stored_size(kind: str, count: int) -> int:
    """Return the bytes of so many weights."""
    gguf = optional("gguf")
    block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    return count // block * size


def file_type(counts: Counter[str]) -> int:
    """Name a file by the type that holds most of its weights."""
    most, kinds = (
        f"MOSTLY_{counts.most_common(1)[0][0]}",
        optional("gguf").LlamaFileType.__members__,
    )
    return kinds.get(most) or kinds.get(f"{most}_M") or kinds["MOSTLY_F16"]


def packed(matrix: Rounded) -> Tensor:
    """Return the bytes of each row."""
    if matrix.type.codec:
        return matrix.codes.contiguous()
    count = matrix.codes.numel() // matrix.type.tile
    codes = matrix.codes.reshape(count, -1)
    scales = Scales(*(each.reshape(count, -1) for each in matrix.scales))
    return torch.cat(_LAYOUTS[matrix.type.name](codes, scales), 1).view(len(matrix.codes), -1)


def _bits(numbers: Tensor, first: int, width: int, stride: int) -> Tensor:
    """Pack some bits of each number. Those that share a byte lie `stride` apart."""
    fields = (numbers >> first & 2**width - 1).unflatten(1, (-1, 8 // width, stride))
    joined = fields[:, :, 0].clone()
    for place in range(1, 8 // width):
        joined |= fields[:, :, place] << place * width
    return joined.flatten(1)


def _half(values: Tensor) -> Tensor:
    return values.half().contiguous().view(torch.uint8)


def _twos_complement(values: Tensor) -> Tensor:
    return values.to(torch.int8).view(torch.uint8)


def _plain(codes: Tensor, scales: Scales, has_offset: bool, has_fifth_bit: bool) -> list[Tensor]:
    header = [_half(scales.step), *[_half(scales.offset)] * has_offset]
    return [*header, *([_bits(codes, 4, 1, 1)] if has_fifth_bit else []), _bits(codes, 0, 4, 16)]


def _k_header(scales: Scales) -> list[Tensor]:
    """The units, and then eight steps and eight offsets of 6 bits each in 12 bytes."""
    step, offset = scales.step.byte(), scales.offset.byte()
    first_four = (each[:, :4] | each[:, 4:] >> 4 << 6 for each in (step, offset))
    rest = step[:, 4:] & 15 | offset[:, 4:] << 4
    return [_half(scales.step_unit), _half(-scales.offset_unit), *first_four, rest]


def _q2_k(codes: Tensor, scales: Scales) -> list[Tensor]:
    both = scales.step.byte() | scales.offset.byte() << 4
    return [both, _bits(codes, 0, 2, 32), _half(scales.step_unit), _half(-scales.offset_unit)]


def _q3_k(codes: Tensor, scales: Scales) -> list[Tensor]:
    step = (scales.step + 32).byte()
    steps = _bits(step, 0, 4, 8), _bits(step, 4, 2, 4)
    return [_bits(codes, 2, 1, 32), _bits(codes, 0, 2, 32), *steps, _half(scales.step_unit)]


def _q6_k(codes: Tensor, scales: Scales) -> list[Tensor]:
    steps = _twos_complement(scales.step), _half(scales.step_unit)
    return [_bits(codes, 0, 4, 64), _bits(codes, 4, 2, 32), *steps]


def _iq4_xs(codes: Tensor, scales: Scales) -> list[Tensor]:
    step = (scales.step + 32).byte()
    steps = _bits(step, 4, 2, 1), _bits(step, 0, 4, 1)
    return [_half(scales.step_unit), *steps, _bits(codes, 0, 4, 16)]


_LAYOUTS: dict[str, Callable[[Tensor, Scales], list[Tensor]]] = {
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "IQ4_XS": _iq4_xs,
    "Q4_K": lambda codes, scales: [*_k_header(scales), _bits(codes, 0, 4, 32)],
    "Q4_0": lambda codes, scales: _plain(codes, scales, False, False),
    "IQ4_NL": lambda codes, scales: _plain(codes, scales, False, False),
    "Q4_1": lambda codes, scales: _plain(codes, scales, True, False),
    "Q5_K": lambda x, scales: [*_k_header(scales), _bits(x, 4, 1, 32), _bits(x, 0, 4, 32)],
    "Q5_0": lambda codes, scales: _plain(codes, scales, False, True),
    "Q5_1": lambda codes, scales: _plain(codes, scales, True, True),
    "Q6_K": _q6_k,
    "Q8_0": lambda codes, scales: [_half(scales.step), codes - 127],  # which wraps around
}
