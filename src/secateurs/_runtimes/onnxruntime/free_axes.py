"""Resizing a call by dimension and tensor number."""

from secateurs._data.calls import Call
from secateurs._runtimes.onnxruntime import axes


def resized(call: Call, lengths: dict[tuple[int, tuple[int, ...]], int]) -> Call:
    return axes.resized(
        call, {tuple((n, dim) for n in numbers): size for (dim, numbers), size in lengths.items()}
    )
