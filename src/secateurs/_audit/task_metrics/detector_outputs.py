"""The outputs of the common kinds of detector, as rows of two corners, a score and a class."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from secateurs._audit.task_metrics.label_tensors import corners
from secateurs._errors import SecateursError
from secateurs._extras import optional

MOST_DETECTIONS = 100  # in an image, as in COCO
_LEAST_SCORE, _OVERLAP, _MOST_BEFORE_SUPPRESSION = 0.001, 0.7, 3000

ReadDetections = Callable[[dict[str, Tensor]], list[Tensor]]


def detection_reader(original: dict[str, Tensor], config: Any) -> ReadDetections:
    """Choose by the original's outputs how to read both models' detections for each image."""
    first = next(iter(original.values()))
    if {"logits", "pred_boxes"} <= original.keys():
        logits = original["logits"]
        if hasattr(config, "num_labels"):
            has_background = logits.shape[2] == config.num_labels + 1
        else:
            has_background = bool((logits.argmax(2) == logits.shape[2] - 1).float().mean() > 0.5)
        return partial(_of_queries, has_background)
    if any({f"{row}boxes", f"{row}scores"} <= original.keys() for row in ("", "0.")):
        return _of_named
    if first.ndim == 3 and first.shape[2] == 6 and not (first[..., 5] % 1).any():
        return lambda outputs: list(next(iter(outputs.values())).float())
    if first.ndim == 3 and 4 < first.shape[1] < first.shape[2]:
        scores = first[:, 4:]
        if scores.min() >= 0 and scores.max() <= 1:
            return _of_anchors
    found = ", ".join(f"{name or 'a tensor'} {list(t.shape)}" for name, t in original.items())
    raise SecateursError(
        f"metric='map' cannot read detections from {found}. Use forward= to return a mapping of "
        "'boxes' (images, boxes, 4) as corners, 'scores' and 'labels'."
    )


def _of_queries(has_background: bool, outputs: dict[str, Tensor]) -> list[Tensor]:
    """DETR and its relatives, whose boxes are centres and sizes as shares of the image."""
    logits, boxes = outputs["logits"].float(), corners(outputs["pred_boxes"].float())
    if has_background:
        scores, classes = logits.softmax(2)[..., :-1].max(2)
    else:
        scores, best = logits.sigmoid().flatten(1).topk(min(MOST_DETECTIONS, logits[0].numel()))
        classes = best % logits.shape[2]
        boxes = boxes.take_along_dim((best // logits.shape[2])[..., None], 1)
    return list(torch.cat([boxes, scores[..., None], classes[..., None]], 2))


def _of_named(outputs: dict[str, Tensor]) -> list[Tensor]:
    """A mapping for each image, as torchvision returns, or one mapping for the batch."""
    if "boxes" in outputs:
        parts = {n: outputs[n] for n in ("boxes", "scores", "labels") if n in outputs}
        return [
            _rows(**{n: t[row] for n, t in parts.items()}) for row in range(len(parts["boxes"]))
        ]
    rows = [name.removesuffix("boxes") for name in outputs if name.endswith(".boxes")]
    return [
        _rows(outputs[f"{row}boxes"], outputs[f"{row}scores"], outputs.get(f"{row}labels"))
        for row in rows
    ]


def _rows(boxes: Tensor, scores: Tensor, labels: Tensor | None = None) -> Tensor:
    if scores.ndim == 2:
        scores, labels = scores.max(1)
    classes = torch.zeros(len(boxes)) if labels is None else labels
    return torch.column_stack([each.float() for each in (boxes, scores, classes)])


def _of_anchors(outputs: dict[str, Tensor]) -> list[Tensor]:
    """YOLO's (images, 4 + classes, anchors), which still needs non-maximum suppression."""
    batched_nms = optional("torchvision.ops").batched_nms
    images = []
    for anchors in next(iter(outputs.values())).float().mT:
        rows = _rows(corners(anchors[:, :4]), anchors[:, 4:])
        rows = rows[rows[:, 4].argsort(descending=True, stable=True)[:_MOST_BEFORE_SUPPRESSION]]
        rows = rows[rows[:, 4] >= _LEAST_SCORE]
        images.append(rows[batched_nms(rows[:, :4], rows[:, 4], rows[:, 5].long(), _OVERLAP)])
    return images
