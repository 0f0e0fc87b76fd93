"""The types of weights that vLLM has fast kernels for."""

from dataclasses import dataclass

import torch
from torch import Tensor

from secateurs._fit.weight_types import WeightType

_E4M3 = torch.float8_e4m3fn


@dataclass(frozen=True)
class _Float8(WeightType):
    def nearest_levels(self, scaled: Tensor) -> Tensor:
        return scaled.clamp_(self.levels[0], self.levels[-1]).to(_E4M3).float()

    def codes_of(self, levels: Tensor) -> Tensor:
        return torch.bucketize(levels.contiguous(), levels.new_tensor(self.levels)).byte()


def _by_row(kind: type[WeightType], name: str, levels: Tensor, method: str) -> WeightType:
    return kind(
        name,
        8,
        tuple(levels[levels.isfinite()].unique().tolist()),
        is_fitted=False,
        has_bfloat16_steps=True,
        with_activations=method,
    )


FLOAT = WeightType("16 bits", 16)
W8A8 = _by_row(WeightType, "W8A8", torch.arange(-127, 128), "int8")
FP8 = _by_row(_Float8, "FP8", torch.arange(256).byte().view(_E4M3).float(), "float8")
# Both Marlin and Machete take these groups.
_GROUPED = [
    WeightType(f"int{bits}/{group}", bits + 16 / group, levels, group, has_bfloat16_steps=True)
    for bits in (4, 8)
    for levels in [tuple(range(-(2 ** (bits - 1)), 2 ** (bits - 1)))]
    for group in (128, 64)
]
TYPES = *_GROUPED, W8A8, FP8
STORED_AS = {W8A8.name: torch.int8, FP8.name: _E4M3}  # The others are packed into words.
