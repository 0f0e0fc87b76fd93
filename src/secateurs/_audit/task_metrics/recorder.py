"""Collecting a task metric's predictions while the two models are compared in the usual way."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from secateurs._audit.outputs.alignment import named_outputs
from secateurs._audit.outputs.measurements import Measurements, measure_outputs
from secateurs._audit.outputs.output_error import PartError
from secateurs._audit.outputs.pairing import POOLED, Pairing
from secateurs._audit.task_metrics.choice import TaskScoring
from secateurs._audit.task_metrics.interface import BatchOutputs, Prediction, TaskScore
from secateurs._data.batches import Batch
from secateurs._data.calls import Call, Predictor
from secateurs._errors import SecateursError, summarise

_READ_ALL_OUTPUTS = "detection", "question_answering"


class TaskRecorder:
    """Runs both models on each batch that passes, and keeps what the metric needs of it.

    `predictors` hand the same outputs to the usual comparison, so no batch runs twice.
    """

    def __init__(self, scoring: TaskScoring, original: Predictor, candidate: Predictor) -> None:
        self.scoring, self._models = scoring, (original, candidate)
        self.predictors: tuple[Predictor, ...] = tuple(partial(self._outputs, n) for n in (0, 1))
        self.predictions: list[Prediction] = []
        self.is_broken = False  # the candidate returned NaN or infinity where the original did not
        self.hid_labels = False  # from the usual comparison
        self._latest: tuple[Call, list[list[Tensor]]] | None = None
        self._main = ""  # the name of the output that the metric reads
        self._error: SecateursError | None = None
        try:
            scoring.require()
        except SecateursError as error:
            self._error = error

    @property
    def is_labelled(self) -> bool:
        return any(each.label is not None for each in self.predictions)

    @property
    def examples(self) -> int:
        """How many examples the user's data has at least."""
        return max((each.index for each in self.predictions), default=-1) + 1

    def passing(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yield the batches, without labels that only the task metric can read."""
        for batch in batches:
            if self._error is None:
                try:
                    with _explained(self.scoring):
                        self._record(batch)
                except SecateursError as error:
                    self._error = error
            if self._error is not None and self.scoring.decides:
                return
            self.hid_labels |= (hides := batch.labels is not None and self._hides(batch.labels))
            yield replace(batch, labels=None) if hides else batch
        self._latest = None

    def require_readable(self) -> None:
        """Raise the reason why a batch could not be read, if there is one."""
        if self._error is not None:
            raise self._error

    def score(self) -> TaskScore:
        """Score all that has passed, or raise the reason why it could not be read."""
        self.require_readable()
        if not self.predictions:
            raise SecateursError("There are no examples to compare the models on.")
        if len({each.label is None for each in self.predictions}) > 1:
            raise SecateursError("Some batches have labels and others have none.")
        if not self.scoring.on_a_part:
            self.scoring.require_queries_for(self.examples)
        in_order = sorted(self.predictions, key=lambda each: each.index)
        with _explained(self.scoring):
            score = self.scoring.definition.score(in_order, self.scoring.context)
        return replace(score, at_chance=score.at_chance and self.is_labelled)

    def destroyed(self, measurements: Measurements | None) -> list[PartError]:
        """The destroyed outputs that the metric does not read. It judges the others."""
        if measurements is None or self.scoring.definition.task in _READ_ALL_OUTPUTS:
            return []
        return [part for part in measurements.destroyed if part.output != self._main]

    def rules_out(self, batches: Iterable[Batch]) -> bool:
        """Record the batches, and return whether the candidate fails whatever its metric."""
        passing, measurements = self.passing(batches), None
        with suppress(SecateursError):
            measurements = measure_outputs(Pairing(*self.predictors), passing)
        deque(passing, 0)
        return self.is_broken or bool(self.destroyed(measurements))

    def _record(self, batch: Batch) -> None:
        before, after = outputs = [run(batch.call) for run in self._models]
        self._latest = batch.call, outputs
        self.is_broken |= _are_finite(before) and not _are_finite(after)
        old, new = readable_outputs(before), readable_outputs(after, like=before)
        if not (old and new):
            raise SecateursError("The models must return tensors with a row for each example.")
        self._main = next(name for name in ("logits", POOLED, *old) if name in old)
        both = BatchOutputs(batch, old, new, self._models)
        found = self.scoring.definition.read(both, self.scoring.context)
        places: Iterable[int] = range(len(self.predictions), len(self.predictions) + len(found))
        if batch.index is not None and len(batch.index) == len(found):
            places = batch.index.tolist()
        self.predictions += [replace(p, index=n) for p, n in zip(found, places, strict=True)]

    def _hides(self, labels: Tensor) -> bool:
        definition = self.scoring.definition
        if self.scoring.decides:
            return not definition.shares_labels
        are_texts = definition.name == "wer" and labels.dtype == torch.uint8
        return are_texts or definition.name == "map"

    def _outputs(self, side: int, call: Call) -> list[Tensor]:
        if self._latest is not None and self._latest[0] is call:
            return self._latest[1][side]
        return self._models[side](call)


@contextmanager
def _explained(scoring: TaskScoring) -> Iterator[None]:
    """Turn the failure of a library or a tokenizer on odd outputs into an error that names it."""
    try:
        yield
    except SecateursError:
        raise
    except Exception as error:
        raise SecateursError(
            f"{scoring.definition.name} could not be computed from these outputs and labels "
            f"({summarise(error)})."
        ) from error


def readable_outputs(outputs: list[Tensor], like: list[Tensor] | None = None) -> dict[str, Tensor]:
    """Outputs by name, without scalars or NaN. A file that lost the names takes those of `like`."""
    named, wanted = named_outputs(outputs), named_outputs(like or [])
    if len(wanted) == len(named) and wanted.keys() != named.keys() and POOLED not in named:
        named = dict(zip(wanted, named.values(), strict=True))
    return {name: each.nan_to_num(0, 0) for name, each in named.items() if each.ndim}


def _are_finite(outputs: list[Tensor]) -> bool:
    # Minus infinity is an ordinary logit for a class that is masked.
    return all(bool((each < torch.inf).all()) for each in outputs if each.is_floating_point())
