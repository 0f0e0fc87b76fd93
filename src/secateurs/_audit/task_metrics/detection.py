"""COCO's mean average precision, over overlaps from 0.5 to 0.95."""

import io
from collections import defaultdict
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from secateurs._audit.metrics.paired import paired_statistic
from secateurs._audit.task_metrics.detector_outputs import MOST_DETECTIONS, detection_reader
from secateurs._audit.task_metrics.interface import (
    BatchOutputs,
    MetricDefinition,
    Prediction,
    TaskContext,
    TaskScore,
)
from secateurs._data import trees
from secateurs._data.calls import Call
from secateurs._errors import SecateursError

_CONFIDENT = 0.5
_LARGEST_SHARE = 2  # coordinates that all lie below this are shares of the image, not pixels
_RECALLS = np.linspace(0, 1, 101)


def _read(outputs: BatchOutputs, context: TaskContext) -> list[Prediction]:
    read, labels = detection_reader(outputs.original, context.config), outputs.batch.labels
    try:
        old, new = read(outputs.original), read(outputs.candidate)
    except KeyError as error:
        raise SecateursError(f"The candidate has no output {error}, as the original has.") from None
    if labels is not None and (labels.shape[::2] not in ((len(old), 5), (len(old), 6))):
        raise SecateursError(
            "metric='map' needs a mapping of 'boxes' and 'labels' for each image, or a tensor "
            "(images, boxes, 5) of two corners and a class, padded with -1. The labels of "
            f"{len(old)} images have the shape {list(labels.shape)}."
        )
    predictions = []
    for row, found in enumerate(zip(old, new, strict=True)):
        size = _image_size(outputs.batch.call, row)
        best = (each[each[:, 4].argsort(descending=True, stable=True)] for each in found)
        before, after = (_in_pixels(each[:MOST_DETECTIONS], size) for each in best)
        truth = None if labels is None else _in_pixels(labels[row][labels[row, :, 4] >= 0], size)
        predictions.append(Prediction(truth, before, after))
    return predictions


def _image_size(call: Call, row: int) -> tuple[int, int]:
    """The width and height of an input image, without its padding."""
    if (mask := call.kwargs.get("pixel_mask")) is not None:
        return int(mask[row].any(0).sum()), int(mask[row].any(1).sum())
    images = [each for each in trees.tensors(call) if each.ndim >= 3]
    if not images:
        return 1, 1
    image = images[row] if images[0].ndim == 3 and row < len(images) else images[0]
    return image.shape[-1], image.shape[-2]


def _in_pixels(rows: Tensor, size: tuple[int, int]) -> np.ndarray:
    boxes = rows.double().numpy().copy()
    if len(boxes) and boxes[:, :4].max() < _LARGEST_SHARE:
        boxes[:, :4] *= size * 2
    return boxes


def _score(predictions: list[Prediction], context: TaskContext) -> TaskScore:
    old, new = [each.original for each in predictions], [each.candidate for each in predictions]
    highest = max((each[:, 4].max() for each in old if len(each)), default=0)
    threshold = _CONFIDENT if highest >= _CONFIDENT else highest / 2
    notes: tuple[str, ...] = ()
    if predictions[0].label is None:
        truth = [each[:, [0, 1, 2, 3, 5]] for each in _confident(old, threshold)]
        # Average precision sees only the order of the scores, so faint detections must not count.
        old, new = _confident(old, threshold / 2), _confident(new, threshold / 2)
        notes = (f"The original's detections with scores from {threshold:.2g} count as objects.",)
    else:
        truth = [each.label for each in predictions]
    if not (objects := sum(int((~_are_crowds(each)).sum()) for each in truth)):
        source = "The original finds" if predictions[0].label is None else "The labels hold"
        raise SecateursError(f"{source} no object in these images, so mAP is undefined.")
    before, after = _matches(truth, old), _matches(truth, new)
    paired = paired_statistic(
        lambda kept: (_mean_precision(before, kept), _mean_precision(after, kept)),
        len(predictions),
        trials=objects,
    )
    had, has = (
        sum(map(len, _confident(*each))) for each in ((old, threshold), (new, threshold / 2))
    )
    harm = (
        f"The candidate's scores have collapsed, which mAP cannot show: the original has {had:,} "
        f"detections from {threshold:.2g}, and the candidate only {has:,} from {threshold / 2:.2g}."
    )
    return TaskScore(paired, notes, paired.original < 0.01, harm if has < had / 2 else None)


def _confident(images: list[np.ndarray], least: float) -> list[np.ndarray]:
    return [each[each[:, 4] >= least] for each in images]


def _are_crowds(truth: np.ndarray) -> np.ndarray:
    return truth[:, 5:].sum(1) > 0


@dataclass(frozen=True)
class _ClassMatches:
    """One class's detections, the highest score first, matched at each overlap."""

    image: np.ndarray  # of each detection
    right: np.ndarray  # (overlaps, detections)
    wrong: np.ndarray  # a detection inside a crowd is neither
    objects: np.ndarray  # in each image


def _matches(truth: list[np.ndarray], detections: list[np.ndarray]) -> list[_ClassMatches]:
    """Match detections to objects with pycocotools, once for all the jackknife's subsets."""
    from pycocotools.cocoeval import COCOeval

    classes = np.unique(np.concatenate([each[:, 4] for each in truth])).astype(int).tolist()
    expected = [
        _annotation(image, row, row[4], iscrowd=int(crowd))
        for image, rows in enumerate(truth)
        for row, crowd in zip(rows, _are_crowds(rows), strict=True)
    ]
    found = [
        _annotation(image, row, row[5], score=row[4])
        for image, rows in enumerate(detections)
        for row in rows
    ]
    with redirect_stdout(io.StringIO()):
        sets = (_coco(each, len(truth), classes) for each in (expected, found))
        evaluation = COCOeval(*sets, iouType="bbox")
        evaluation.params.areaRng = [[-np.inf, np.inf]]
        evaluation.evaluate()
    by_class = defaultdict(list)
    for result in filter(None, evaluation.evalImgs):
        by_class[result["category_id"]].append(result)
    return [_class_matches(results, len(truth)) for results in by_class.values()]


def _annotation(image: int, row: np.ndarray, kind: float, **more: Any) -> dict[str, Any]:
    width, height = row[2] - row[0], row[3] - row[1]
    box = {"bbox": [row[0], row[1], width, height], "area": width * height}
    return {"image_id": image, "category_id": int(kind)} | box | more


def _coco(annotations: list[dict[str, Any]], images: int, classes: list[int]) -> Any:
    from pycocotools.coco import COCO

    coco: Any = COCO()
    coco.dataset = {
        "images": [{"id": image} for image in range(images)],
        "categories": [{"id": kind} for kind in classes],
        "annotations": [each | {"id": number} for number, each in enumerate(annotations, 1)],
    }
    coco.createIndex()
    return coco


def _class_matches(results: list[dict[str, Any]], images: int) -> _ClassMatches:
    order = np.argsort(-np.concatenate([each["dtScores"] for each in results]), kind="stable")
    image = np.concatenate([np.full(len(each["dtScores"]), each["image_id"]) for each in results])
    matched, ignored = (
        np.hstack([each[key] for each in results])[:, order] > 0
        for key in ("dtMatches", "dtIgnore")
    )
    objects = np.zeros(images)
    for each in results:
        objects[each["image_id"]] = (each["gtIgnore"] == 0).sum()
    return _ClassMatches(image[order], matched & ~ignored, ~matched & ~ignored, objects)


def _mean_precision(classes: list[_ClassMatches], kept: np.ndarray) -> float:
    """What `COCOeval.accumulate` gives for the kept images. It is too slow to call for each set."""
    precisions = []
    for each in classes:
        if objects := each.objects[kept].sum():
            right, wrong = (t[:, kept[each.image]].cumsum(1) for t in (each.right, each.wrong))
            precision = np.pad(right / np.maximum(right + wrong, 1), ((0, 0), (0, 1)))
            envelope = np.maximum.accumulate(precision[:, ::-1], 1)[:, ::-1]
            precisions += [
                curve[np.searchsorted(recall, _RECALLS)].mean()
                for curve, recall in zip(envelope, right / objects, strict=True)
            ]
    return float(np.mean(precisions)) if precisions else np.nan


MAP = MetricDefinition("map", "detection", "images", _read, _score, library="pycocotools")
