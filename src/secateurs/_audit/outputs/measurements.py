"""One pass over the data, which keeps a few numbers for each example and no outputs."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from secateurs._audit.metrics.named import METRICS, POSITIVE_F1, Columns, Metric
from secateurs._audit.metrics.paired import Paired
from secateurs._audit.outputs.alignment import OutputPair
from secateurs._audit.outputs.channel_runs import MOST_CHANNELS, find_runs
from secateurs._audit.outputs.classes import (
    has_lost_rare_classes,
    reduce_classes,
    sample_confidence,
)
from secateurs._audit.outputs.logits import read_logits
from secateurs._audit.outputs.output_error import OutputErrors, PartError, describe_output
from secateurs._audit.outputs.pairing import Pairing
from secateurs._audit.outputs.quantities import (
    MOST_VECTORS,
    neighbours_kept,
    reduce_quantities,
    reduce_vectors,
    unit_vectors,
)
from secateurs._audit.outputs.tasks import PairedOutputs, Task, infer_task
from secateurs._data import trees
from secateurs._data.batches import Batch
from secateurs._data.calls import Call
from secateurs._errors import SecateursError, option

WORST_LISTED = 12
_LOOK_AHEAD_EXAMPLES, _LOOK_AHEAD_ENTRIES = 256, 2**22

Sides = tuple[Columns, Columns]  # the original's, then the candidate's


class UndefinedMetricError(SecateursError):
    """The data is valid, but the metric has no value for the original model on it."""


@dataclass(frozen=True)
class Measurements:
    """What was measured of both models, as columns with a row for each example."""

    task: Task
    pairing: Pairing  # which ran the models, and holds the totals that need no task
    original: Columns
    candidate: Columns
    index: np.ndarray  # of each row, in the user's data
    confidence: Sides | None  # a row for each prediction that the calibration error is taken from
    worst: list[tuple[int, Call | None]]  # rows, the most harmed first, with their inputs
    classes: int = 0  # that each prediction chooses among, where the outputs are scores
    ignored_labels: int = 0  # negative, NaN or void, and not under padding
    has_unused_labels: bool = False  # the data has labels, and the task is unknown
    destroyed: tuple[PartError, ...] = ()  # parts of the outputs, which rule out a pass
    is_constant: bool = False  # the candidate always predicts one class, which rules it out too
    unseen_error: float = 0.0  # squared and relative, if the classes may really be quantities

    @property
    def is_binary(self) -> bool:
        """Whether each example gets one answer, yes or no."""
        columns = self.original
        return "answer" in columns and "present" in columns and columns["present"].shape[1] == 2

    @property
    def broken_outputs(self) -> tuple[str, ...]:
        """The outputs, in words, for which the candidate fails whatever its metric."""
        names = [describe_output(name) for name in sorted(self.pairing.nan_outputs)]
        names += [part.description for part in self.destroyed]
        if self.is_constant:
            names.append("the main output")
        return tuple(dict.fromkeys(names))

    def metric(self, name: str) -> Metric:
        """The metric of this name. A binary classifier's F1 is that of class 1."""
        return POSITIVE_F1 if name == "f1" and self.is_binary else METRICS[name]

    def compare(self, name: str) -> Paired:
        return self.metric(name).compare(self.original, self.candidate).within_range(name)


def measure_outputs(
    pairing: Pairing,
    batches: Iterable[Batch],
    task: Task | str | None = None,
    metric: str | None = None,
    seed: int = 0,
) -> Measurements:
    """Run both models on every batch. The task is inferred from the first few, if not given."""
    remaining = map(pairing, batches)
    first = look_ahead(remaining)
    if not isinstance(task, Task):
        task = infer_task(first, pairing.predictors[0], task, metric)
    accumulator = _Accumulator(task, first, np.random.default_rng(seed))
    while first:
        accumulator.add(first.pop(0))
    for outputs in remaining:
        accumulator.add(outputs)
        del outputs  # or it would stay in memory beside the next
    return accumulator.finish(pairing)


def look_ahead(remaining: Iterator[PairedOutputs]) -> list[PairedOutputs]:
    """Take as many batches as `infer_task` needs to see."""
    first, examples, entries = [], 0, 0
    for outputs in remaining:
        # A loader or a model may write its next batch over this one.
        first.append(trees.mapped(_copy_if_small, outputs))
        examples += outputs.batch.size if outputs.is_ragged else len(outputs.original)
        entries += sum(pair.original.numel() for pair in outputs.pairs)
        if examples >= _LOOK_AHEAD_EXAMPLES or entries >= _LOOK_AHEAD_ENTRIES:
            break
    if not first:
        raise SecateursError("There are no examples to compare the models on.")
    return first


def _copy_if_small(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.numel() < _LOOK_AHEAD_ENTRIES else tensor


class _Accumulator:
    """Reduces batches of outputs to columns, and joins them into `Measurements`."""

    def __init__(
        self, task: Task, first: Sequence[PairedOutputs], random: np.random.Generator
    ) -> None:
        self.task, self.random, self.main = task, random, first[0].name
        self.rows = self.classes = self.ignored_labels = 0
        self.has_labels, self.has_minus_one = first[0].batch.labels is not None, False
        self.sums: list[Sides] = []
        self.confidence: list[Sides] = []
        self.vectors: list[tuple[Tensor, Tensor]] = []
        self.places: list[np.ndarray] = []
        self.worst: list[tuple[float, int, Call | None]] = []
        # Labels or a vocabulary prove that the main output is scores, of which only the order and
        # the gaps matter. Embeddings are judged by direction. Any other may hold more than that.
        is_unproven = not task.labelled and first[0].original.shape[-1] <= MOST_CHANNELS
        self.tracks_main = is_unproven if task.has_classes else task.name != "embeddings"
        self.errors = OutputErrors([pair for each in first for pair in self._tracked(each)])
        self.level_matters = task.has_classes and self.tracks_main and _level_matters(task, first)

    def _tracked(self, outputs: PairedOutputs) -> list[OutputPair]:
        return [pair for pair in outputs.pairs if self.tracks_main or pair.name != outputs.name]

    def add(self, outputs: PairedOutputs) -> None:
        batch = outputs.batch
        errors = self.errors.add(self._tracked(outputs), batch.call)
        if self.task.name == "unknown":
            shared = {"count": np.ones(batch.size), "relative_error": np.zeros(batch.size)}
            sides = shared, shared | {"relative_error": errors}
        else:
            sides = self._reduce(outputs)
        self.sums.append(sides)
        size = len(sides[0]["count"])
        if batch.index is not None and batch.size == size:
            self.places.append(batch.index.numpy().copy())
        harm = _harm(*sides)
        for row in np.argsort(-harm, kind="stable")[:WORST_LISTED].tolist():
            if harm[row] > (self.worst[-1][0] if len(self.worst) == WORST_LISTED else 0):
                inputs = batch.call.rows([row]) if batch.size == size else None
                entry = harm[row], self.rows + row, inputs
                self.worst = heapq.nlargest(WORST_LISTED, [*self.worst, entry], lambda e: e[0])
        self.rows += size

    def _reduce(self, outputs: PairedOutputs) -> Sides:
        task, labels = self.task, outputs.batch.labels
        if outputs.is_ragged or not outputs.original.numel():
            raise SecateursError(
                f"The two models' outputs cannot be paired for {option('task', task.name)}, "
                "because they are lists whose lengths vary. Pass "
                f"{option('metric', 'output_error')}, or a function of your own."
            )
        if task.labelled and task.name != "language_modelling" and labels is None:
            raise SecateursError("Some batches have labels and others have none.")
        if task.has_classes:
            scores = read_logits(task, outputs)
            self.ignored_labels += scores.ignored
            self.has_minus_one |= labels is not None and bool((labels.double() == -1).any())
            if scores.logits[0].ndim == 3:
                self.classes = scores.logits[0].shape[2]
                if task.labelled:
                    self.confidence.append(sample_confidence(scores, self.random))
            return reduce_classes(task, scores)
        if task.name == "regression":
            sides = reduce_quantities(task, outputs)
            if task.labelled:
                self.ignored_labels += outputs.original.numel() - int(sides[0]["count"].sum())
            return sides
        old = unit_vectors(outputs.original.double(), outputs.batch.call)
        new = unit_vectors(outputs.candidate.double(), outputs.batch.call)
        if (room := MOST_VECTORS - self.rows) > 0:
            self.vectors.append((old[:room].float(), new[:room].float()))
        return reduce_vectors(old, new)

    def finish(self, pairing: Pairing) -> Measurements:
        original, candidate = _stacked(self.sums)
        self._check_labels(original)
        if self.task.name == "unknown":
            before, after = self.errors.columns()
            if not before["part_sizes"].any():
                raise UndefinedMetricError(
                    "The original's outputs are empty or zero for every example, so there is "
                    "nothing to compare with. Check the preprocessing of the data."
                )
            original, candidate = original | before, candidate | after
        if self.vectors and self.rows > 1:
            old, new = map(torch.cat, zip(*self.vectors, strict=True))
            before, after = neighbours_kept(old, new, self.rows)
            original, candidate = original | before, candidate | after
        unseen_error, task = 0.0, self.task
        if task.is_guess and self.classes and self.tracks_main and "predicted" in original:
            unseen_error = self.errors.unseen_by_agreement(self.main, original["predicted"].sum(0))
        is_indexed = sum(map(len, self.places)) == self.rows
        return Measurements(
            self.task,
            pairing,
            original,
            candidate,
            np.concatenate(self.places) if is_indexed else np.arange(self.rows),
            _stacked(self.confidence) if self.confidence else None,
            [(row, inputs) for _, row, inputs in self.worst],
            self.classes,
            self.ignored_labels,
            self.has_labels and self.task.name == "unknown",
            tuple(part for part in self.errors.parts() if self._is_destroyed(part, original)),
            has_lost_rare_classes(self.task, original, candidate),
            unseen_error,
        )

    def _check_labels(self, columns: Columns) -> None:
        if not columns["count"].any():
            raise SecateursError(
                "No label counts: all are negative or NaN, which marks them as missing."
            )
        # Sorted labels can show just one of the two values to the inference of the task.
        if self.has_minus_one and self.task.coding is None and "present" in columns:
            zeros = columns["count"].sum() - columns["present"].sum(0)[-1]
            if not zeros and (self.classes == 2 or columns["present"].shape[1] == 2):
                raise SecateursError(
                    "The labels are -1 and +1 only, and -1 marks a missing label. Write the two "
                    "classes as 0 and 1, or mark missing labels with -100."
                )

    def _is_destroyed(self, part: PartError, original: Columns) -> bool:
        """Whether the part is destroyed in a way that the task's own metric may not show."""
        if self.task.name == "unknown" or part.output != self.main:
            return part.is_destroyed
        if self.task.name == "regression":
            return part.is_run and part.is_destroyed
        # Agreement sees nothing where the same channel is always the largest.
        is_blind = "predicted" in original and np.count_nonzero(original["predicted"].sum(0)) == 1
        is_comparable = self.task.probabilities[0] == self.task.probabilities[1]
        return is_comparable and (self.level_matters or is_blind) and part.has_lost_its_level


def _level_matters(task: Task, first: Sequence[PairedOutputs]) -> bool:
    """Whether the logits may really be scores that users compare with a threshold."""
    outputs = [each.original for each in first]
    if task.probabilities[0] or not outputs[0].is_floating_point():
        return False
    return find_runs(outputs).mixes_scores or all(((t >= 0) & (t <= 1)).all() for t in outputs)


def _harm(original: Columns, candidate: Columns) -> np.ndarray:
    """How much worse each example got. A single answer that turned wrong counts by confidence."""
    if "answer" in candidate:
        return candidate["lost"] * candidate.get("confidence", 1)
    return (loss(candidate) - loss(original)) / original["count"].clip(1)


def loss(side: Columns) -> np.ndarray:
    """One model's error on each example, in whatever way the task counts errors."""
    for name in ("absolute_error", "relative_error"):
        if name in side:
            return side[name]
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
