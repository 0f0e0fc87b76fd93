"""The last stage of `shrink`: auditing the best candidate, and making the result of it."""

import math
import warnings
from dataclasses import dataclass, replace

from secateurs._audit.batch_size import batch_size_notes
from secateurs._audit.comparison import function_figures
from secateurs._audit.costs.layers import layer_figures
from secateurs._audit.costs.timed import BUSY, timing_figures
from secateurs._audit.drop import measure_drop
from secateurs._audit.expected_drop import steadier_drop
from secateurs._audit.findings.quality import MAX_DROP, AuditOptions
from secateurs._audit.held_out import HeldOut
from secateurs._audit.own_metric import MetricFunction
from secateurs._audit.task_metrics.reporting import compare_or_explain
from secateurs._costs.budget import MACS, PARAMS, Budget
from secateurs._data.calls import Predictor
from secateurs._data.overlap import OverlapCheck
from secateurs._errors import BudgetError, SecateursError, option, worded
from secateurs._methods.edit import STALE_CONFIG
from secateurs._methods.vocabulary.finishing import Finished, advice_on_size, with_vocabulary
from secateurs._report.figures import Compression, Figures, FrontierPoint, ModelFigures, merged
from secateurs._report.report import Report
from secateurs._report.worst_group import ENOUGH_TO_COUNT, worst_group
from secateurs._runtimes.protocol import INT4
from secateurs._runtimes.target import torch_threads
from secateurs._search.evaluator import Candidate, Evaluator
from secateurs._search.search import SearchResult
from secateurs._store.memo import remembering
from secateurs._store.result import Result


@dataclass(frozen=True)
class Reporter:
    evaluator: Evaluator
    held_out: HeldOut
    suggests_auto: bool

    def result(self, found: SearchResult, notes: list[str]) -> Result:
        """Return the best candidate that the report's examples confirm, or raise `BudgetError`."""
        budget, notes = self.evaluator.budget, [*notes, *found.notes]
        for candidate in found.ranked:
            figures = merged(self._costs(candidate), self._quality(candidate))
            misses = self.evaluator.misses(candidate) | budget.misses(max_drop=_drop(figures))
            if not misses or candidate is found.ranked[-1]:
                break
            notes.append(
                f"A candidate at {candidate.timing.speedup:.2f}x passed the search, but had a "
                f"drop of {misses['max_drop']:.3g} on the report's examples. So those took part "
                "in the choice."
            )
        if budget.wants_fastest:
            figures = merged(figures, self._frontier(found.measured, candidate, figures))
        if self.suggests_auto and (misses or figures.verdict != "pass"):
            notes.append(
                "No methods were named, so only pruning was used. Try "
                f"{option('methods', 'auto')}, which also weighs quantization, resolution, tokens "
                "and low rank, and often loses far less."
            )
        notes += _group_notes(figures, budget)
        asked = Figures(budget=budget.given, budget_met=not misses, notes=(*notes,))
        result = self._as_result(candidate, merged(figures, asked))
        if misses:
            is_too_large = "size_mb" in misses and "vocabulary" not in candidate.edit.methods
            advice = advice_on_size(self.evaluator.baseline.analysis) if is_too_large else ""
            raise BudgetError(explanation(budget, misses) + advice, result)
        if candidate.edit.stale_config:
            warnings.warn(STALE_CONFIG, stacklevel=6)
        return result

    def point(self, candidate: Candidate, notes: list[str]) -> Result:
        """Audit a candidate that has no budget to meet."""
        parts = self._costs(candidate), self._quality(candidate), Figures(notes=(*notes,))
        return self._as_result(candidate, merged(*parts))

    def _as_result(self, candidate: Candidate, figures: Figures) -> Result:
        repaired, baseline = candidate.repaired, self.evaluator.baseline
        model, plan = (repaired.model, repaired.plan) if repaired else candidate.edit.applied()
        made = Finished(model, plan, candidate.artifact, baseline.tokenizer)
        made = with_vocabulary(made, baseline, candidate.edit, self.held_out.batches)
        report, artifact = Report(merged(figures, Figures(notes=made.notes))), made.artifact
        return Result(
            made.model, made.plan, report, artifact.call, artifact.exported, made.tokenizer
        )

    def _costs(self, candidate: Candidate) -> Figures:
        evaluator, edit, artifact = self.evaluator, candidate.edit, candidate.artifact
        original, runtime = evaluator.baseline.artifact, evaluator.baseline.runtime
        counts = evaluator.original_counts, evaluator.counts(artifact.model)
        before, after = (
            ModelFigures(macs=own[MACS], params=own[PARAMS], size_mb=each.size / 1e6)
            for each, own in zip((original, artifact), counts, strict=True)
        )
        compression = Compression(
            tuple(edit.methods), edit.ranks or None, changes=edit.changes or None
        )
        if used := edit.quantization:
            compression = replace(
                compression,
                quantization=used.precision,
                float_layers=tuple(sorted(used.float_layers)),
                weight_bits=None if used.precision == INT4 else used.weight_bits,
            )
        with torch_threads(runtime.target.threads):
            layers = layer_figures(original.model, artifact.model, original.call)
        notes = [*candidate.notes, *artifact.notes, *[STALE_CONFIG] * edit.stale_config]
        if evaluator.budget.is_within_noise(candidate.timing.candidate):
            notes.append(
                "The budget lies inside the interval of the timing, so noise prevents a firm "
                "verdict. Time the result again with secateurs.measure when the machine is idle."
            )
        notes += [BUSY] * candidate.timing.was_busy
        return merged(
            Figures(original=before, candidate=after, compression=compression, layers=layers),
            timing_figures(candidate.timing, runtime, original.call),
            candidate.repaired.figures if candidate.repaired else Figures(),
            Figures(notes=tuple(notes)),
        )

    def _quality(self, candidate: Candidate) -> Figures:
        """Audit the artifact on the report's examples. What cannot be judged leaves a note."""
        evaluator, held_out, metric = self.evaluator, self.held_out, self.held_out.metric
        budget, calibration = evaluator.budget, evaluator.baseline.calibration
        limit = MAX_DROP if budget.max_drop is None else budget.max_drop
        asked = AuditOptions(
            metric if isinstance(metric, str) else None, limit, held_out.subgroups, on_a_part=True
        )
        original = evaluator.validation.original_outputs
        predictor = candidate.artifact.predictor(calibration.divisible)
        is_chosen_by_drop = budget.wants_fastest or not budget.given
        outputs = remembering(predictor) if is_chosen_by_drop else predictor
        batches = evaluator.progress.over(
            held_out.batches, "Comparing the result with the original"
        )
        overlap = OverlapCheck(calibration.batches, calibration.divisible)
        if held_out.origin != "calibration":  # which has a note of its own
            batches = overlap.counted(batches)
        quality = compare_or_explain(held_out.scoring, original, outputs, batches, asked)
        notes = (*held_out.notes, *overlap.notes(), *predictor.notes, *self._batch_notes(candidate))
        parts = [Figures(evaluated_on=held_out.origin, calibration_examples=calibration.count)]
        parts += Figures(notes=notes), quality
        if callable(metric):
            parts.append(self._by_function(metric, candidate, asked))
        elif is_chosen_by_drop and candidate.edit.methods and quality.metric_name == "accuracy":
            parts.append(self._expected_drop(original, outputs))
        return merged(*parts)

    def _by_function(
        self, metric: MetricFunction, candidate: Candidate, asked: AuditOptions
    ) -> Figures:
        models = [self.evaluator.baseline.artifact.as_module, candidate.artifact.as_module]
        max_drop = self.evaluator.budget.max_drop
        try:
            return function_figures(metric, models, self.held_out.for_metric, asked, max_drop)
        except SecateursError as error:
            if max_drop is not None:
                raise SecateursError(f"max_drop cannot be measured. {error}") from error
            return Figures(notes=(f"The verdict does not rest on your metric. {error}",))

    def _expected_drop(self, original: Predictor, candidate: Predictor) -> Figures:
        counted = measure_drop(original, candidate, self.held_out.batches, "accuracy")
        if not (found := steadier_drop(counted, original, candidate, self.held_out.batches)):
            return Figures()
        margin = 1.96 * (found.standard_error or 0)
        interval = max(found.drop - margin, 0), found.drop + margin
        return Figures(expected_drop=found.drop, expected_drop_interval=interval)

    def _batch_notes(self, candidate: Candidate) -> list[str]:
        """Say so if the artifact, which was judged at the timed batch size, is worse in batches."""
        if not candidate.artifact.int8_layers:
            return []
        artifact, measure = candidate.artifact, self.evaluator.validation.divergence
        return batch_size_notes(
            artifact.call.size, measure(artifact), measure(artifact, as_timed=False)
        )

    def _frontier(self, measured: list[Candidate], chosen: Candidate, figures: Figures) -> Figures:
        ordered = sorted(measured, key=lambda each: -each.timing.speedup)
        drops = {each: each.drop for each in ordered if each.drop}
        points = [
            FrontierPoint(
                speedup=each.timing.speedup,
                size_mb=each.artifact.size / 1e6,
                metric=drop.candidate,
                drop=drop.drop,
                worst_group_drop=drop.worst_group,
                output_error=each.divergence**0.5,
                methods=tuple(each.edit.methods),
                chosen=each is chosen,
            )
            for each, drop in drops.items()
        ]
        max_drop, notes = self.evaluator.budget.max_drop or 0, []
        closest = min(drops.values(), key=lambda each: abs(each.drop - max_drop))
        if closest.standard_error is None:
            notes.append(
                "The metric gives one number, so the search could not tell noise from harm."
            )
        elif 1.96 * closest.standard_error > max_drop or closest.examples * max_drop < 3:
            notes.append(
                f"The search had {closest.examples:,} examples, too few to tell a drop of "
                f"{max_drop:g} from none. With more held-out data, it could be surer."
            )
        if callable(self.held_out.metric) and figures.drop == drops[chosen].drop != 0:
            notes.append(
                "The metric gave the search and the report the very same drop, so it seems to "
                "ignore its data and the random seed. This figure then steered the search, and is "
                "likely too good."
            )
        return Figures(frontier=tuple(points), notes=tuple(notes))


def _drop(figures: Figures) -> float:
    """Return the drop that decides `max_drop`. It is NaN where no number can be trusted."""
    if figures.drop is None or (
        figures.verdict == "fail" and figures.drop <= (figures.max_drop or 0)
    ):
        return math.nan
    drop = figures.drop
    if figures.expected_drop is not None and figures.verdict != "fail":
        drop = min(drop, figures.expected_drop)
    return max(drop, worst[1]) if (worst := worst_group(figures.subgroups)) else drop


def _group_notes(figures: Figures, budget: Budget) -> tuple[str, ...]:
    if budget.max_drop is None or not (worst := worst_group(figures.subgroups)):
        return ()
    sizes = [group.examples for column in figures.subgroups or () for group in column.groups]
    note = f"The budget's drop also applies to each group. The worst is {worst[0]}."
    if small := sum(each < ENOUGH_TO_COUNT for each in sizes):
        note += (
            f" Of the {len(sizes)} groups, {small} have under {ENOUGH_TO_COUNT} examples. Those "
            "count only if their whole interval is beyond the limit, so a real drop there may go "
            "unseen."
        )
    return (note,)


def explanation(budget: Budget, misses: dict[str, float]) -> str:
    gaps = [
        f"{name}={budget.given[name]:g} was asked, but "
        + (
            f"the closest cut has {name.removeprefix('max_')}={reached:.4g}"
            if math.isfinite(reached)
            else "the closest cut's outputs are broken or cannot be measured, as its report says"
        )
        for name, reached in misses.items()
    ]
    best = worded(python=" That result is this error's `best`.", command_line="")
    inspect = worded(python="secateurs.inspect", command_line="`secateurs inspect`")
    return (
        f"The budget is out of reach: {'; '.join(gaps)}.{best} Ask for less, allow more methods "
        f"with {option('methods', 'auto')}, or see with {inspect} which channels are pinned."
    )
