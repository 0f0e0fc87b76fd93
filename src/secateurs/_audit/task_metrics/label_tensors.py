"""Transcripts and boxes as tensors, which is the only form in which a batch carries labels."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from secateurs._errors import SecateursError, summarise

# Rows are padded to multiples of these, so that most batches have one shape and can be joined.
_BYTES, _BOXES = 1024, 128
_BOX_KEYS = ("boxes", "labels", "class_labels", "iscrowd")


def as_label_tensor(labels: Any) -> Any:
    """A batch's transcripts or boxes as one tensor. Other labels are returned as they are."""
    if isinstance(labels, Mapping) and getattr(labels.get("boxes"), "ndim", 0) == 3:  # collated
        rows = range(len(labels["boxes"]))
        labels = [{key: labels[key][row] for key in _BOX_KEYS if key in labels} for row in rows]
    if isinstance(labels, Tensor | Mapping | str) or not hasattr(labels, "__len__"):
        return labels
    if len(labels) and all(isinstance(each, str) for each in labels):
        texts = [torch.tensor([*each.encode()], dtype=torch.uint8) for each in labels]
        return _padded(texts, _BYTES, 0)
    if len(labels) and all(isinstance(each, Mapping) and "boxes" in each for each in labels):
        return _padded([_box_rows(each) for each in labels], _BOXES, -1)
    return labels


def transcripts_in(labels: Tensor) -> list[str]:
    return [row.numpy().tobytes().rstrip(b"\0").decode(errors="replace") for row in labels]


def corners(boxes: Tensor) -> Tensor:
    """Boxes of centre and size as boxes of two corners."""
    centre, size = boxes[..., :2], boxes[..., 2:4]
    return torch.cat([centre - size / 2, centre + size / 2], -1)


def _box_rows(target: Mapping[str, Any]) -> Tensor:
    """A row for each box: two corners, the class, and whether it is a crowd."""
    try:
        boxes = _floats(target["boxes"]).reshape(-1, 4)
        # Hugging Face's image processors give `class_labels`, with centres and sizes.
        is_centred = "class_labels" in target
        classes = _floats(target["class_labels" if is_centred else "labels"])
        crowd = _floats(target.get("iscrowd", [0] * len(boxes)))
        return torch.column_stack([corners(boxes) if is_centred else boxes, classes, crowd])
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise SecateursError(
            "An image's label must hold 'boxes' of shape (boxes, 4) and 'labels' with a class "
            f"for each, but one with {list(target)} could not be read ({summarise(error)})."
        ) from error


def _floats(values: Any) -> Tensor:
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(np.array(values, float))
    return tensor.detach().as_subclass(Tensor).cpu().float()


def _padded(rows: Sequence[Tensor], multiple: int, value: int) -> Tensor:
    length = multiple * max(1, math.ceil(max(map(len, rows)) / multiple))
    padded = rows[0].new_full((len(rows), length, *rows[0].shape[1:]), value)
    for number, row in enumerate(rows):
        padded[number, : len(row)] = row
    return padded
