"""Which classes the candidate harms."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from secateurs._audit.metrics.named import CLASS_COUNTS, class_f1, class_iou, class_recall
from secateurs._audit.metrics.paired import half_width, jackknife, score_interval
from secateurs._audit.metrics.significance import LEVEL, harm_p_value, holm
from secateurs._audit.outputs.measurements import Measurements
from secateurs._errors import SecateursError
from secateurs._report.figures import ClassFigures, Figures
from secateurs._report.numbers import PERCENT

_BY_TASK = {"multilabel": ("f1", class_f1), "segmentation": ("iou", class_iou)}


def read_class_names(given: Any) -> dict[int, str]:
    """Validate `class_names=`, and return the names by their classes' numbers."""
    if given is None:
        return {}
    try:
        if isinstance(given, str | bytes | set):
            raise TypeError
        pairs = given.items() if isinstance(given, Mapping) else enumerate(given)
        return {int(number): str(name) for number, name in pairs}
    except (TypeError, ValueError):
        raise SecateursError(
            "class_names must be a list of names in the order of the classes, or a mapping from "
            f"their numbers to their names, but got a {type(given).__name__} that is neither."
        ) from None


def class_figures(measurements: Measurements, names: dict[int, str]) -> Figures:
    """Compare the models on each class among the labels, and test each class for harm."""
    if not measurements.task.labelled or "present" not in measurements.original:
        return Figures()
    metric, by_class = _BY_TASK.get(measurements.task.name, ("accuracy", class_recall))
    old = [measurements.original[name] for name in CLASS_COUNTS]
    new = [measurements.candidate[name] for name in CLASS_COUNTS]
    present = old[2]
    classes = np.flatnonzero(present.sum(0))
    if names and (unnamed := set(classes.tolist()) - names.keys()):
        raise SecateursError(
            f"class_names has {len(names)} names, but none for class {min(unnamed)}, which is "
            "among the labels. Classes are counted from 0."
        )
    # A class's accuracy counts only false negatives. F1 and IoU count false positives too.
    more_errors = (
        old[0] - new[0] if metric == "accuracy" else 2 * (old[0] - new[0]) + new[1] - old[1]
    )
    worse, better, examples = (
        (t > 0).sum(0)[classes] for t in (more_errors, -more_errors, present)
    )
    before, after, error = (each[classes] for each in jackknife(by_class, old, new))
    drop = before - after
    if metric == "accuracy" and present.max() == 1:
        low, high = score_interval(worse, better, examples)
    else:
        half = half_width(error, examples, present.sum(0)[classes])
        low, high = drop - half, drop + half
    p_values = holm(harm_p_value(worse, better))
    harmed = (p_values <= LEVEL) & (drop > 0)
    rows = tuple(
        ClassFigures(
            number=number,
            name=names.get(number),
            examples=examples[row],
            original=before[row],
            candidate=after[row],
            drop=drop[row],
            drop_interval=PERCENT.possible((low[row], high[row]), before[row]),
            p_value=p_values[row],
            harmed=harmed[row],
        )
        for row, number in enumerate(classes.tolist())
    )
    harmed_classes = tuple(classes[harmed].tolist())
    return Figures(class_metric=metric, classes=rows, harmed_classes=harmed_classes)
