"""Calibrating the ranges of a file's activations."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain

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

# Runs a graph, and yields the named tensors for each call.
Observer = Callable[[ir.Model, list[str], Sequence[Call]], Iterator[list[Tensor]]]

_MOST_EXAMPLES_EACH_CALL = 32
_CHUNK = 1024  # values, of which only the least and the greatest are kept


def onnx_values(model: ir.Model, names: list[str], calls: Sequence[Call]) -> Iterator[list[Tensor]]:
    model, file = model.clone(), (_scratch := Scratch()).path / "open.onnx"
    model.graph.outputs.clear()
    model.graph.outputs.extend(map(values_of(model.graph).get, names))
    save_apart(model, file)
    yield from map(Session(file, Target()).outputs, calls)


def observe_extremes(
    model: ir.Model, names: set[str], calls: Sequence[Call], run: Observer = onnx_values
) -> dict[str, np.ndarray]:
    """Return each float tensor's least and greatest value in every chunk, as (2, chunks)."""

    def in_chunks(values: Tensor) -> Tensor:
        size = min(_CHUNK, values.numel())
        return values.flatten()[values.numel() % size :].view(-1, size)

    return _observe(run(model, sorted(names), calls), names, in_chunks)


def observe_channels(
    model: ir.Model,
    names: set[str],
    calls: Sequence[Call],
    axis: int = -1,
    run: Observer = onnx_values,
) -> dict[str, np.ndarray]:
    """Return the extremes of the channels on `axis`, as (2, examples, channels)."""

    def by_example(values: Tensor) -> Tensor:
        values = torch.atleast_2d(values).movedim(axis, -1)
        return values.reshape(len(values), -1, values.shape[-1])[:_MOST_EXAMPLES_EACH_CALL]

    return _observe(run(model, sorted(names), calls), names, by_example)


def _observe(
    outputs: Iterator[list[Tensor]], names: set[str], arrange: Callable[[Tensor], Tensor]
) -> dict[str, np.ndarray]:
    """Take the extremes along the second axis of what `arrange` returns."""
    found: dict[str, list[Tensor]] = {}

    def extremes(tensors: list[Tensor]) -> Iterator[tuple[str, Tensor]]:
        for name, values in zip(sorted(names), tensors, strict=True):
            if values.dtype == torch.float32 and values.numel():
                parts = arrange(values)
                yield name, torch.stack([parts.amin(1), parts.amax(1)])

    # One call's tensors are let go before the next call makes its own.
    for name, ends in chain.from_iterable(map(extremes, outputs)):
        found.setdefault(name, []).append(ends)
    return {name: torch.cat(parts, 1).nan_to_num(0, 0, 0).numpy() for name, parts in found.items()}


def clipped(extremes: dict[str, np.ndarray], share: float) -> Ranges:
    """Return the ranges that this share of the chunks exceed, at either end."""
    return {
        name: (min(0, np.quantile(lows, share)), max(0, np.quantile(highs, 1 - share)))
        for name, (lows, highs) in extremes.items()
    }
