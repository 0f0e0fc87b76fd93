"""How a .tflite file's inputs and outputs differ from the module's.

Images have their channels last, and texts are padded to one length.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field

import numpy as np

METADATA = b"secateurs"
MASK = "attention_mask"

Shapes = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class Layout:
    """Each field holds names of inputs and outputs. Our own files store it in their metadata."""

    channels_last: Sequence[str] = ()
    padding: Mapping[str, int] = field(default_factory=dict)  # the value, for each padded input
    per_token: Sequence[str] = ()

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    def for_file(self, name: str, array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
        if name in self.channels_last and array.ndim == 4:
            array = np.moveaxis(array, 1, -1)
        if name in self.padding and array.ndim == 2 and array.shape[1] < shape[1]:
            widths = (0, 0), (0, shape[1] - array.shape[1])
            array = np.pad(array, widths, constant_values=self.padding[name])
        if array.shape != tuple(shape):
            raise ValueError(f"the file takes '{name}' as {[*shape]}, and not {[*array.shape]}")
        return array

    def for_module(self, name: str, array: np.ndarray, tokens: int | None) -> np.ndarray:
        if name in self.channels_last:
            return np.ascontiguousarray(np.moveaxis(array, -1, 1))
        return array[:, :tokens] if name in self.per_token else array

    def module_shape(self, name: str, shape: Sequence[int]) -> list[int | str]:
        if name in self.channels_last:
            return [shape[0], shape[-1], *shape[1:-1]]
        is_padded = name in self.padding or name in self.per_token
        return [shape[0], "tokens", *shape[2:]] if is_padded else [*shape]


def guessed_layout(inputs: Shapes, outputs: Shapes) -> Layout:
    """Read the layout of another tool's file from its shapes."""
    images = {name: x for name, x in inputs.items() if len(x) == 4 and x[3] < x[1]}
    maps = [name for name, x in outputs.items() if len(x) == 4 and is_map(x[1:3], images, 1)]
    mask = inputs.get(MASK, ())
    if len(mask) != 2:
        return Layout([*images, *maps])
    padding = {name: 0 for name, x in inputs.items() if [*x] == [*mask]}
    per_token = [name for name, x in outputs.items() if len(x) > 2 and x[1] == mask[1]]
    return Layout([*images, *maps], padding, per_token)


def is_map(size: Sequence[int], images: Shapes, first_axis: int) -> bool:
    """Whether a height and a width are those of an input image, scaled and rounded."""
    sides = (shape[first_axis : first_axis + 2] for shape in images.values())
    return any(abs(size[0] * w - size[1] * h) < max(h, w) for h, w in sides)
