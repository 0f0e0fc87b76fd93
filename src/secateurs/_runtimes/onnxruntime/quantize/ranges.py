"""Calibrating the ranges of a file's activations."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from secateurs._data.calls import Call
from secateurs._data.scratch import Scratch
from secateurs._runtimes.onnxruntime.quantize.editing import values_of
from secateurs._runtimes.onnxruntime.quantize.files import save_apart
from secateurs._runtimes.onnxruntime.sessions import Session
from secateurs._runtimes.target import Target

Ranges = dict[str, tuple[float, float]]

_MOST_EXAMPLES_EACH_CALL = 32
_CHUNK = 1024  # values, of which only the least and the greatest are kept


def observe_extremes(
    model: ir.Model, names: set[str], calls: Sequence[Call]
) -> dict[str, np.ndarray]:
    """Return each float tensor's least and greatest value in every chunk, as (2, chunks)."""

    def in_chunks(values: Tensor) -> Tensor:
        size = min(_CHUNK, values.numel())
        return values.flatten()[values.numel() % size :].view(-1, size)

    return _observe(model, names, calls, in_chunks)


def observe_channels(
    model: ir.Model, names: set[str], calls: Sequence[Call], axis: int = -1
) -> dict[str, np.ndarray]:
    """Return the extremes of the channels on `axis`, as (2, examples, channels)."""

    def by_example(values: Tensor) -> Tensor:
        values = torch.atleast_2d(values).movedim(axis, -1)
        return values.reshape(len(values), -1, values.shape[-1])[:_MOST_EXAMPLES_EACH_CALL]

    return _observe(model, names, calls, by_example)


def _observe(
    model: ir.Model, names: set[str], calls: Sequence[Call], arrange: Callable[[Tensor], Tensor]
) -> dict[str, np.ndarray]:
    """Take the extremes along the second axis of what `arrange` returns."""
    model, file = model.clone(), (_scratch := Scratch()).path / "open.onnx"
    model.graph.outputs.clear()
    model.graph.outputs.extend(map(values_of(model.graph).get, sorted(names)))
    save_apart(model, file)
    session = Session(file, Target())
    found: dict[str, list[Tensor]] = {}
    for call in calls:
        for name, values in zip(sorted(names), session.outputs(call), strict=True):
            if values.dtype == torch.float32 and values.numel():
                parts = arrange(values)
                found.setdefault(name, []).append(torch.stack([parts.amin(1), parts.amax(1)]))
    return {name: torch.cat(parts, 1).nan_to_num(0, 0, 0).numpy() for name, parts in found.items()}


def clipped(extremes: dict[str, np.ndarray], share: float) -> Ranges:
    """Return the ranges that this share of the chunks exceed, at either end."""
    return {
        name: (min(0, np.quantile(lows, share)), max(0, np.quantile(highs, 1 - share)))
        for name, (lows, highs) in extremes.items()
    }
