"""One pass over the data, which keeps a few numbers for each example and no outputs."""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from secateurs._data import trees
from secateurs._data.batches import Batch
from secateurs._data.calls import Call, Predictor
from secateurs._errors import SecateursError
from secateurs._evaluate.classes import reduce_classes, sample_confidence
from secateurs._evaluate.metrics.named import Columns
from secateurs._evaluate.pairing import Pairing
from secateurs._evaluate.quantities import (
    MOST_VECTORS,
    neighbours_kept,
    reduce_quantities,
    reduce_vectors,
    unit_vectors,
)
from secateurs._evaluate.scores import read_scores
from secateurs._evaluate.tasks import PairedOutputs, Task, infer_task

WORST_LISTED = 12
_LOOK_AHEAD_EXAMPLES, _LOOK_AHEAD_ENTRIES = 256, 2**22

Sides = tuple[Columns, Columns]


@dataclass(frozen=True)
class Measurements:
    task: Task
    original: Columns
    candidate: Columns
    index: np.ndarray  # of each row, in the user's data
    confidence: Sides | None  # a row for each prediction that calibration looks at
    worst: list[tuple[int, Call | None]]  # rows, the most harmed first, with their inputs

    @property
    def is_binary(self) -> bool:
        """Whether each example gets one answer, yes or no."""
        columns = self.original
        return "answer" in columns and "present" in columns and columns["present"].shape[1] == 2


def gather(
    pairing: Pairing,
    original: Predictor,
    batches: Iterable[Batch],
    task: Task | str | None,
    metric: str | None,
    seed: int = 0,
) -> Measurements:
    answers = map(pairing, batches)
    first = _look_ahead(answers)
    if not isinstance(task, Task):
        task = infer_task(first, original, task, metric)
    tally = _Tally(task, np.random.default_rng(seed))
    while first:
        tally.add(first.pop(0))
    for answered in answers:
        tally.add(answered)
        del answered  # or it would stay in memory beside the next
    return tally.evidence()


def _look_ahead(answers: Iterator[PairedOutputs]) -> list[PairedOutputs]:
    first, examples, entries = [], 0, 0
    for answered in answers:
        # A loader or a model may write its next batch over this one.
        first.append(trees.mapped(_detached, answered))
        examples, entries = examples + len(answered.original), entries + answered.original.numel()
        if examples >= _LOOK_AHEAD_EXAMPLES or entries >= _LOOK_AHEAD_ENTRIES:
            break
    if not first:
        raise SecateursError("There are no examples to compare the models on.")
    return first


def _detached(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.numel() < _LOOK_AHEAD_ENTRIES else tensor


@dataclass
class _Tally:
    task: Task
    random: np.random.Generator
    rows: int = 0
    sums: list[Sides] = field(default_factory=list)
    confidence: list[Sides] = field(default_factory=list)
    vectors: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    places: list[np.ndarray] = field(default_factory=list)
    worst: list[tuple[float, int, Call | None]] = field(default_factory=list)

    def add(self, answered: PairedOutputs) -> None:
        task, batch, size = self.task, answered.batch, len(answered.original)
        needs_labels = task.labelled and task.name != "language_modelling"
        if needs_labels and batch.labels is None:
            raise SecateursError("Some batches have labels and others have none.")
        if task.has_classes:
            scores = read_scores(task, answered)
            sides = reduce_classes(task, scores)
            if task.labelled and scores.logits[0].ndim == 3:
                self.confidence.append(sample_confidence(scores, self.random))
        elif task.name == "regression":
            sides = reduce_quantities(task, answered)
        else:
            old, new = unit_vectors(answered)
            sides = reduce_vectors(old, new)
            if (room := MOST_VECTORS - self.rows) > 0:
                self.vectors.append((old[:room].float(), new[:room].float()))
        self.sums.append(sides)
        if batch.index is not None and batch.size == size:
            self.places.append(batch.index.numpy().copy())
        harm = _harm(*sides)
        for row in np.argsort(-harm, kind="stable")[:WORST_LISTED].tolist():
            if harm[row] > (self.worst[-1][0] if len(self.worst) == WORST_LISTED else 0):
                inputs = batch.call.rows([row]) if batch.size == size else None
                entry = harm[row], self.rows + row, inputs
                self.worst = heapq.nlargest(WORST_LISTED, [*self.worst, entry], lambda e: e[0])
        self.rows += size

    def evidence(self) -> Measurements:
        original, candidate = _stacked(self.sums)
        if not original["count"].any():
            raise SecateursError(
                "No label counts: all are negative or NaN, which marks them as missing."
            )
        if self.vectors and self.rows > 1:
            old, new = map(torch.cat, zip(*self.vectors, strict=True))
            before, after = neighbours_kept(old, new, self.rows)
            original, candidate = original | before, candidate | after
        is_indexed = sum(map(len, self.places)) == self.rows
        return Measurements(
            self.task,
            original,
            candidate,
            np.concatenate(self.places) if is_indexed else np.arange(self.rows),
            _stacked(self.confidence) if self.confidence else None,
            [(row, inputs) for _, row, inputs in self.worst],
        )


def _harm(original: Columns, candidate: Columns) -> np.ndarray:
    """For each example. A single answer that turned wrong counts by its confidence."""
    if "answer" in candidate:
        return candidate["lost"] * candidate.get("confidence", 1)
    return (loss(candidate) - loss(original)) / original["count"].clip(1)


def loss(side: Columns) -> np.ndarray:
    """For each example, in whatever way the task counts mistakes."""
    if "absolute_error" in side:
        return side["absolute_error"]
    return side["count"] - side["right" if "right" in side else "cosine"]


def _stacked(batches: list[Sides]) -> Sides:
    def joined(parts: list[Any]) -> Any:
        return sparse.vstack(parts, "csr") if sparse.issparse(parts[0]) else np.concatenate(parts)

    # Where a model returns classes and no scores, their number is known only now.
    tables = [t for pair in batches for side in pair for t in side.values() if sparse.issparse(t)]
    width = max((table.shape[1] for table in tables), default=0)
    for table in tables:
        table.resize(table.shape[0], width)
    before, after = (
        {name: joined([each[name] for each in side]) for name in side[0]}
        for side in zip(*batches, strict=True)
    )
    return before, after
