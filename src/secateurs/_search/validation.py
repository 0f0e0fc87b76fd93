"""How far a candidate is from the original, on examples that the report does not use."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import Tensor

from secateurs._calibrate.calibration import Calibration
from secateurs._calibrate.divergence import divergence
from secateurs._data import trees
from secateurs._data.batches import Batch
from secateurs._data.calls import Call, Predictor, checked_outputs
from secateurs._data.models import throwaway
from secateurs._data.spool import MEMORY_BYTES
from secateurs._evaluate.drop import Drop, as_drop, measure_drop
from secateurs._evaluate.expected_drop import steadier_drop
from secateurs._evaluate.own_metric import (
    MOST_CALLS,
    MetricFunction,
    compare_by_function,
    function_name,
)
from secateurs._evaluate.task_metrics.choice import TaskScoring
from secateurs._runtimes.protocol import Artifact
from secateurs._store.fingerprint import fingerprint

_SEED = MOST_CALLS  # It follows the report's seeds, so that a metric's episodes are other ones.


class Validation:
    def __init__(
        self,
        original: Artifact,
        calibration: Calibration,
        metric: str | MetricFunction | TaskScoring | None,
        data: Iterable[Batch] | Any,
        max_drop: float | None,
    ) -> None:
        """`data` gives the drop. It is batches, or for a metric function the user's own data."""
        self._original, self._metric, self._data, self._max_drop = original, metric, data, max_drop
        self._batches = calibration.validation or calibration.batches
        self._divisible = calibration.divisible
        self.original_outputs = remembering(
            partial(checked_outputs, model=throwaway(original.model))
        )

    def divergence(self, artifact: Artifact, as_timed: bool = True) -> float:
        """Return the mean over the examples, run at the timed batch size or else in batches."""
        predict, total, count = artifact.predictor(self._divisible and as_timed), 0.0, 0
        for call in (batch.call for batch in self._batches):
            total += divergence(self.original_outputs(call), predict(call), call)
            count += call.size
        return total / count

    def drop(self, artifact: Artifact) -> Drop:
        if callable(self._metric):
            models = [self._original.as_module, artifact.as_module]
            paired = compare_by_function(self._metric, models, self._data, _SEED, self._max_drop)
            return as_drop(function_name(self._metric), paired)
        original = candidate = self.original_outputs
        if artifact is not self._original:
            candidate = remembering(artifact.predictor(self._divisible))
        counted = measure_drop(original, candidate, self._data, self._metric)
        return steadier_drop(counted, original, candidate, self._data) or counted


def remembering(predict: Predictor) -> Predictor:
    """Keep a model's outputs while there is room, since they are needed several times."""
    known: dict[str, list[Tensor]] = {}
    room = MEMORY_BYTES

    def outputs(call: Call) -> list[Tensor]:
        nonlocal room
        if (key := fingerprint([*trees.tensors(call), call.outline()])) in known:
            return known[key]
        found = predict(call)
        if (room := room - sum(each.nbytes for each in found)) >= 0:
            known[key] = found
        return found

    return outputs
