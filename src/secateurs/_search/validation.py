"""How far a candidate is from the original, on examples that the report does not use."""

from functools import partial

from torch import Tensor

from secateurs._calibrate.calibration import Calibration
from secateurs._calibrate.divergence import divergence
from secateurs._data import trees
from secateurs._data.calls import Call, Predictor, checked_outputs
from secateurs._data.models import throwaway
from secateurs._data.spool import MEMORY_BYTES
from secateurs._errors import SecateursError
from secateurs._evaluate.drop import Drop, as_drop, measure_drop
from secateurs._evaluate.expected_drop import steadier_drop
from secateurs._evaluate.held_out import HeldOut
from secateurs._evaluate.own_metric import (
    MOST_CALLS,
    compare_by_function,
    function_name,
)
from secateurs._runtimes.protocol import Artifact
from secateurs._store.fingerprint import fingerprint

_SEED = MOST_CALLS  # It follows the report's seeds, so that a metric's episodes are other ones.


class Validation:
    def __init__(
        self,
        original: Artifact,
        calibration: Calibration,
        held_out: HeldOut,
        max_drop: float | None,
    ) -> None:
        self._original, self._held_out, self._max_drop = original, held_out, max_drop
        scoring = held_out.scoring
        self._metric = scoring if scoring and scoring.decides else held_out.metric
        self._batches = calibration.validation or calibration.batches
        self._divisible = calibration.divisible
        reference = throwaway(original.model)
        self.original_outputs = remembering(partial(checked_outputs, model=reference))

    def require_measurable_drop(self) -> None:
        """Compare the original with itself, so that what would fail at the end fails now."""
        if self._max_drop is None:
            return
        metric, outputs = self._metric, self.original_outputs
        try:
            if callable(metric):
                models = [self._original.as_module] * 2
                compare_by_function(metric, models, self._held_out.for_metric, 0)
            elif (drop := measure_drop(outputs, outputs, self._held_out.batches, metric)).at_chance:
                raise SecateursError(
                    f"The original's {drop.name} is {drop.original:.3g}, which is no better than "
                    "guessing. Check the labels and the preprocessing, or leave the labels out."
                )
        except SecateursError as error:
            raise SecateursError(f"max_drop cannot be measured. {error}") from error

    def divergence(self, artifact: Artifact, as_timed: bool = True) -> float:
        """Return the mean over the examples, run at the timed batch size or else in batches."""
        predict, total, count = artifact.predictor(self._divisible and as_timed), 0.0, 0
        for call in (batch.call for batch in self._batches):
            total += divergence(self.original_outputs(call), predict(call), call)
            count += call.size
        return total / count

    def drop(self, artifact: Artifact) -> Drop:
        """Return the drop in the metric, on the held-out examples that steer the search."""
        data = self._held_out.for_search
        if callable(self._metric):
            models = [self._original.as_module, artifact.as_module]
            paired = compare_by_function(self._metric, models, data, _SEED, self._max_drop)
            return as_drop(function_name(self._metric), paired)
        original = candidate = self.original_outputs
        if artifact is not self._original:
            candidate = remembering(artifact.predictor(self._divisible))
        counted = measure_drop(original, candidate, data, self._metric)
        return steadier_drop(counted, original, candidate, data) or counted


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
