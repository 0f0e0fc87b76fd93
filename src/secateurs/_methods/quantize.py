"""Quantizing the artifact: one measured decision for each precision.

The first option quantizes every layer. Each later one leaves more of the most harmful layers in
float, and the last one leaves all of them.
"""

from dataclasses import replace
from typing import ClassVar

import numpy as np

from secateurs._errors import option
from secateurs._graph.analysis import Analysis
from secateurs._methods.edit import Edit
from secateurs._methods.protocol import Decision, Method
from secateurs._runtimes.protocol import (
    BFLOAT16,
    COMPILE,
    COMPILED,
    DYNAMIC_INT8,
    FLOAT8,
    FLOAT16,
    INT4,
    STATIC_INT8,
    Artifact,
    LayerLoss,
    ModuleRuntime,
    Quantization,
    QuantizationError,
)
from secateurs._search.allocator import Config
from secateurs._search.budget import SIZE, TIME

_LOSS_LEFT = (1, 0.6, 0.33, 0.11, 0.04)  # at each option, as a share of the predicted loss
_WORK_WEIGHT, _WORTH_AN_OPTION = 2, 0.25  # for a share of the loss, less a share of the work


class _Quantize(Method):
    cuts = repairs = False
    precisions: ClassVar[tuple[str, ...]]

    @classmethod
    def conflict(
        cls, runtime: ModuleRuntime, uniform: bool, original: Artifact | None
    ) -> str | None:
        if cls.name in (BFLOAT16, FLOAT8, COMPILE) and BFLOAT16 not in runtime.precisions:
            return f"The method '{cls.name}' needs {option('runtime', 'torch')}."
        return runtime.why_not_quantize(cls.name, original)

    @classmethod
    def is_automatic(cls, runtime: ModuleRuntime, original: Artifact | None) -> bool:
        return runtime.prefers(cls.name, original)

    def decisions(self, analysis: Analysis) -> list[Decision]:
        size, decisions = self.budget.size_mb, []
        for precision in self._offered():
            wanted = Quantization(
                precision,
                frozenset(analysis.protected),
                most_bytes=size and size * 1e6,
                is_timed=TIME in self.budget.costs,
            )
            try:
                if first := self.baseline.quantizer.calibrate(wanted):
                    decisions.append(self._with_float_fallbacks(first))
            except QuantizationError as error:
                self.notes.append(str(error))
        if not decisions and not self.notes:
            self.notes.append(f"The model has no layer that {self.name} can quantize.")
        return decisions

    def _offered(self) -> list[str]:
        return [each for each in self.precisions if each in self.baseline.runtime.precisions]

    def _with_float_fallbacks(self, first: Quantization) -> Decision:
        layers = self.baseline.quantizer.layer_losses(first)
        leading = _harmful_start(layers) if first.precision == STATIC_INT8 else 0
        layers[leading:] = sorted(layers[leading:], key=lambda x: -x.loss / max(x.macs, 1))
        left = np.append(np.cumsum([layer.loss for layer in layers[::-1]])[::-1], 0)
        counts = {int((left > share * left[0]).sum()) for share in _LOSS_LEFT}
        counts = {0, *(count for count in (leading, *counts) if leading <= count < len(layers))}
        options = {
            count: replace(first, float_layers=first.float_layers | {x.key for x in layers[:count]})
            for count in sorted(counts)
        }
        numbers, losses = [*options, max(len(layers), 1)], [*left[[*options]], 0]
        key = f"precision/{first.precision}"
        return Decision(key, np.array(numbers), np.array(losses), None, options)

    def edit(self, edit: Edit, decisions: list[Decision], config: Config) -> Edit:
        chosen = next(each for each in decisions if each.is_changed(config))
        return replace(edit, quantization=chosen.detail[config[chosen.key]])


def _harmful_start(layers: list[LayerLoss]) -> int:
    """Count the first layers, if they add much error for little work.

    They are the cheapest to leave in float, since no tensor is then converted back and forth.
    """
    losses, macs = np.cumsum([(0, 0), *((each.loss, each.macs) for each in layers)], 0).T
    gains = losses / max(losses[-1], 1e-30) - _WORK_WEIGHT * macs / max(macs[-1], 1)
    return int(gains.argmax()) if gains.max() > _WORTH_AN_OPTION else 0


class Int8(_Quantize):
    name, precisions, saves = "int8", (STATIC_INT8, DYNAMIC_INT8), frozenset({TIME, SIZE})
    subject = "quantizing to 8 bits"


class Int4(_Quantize):
    name, precisions, saves = "int4", (INT4,), frozenset({SIZE})
    subject = "quantizing to 4 bits"


class Float16(_Quantize):
    name, precisions, saves = "float16", (FLOAT16,), frozenset({TIME, SIZE})
    subject = "converting to float16"


class BFloat16(_Quantize):
    name, precisions, saves = BFLOAT16, (BFLOAT16,), frozenset({TIME, SIZE})
    subject = "converting to bfloat16"


class Float8(_Quantize):
    name, saves, subject = FLOAT8, frozenset({TIME, SIZE}), "converting to float8"

    def _offered(self) -> list[str]:
        """Scaling the activations is fast only once the compiler has fused it."""
        return [COMPILED * (COMPILE in self.baseline.methods) + FLOAT8]


class Compile(_Quantize):
    """It takes 16 bits if those are allowed, and the original's type if they lose too much."""

    name, saves, subject = COMPILE, frozenset({TIME}), "compiling"

    def _offered(self) -> list[str]:
        narrow = [each for each in (BFLOAT16, FLOAT16) if each in self.baseline.methods]
        return [COMPILED + each for each in (*narrow[:1], "float")]

    def decisions(self, analysis: Analysis) -> list[Decision]:
        options = dict(enumerate(each.detail[0] for each in super().decisions(analysis)))
        numbers = np.arange(len(options) + 1)
        return [Decision("precision/compiled", numbers, 0 * numbers, None, options)]
