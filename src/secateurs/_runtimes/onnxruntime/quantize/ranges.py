"""Calibrating the ranges of a file's activations."""

import copy
from collections.abc import Sequence

import numpy as np
import onnx
from onnx import ModelProto

from secateurs._data.calls import Call
from secateurs._data.scratch import Scratch
from secateurs._runtimes.onnxruntime.sessions import Session
from secateurs._runtimes.target import Target

Ranges = dict[str, tuple[float, float]]

_CHUNK = 1024  # values, of which only the least and the greatest are kept


def observe_extremes(
    model: ModelProto, names: set[str], calls: Sequence[Call]
) -> dict[str, np.ndarray]:
    """Return each float tensor's least and greatest value in every chunk, as (2, chunks)."""
    model, scratch = copy.deepcopy(model), Scratch()
    del model.graph.output[:]
    model.graph.output.extend(
        map(onnx.helper.make_empty_tensor_value_info, wanted := sorted(names))
    )
    onnx.save(model, file := scratch.path / "open.onnx")
    session = Session(file, Target())
    found: dict[str, list[np.ndarray]] = {}
    for call in calls:
        for name, values in zip(wanted, session.run(session.feed(call)), strict=True):
            if values.dtype == np.float32 and values.size:
                size = min(_CHUNK, values.size)
                chunks = values.ravel()[values.size % size :].reshape(-1, size)
                found.setdefault(name, []).append(np.stack([chunks.min(1), chunks.max(1)]))
    return {
        name: np.nan_to_num(np.hstack(parts), posinf=0, neginf=0) for name, parts in found.items()
    }


def clipped(extremes: dict[str, np.ndarray], share: float) -> Ranges:
    """Return the ranges that this share of the chunks exceed, at either end."""
    return {
        name: (min(0, np.quantile(lows, share)), max(0, np.quantile(highs, 1 - share)))
        for name, (lows, highs) in extremes.items()
    }
