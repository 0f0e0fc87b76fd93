"""How far a candidate is from the original, on examples that the report does not use."""

from dataclasses import replace
from weakref import WeakKeyDictionary

from secateurs._audit.drop import Drop, as_drop, measure_drop
from secateurs._audit.expected_drop import steadier_drop
from secateurs._audit.held_out import HeldOut
from secateurs._audit.own_metric import (
    MOST_CALLS,
    compare_by_function,
    function_name,
)
from secateurs._errors import SecateursError
from secateurs._methods.baseline import Baseline
from secateurs._runtimes.protocol import Artifact
from secateurs._store.memo import remembering

_SEED = MOST_CALLS  # It follows the report's seeds, so that a metric's episodes are other ones.


class Validation:
    def __init__(self, baseline: Baseline, held_out: HeldOut, max_drop: float | None) -> None:
        self._baseline, self._held_out, self._max_drop = baseline, held_out, max_drop
        self._original, self.original_outputs = baseline.artifact, baseline.original_outputs
        scoring = held_out.scoring
        self._metric = scoring if scoring and scoring.decides else held_out.metric
        self._divisible = baseline.calibration.divisible
        self._divergences: WeakKeyDictionary[Artifact, dict[bool, float]] = WeakKeyDictionary()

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
        known, in_parts = self._divergences.setdefault(artifact, {}), self._divisible and as_timed
        if in_parts not in known:
            known[in_parts] = self._baseline.divergence(artifact.predictor(in_parts))
        return known[in_parts]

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
        counted = measure_drop(original, candidate, data, self._metric, self._held_out.subgroups)
        steadier = steadier_drop(counted, original, candidate, data)
        return replace(steadier, worst_group=counted.worst_group) if steadier else counted
