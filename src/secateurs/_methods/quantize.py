"""Quantizing the artifact: one measured decision for each precision.

The first option quantizes every layer. Each later one leaves more of the most harmful layers in
float, and the last one leaves all of them.
"""

from dataclasses import replace
from typing import ClassVar

import numpy as np

from secateurs._graph.analysis import Analysis
from secateurs._methods.edit import Edit
from secateurs._methods.protocol import Decision, Method
from secateurs._runtimes.protocol import (
    DYNAMIC_INT8,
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
        return runtime.why_not_quantize(cls.name, original)

    def decisions(self, analysis: Analysis) -> list[Decision]:
        size, decisions = self.budget.size_mb, []
        for precision in self.precisions:
            wanted = Quantization(
                precision,
                frozenset(analysis.protected),
                most_bytes=size and size * 1e6,
                is_timed=TIME in self.budget.costs,
            )
            try:
                is_offered = precision in self.baseline.runtime.precisions
                if is_offered and (first := self.baseline.quantizer.calibrate(wanted)):
                    decisions.append(self._with_float_fallbacks(first))
            except QuantizationError as error:
                self.notes.append(str(error))
        if not decisions and not self.notes:
            self.notes.append(f"The model has no layer that {self.name} can quantize.")
        return decisions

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
