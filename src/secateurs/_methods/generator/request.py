"""What `methods=` and the budget mean for a model that generates."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from secateurs._data.decoders import matrix_of
from secateurs._data.models import count_parameters
from secateurs._errors import SecateursError, option, option_name
from secateurs._fit.decoder.stack import Stack
from secateurs._fit.weight_types import WeightType
from secateurs._methods.registry import AUTO, require_budget_for
from secateurs._search.budget import SIZE, TIME, Budget

_METHODS = {AUTO, "prune", "int8", "int4", "float8", "vocabulary"}
_SMALL_BITS = 4.5  # Under a size budget that allows so many bits a weight, no cut can pay.
_FLOAT_STEP = 16
_ALL_IN_8_BITS = 9.1  # with their scales, and some room for the rest of the file
# The bits for each weight in llama.cpp's Q4_K_M, whose own types need rows that 256 divides.
_Q4_K_M_BITS, _Q4_K_M_FALLBACK_BITS, _K_TILE = 4.9, 6.1, 256


@dataclass(frozen=True)
class GeneratorMethods:
    names: frozenset[str]
    asked: Budget
    uniform: bool

    def __post_init__(self) -> None:
        if unsuited := sorted(self.names - _METHODS):
            raise SecateursError(
                f"The method '{unsuited[0]}' cannot be used with a KV cache. Use "
                f"{option('methods', 'auto')}, or any of {sorted(_METHODS - {AUTO})}."
            )
        if self.uniform and self.names & {"prune", "vocabulary"}:
            raise SecateursError(
                f"With a KV cache, cuts are not made uniform. Leave out {option('uniform', True)}, "
                f"or only quantize with {option('methods', 'auto')}."
            )
        if self.asked.counted and not (self.prunes or "vocabulary" in self.names):
            raise SecateursError(
                "Quantization changes neither MACs nor parameters. Add 'prune' to "
                f"{option_name('methods')}."
            )
        require_budget_for(self.names & {"prune", "vocabulary"}, self.asked)

    @property
    def prunes(self) -> bool:
        return bool(self.names & {AUTO, "prune"}) and not (self.uniform or self.asked.is_empty)

    def budget(self, size: int, width: int, weights: Mapping[float, int]) -> Budget:
        """Return the user's, or about the size of Q4_K_M. `weights` counts them by their bits."""
        if not self.asked.is_empty:
            return self.asked
        wanted = _Q4_K_M_FALLBACK_BITS if width % _K_TILE else _Q4_K_M_BITS
        wanted = wanted if self.names & {AUTO, "int4"} else _ALL_IN_8_BITS
        saved = sum(count * max(bits - wanted, 0) / 8 for bits, count in weights.items())
        return Budget(size_mb=(size - saved) / 1e6)

    def types(self, offered: Sequence[WeightType], parameters: int) -> list[WeightType]:
        """The name "int8" stands for the 8-bit types, and "int4" for all of them.

        Codebooks are slow to search and to decode, so only a tight size budget gets them.
        """
        # Rounding the inputs too costs accuracy, so that is done only for a method named alone.
        if both := [each for each in offered if self.names == {each.with_activations}]:
            return both
        if "float8" in self.names:
            raise SecateursError(
                f"For a model that generates, 'float8' needs {option('runtime', 'vllm')}, and no "
                "other method beside it."
            )
        offered = [each for each in offered if not each.with_activations]
        is_tight = (self.asked.size_mb or math.inf) < parameters * _SMALL_BITS / 8e6
        if "int4" in self.names or (AUTO in self.names and self.asked.costs & {TIME, SIZE}):
            return [each for each in offered if is_tight or not each.codec]
        return [each for each in offered if each.bits >= 8 and "int8" in self.names]

    def width_step(self, stack: Stack, types: list[WeightType]) -> int | None:
        """Return what widths must be multiples of, or None if nothing is to be pruned."""
        bits = min((each.bits for each in types), default=math.inf)
        roomy = count_parameters(stack.model) * max(bits, _SMALL_BITS) / 8e6
        if not self.prunes or (self.asked.costs == {SIZE} and (self.asked.size_mb or 0) > roomy):
            return None
        width = matrix_of(stack.table).shape[1]
        return max((each.tile for each in types if width % each.tile == 0), default=_FLOAT_STEP)
