"""Judging a traced model's candidates on the held-out examples: for the search, and the report."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import islice

from secateurs._api.job import Options
from secateurs._audit.batch_size import batch_size_notes
from secateurs._audit.comparison import function_figures
from secateurs._audit.costs.layers import layer_figures
from secateurs._audit.drop import Drop, as_drop, measure_drop, metric_name
from secateurs._audit.expected_drop import steadier_drop
from secateurs._audit.findings.quality import MAX_DROP, AuditOptions
from secateurs._audit.held_out import HeldOut
from secateurs._audit.outputs.measurements import measure_outputs
from secateurs._audit.outputs.pairing import Pairing
from secateurs._audit.own_inputs import Reread, own_outputs, with_rereading
from secateurs._audit.own_metric import (
    MOST_CALLS,
    MetricFunction,
    compare_by_function,
    function_name,
)
from secateurs._audit.task_metrics.reporting import compare_or_explain
from secateurs._data.batches import Batch
from secateurs._data.calls import Predictor
from secateurs._data.devices import torch_threads
from secateurs._data.overlap import OverlapCheck
from secateurs._data.spool import Spool
from secateurs._errors import SecateursError
from secateurs._inputs.rereading import for_candidate, rereader
from secateurs._methods.baseline import Baseline
from secateurs._methods.vocabulary.pieces import edited_tokenizer
from secateurs._report.figures import Figures, merged
from secateurs._runtimes.protocol import ModuleArtifact
from secateurs._search.budget import WholeFrontier
from secateurs._search.space import Candidate
from secateurs._store.memo import remembering

_SEED = MOST_CALLS  # It follows the report's seeds, so that a metric's episodes are other ones.
_CHECKED_BATCHES = 16  # on which a metric is tried before the work
_COMPARED = 32  # examples, between two batch sizes
_WITHOUT_TEXTS = (
    "The raw texts could not be read again, so the figures are for the original ids, where a "
    "dropped token is read as the longest kept one that it starts with. The saved tokenizer "
    "spells it out instead."
)


class TracedAudit:
    def __init__(self, baseline: Baseline, held_out: HeldOut, options: Options) -> None:
        self._baseline, self._held_out, self._options = baseline, held_out, options
        self._original, self._expected = baseline.artifact, baseline.original_outputs
        self._max_drop, self._divisible = options.budget.max_drop, baseline.calibration.divisible
        scoring = held_out.scoring
        self._deciding = scoring if scoring and scoring.decides else held_out.metric

    def require_measurable_drop(self) -> None:
        """Compare the original with itself, so that what would fail at the end fails now."""
        metric, outputs = self._deciding, self._expected
        if self._max_drop is None:
            if isinstance(metric, str):  # A metric that cannot apply is an error.
                pairing, first = (
                    Pairing(outputs, outputs),
                    islice(self._held_out.batches, _CHECKED_BATCHES),
                )
                metric_name(measure_outputs(pairing, first, None, metric), metric)
            return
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

    def drop(self, artifact: ModuleArtifact, kept_tokens: tuple[int, ...]) -> Drop:
        data = self._held_out.for_search
        if callable(self._deciding):
            models = [self._original.as_module, artifact.as_module]
            paired = compare_by_function(self._deciding, models, data, _SEED, self._max_drop)
            return as_drop(function_name(self._deciding), paired)
        original = candidate = self._expected
        if artifact is not self._original:
            candidate = self._on_own_inputs(remembering(artifact.predictor(self._divisible)))
        if reread := self._rereader(kept_tokens):
            data = Spool.of(with_rereading(each, reread) for each in data)
        counted = measure_drop(original, candidate, data, self._deciding, self._held_out.subgroups)
        steadier = steadier_drop(counted, original, candidate, data)
        return replace(steadier, worst_group=counted.worst_group) if steadier else counted

    def _rereader(self, kept_tokens: tuple[int, ...]) -> Reread | None:
        """After a cut of the vocabulary, the candidate reads with the tokenizer that is saved."""
        if not kept_tokens:
            return None
        tokenizer = edited_tokenizer(self._options.tokenizer, kept_tokens, renumbered=False)
        return rereader(self._held_out.data, for_candidate(self._held_out.data, tokenizer))

    def _on_own_inputs(self, predict: Predictor) -> Predictor:
        names = getattr(self._expected(self._original.call), "names", ())
        return partial(own_outputs, predict, names=names)

    def figures(self, candidate: Candidate, kept_tokens: tuple[int, ...]) -> Figures:
        """What cannot be judged leaves a note."""
        held_out, calibration, options = self._held_out, self._baseline.calibration, self._options
        metric, artifact = held_out.metric, candidate.artifact
        asked = AuditOptions(
            metric if isinstance(metric, str) else None,
            MAX_DROP if self._max_drop is None else self._max_drop,
            held_out.subgroups,
            shown=options.show_examples,
            on_a_part=True,
        )
        predictor = artifact.predictor(self._divisible)
        is_chosen_by_drop = options.budget.wants_fastest or isinstance(
            options.budget, WholeFrontier
        )
        outputs = self._on_own_inputs(remembering(predictor) if is_chosen_by_drop else predictor)
        own_inputs = partial(with_rereading, read=(reread := self._rereader(kept_tokens)))
        batches = options.progress.over(held_out.batches, "Comparing the result with the original")
        overlap = OverlapCheck(calibration.batches, self._divisible)
        if held_out.origin != "calibration":  # which has a note of its own
            batches = overlap.counted(batches)
        batches = map(own_inputs, batches)
        quality = compare_or_explain(held_out.scoring, self._expected, outputs, batches, asked)
        with torch_threads(artifact.target.threads):
            layers = layer_figures(self._original.model, artifact.model, self._original.call)
        notes = (*held_out.notes, *overlap.notes(), *self._batch_notes(artifact))
        notes += (_WITHOUT_TEXTS,) * bool(kept_tokens and (callable(metric) or not reread))
        facts = Figures(
            evaluated_on=held_out.origin,
            calibration_examples=calibration.count,
            layers=layers,
            notes=notes,
        )
        if callable(metric):
            return merged(facts, quality, self._by_function(metric, artifact, asked))
        if is_chosen_by_drop and candidate.config and quality.metric_name == "accuracy":
            again = Spool.of(map(own_inputs, held_out.batches)) if reread else held_out.batches
            return merged(facts, quality, self._expected_drop(outputs, again))
        return merged(facts, quality)

    def _by_function(
        self, metric: MetricFunction, artifact: ModuleArtifact, asked: AuditOptions
    ) -> Figures:
        models = [self._original.as_module, artifact.as_module]
        try:
            return function_figures(
                metric, models, self._held_out.for_metric, asked, self._max_drop
            )
        except SecateursError as error:
            if self._max_drop is not None:
                raise SecateursError(f"max_drop cannot be measured. {error}") from error
            return Figures(notes=(f"The verdict does not rest on your metric. {error}",))

    def _expected_drop(self, candidate: Predictor, batches: Iterable[Batch]) -> Figures:
        counted = measure_drop(self._expected, candidate, batches, "accuracy")
        if not (found := steadier_drop(counted, self._expected, candidate, batches)):
            return Figures()
        margin = 1.96 * (found.standard_error or 0)
        interval = (
            max(found.drop - margin, 0),
            min(found.drop + margin, max(found.original, found.drop)),
        )
        return Figures(expected_drop=found.drop, expected_drop_interval=interval)

    def _batch_notes(self, artifact: ModuleArtifact) -> list[str]:
        """Say so if the artifact, which was judged at the timed batch size, is worse in batches."""
        is_larger = self._baseline.calibration.batches[0].size > artifact.call.size
        if not (artifact.int8_layers and self._divisible and is_larger):
            return []
        losses = (self._baseline.loss(artifact.predictor(x), _COMPARED) for x in (True, False))
        return batch_size_notes(artifact.call.size, *losses)
