"""A task metric in the report: as the verdict's metric, or beside it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

from secateurs._audit.comparison import compare_leniently
from secateurs._audit.findings.quality import AuditOptions, verdict_figures
from secateurs._audit.findings.subgroups import require_one_each
from secateurs._audit.outputs.measurements import Measurements
from secateurs._audit.task_metrics.choice import TaskScoring
from secateurs._audit.task_metrics.interface import TaskScore
from secateurs._audit.task_metrics.recorder import TaskRecorder
from secateurs._data.batches import Batch
from secateurs._data.calls import Predictor
from secateurs._errors import SecateursError, option
from secateurs._report.figures import (
    Figures,
    GroupFigures,
    GroupRates,
    ModelFigures,
    SubgroupFigures,
    TaskMetric,
    Verdict,
    merged,
)

Compared = tuple[Figures, Measurements | None]
Compare = Callable[[Predictor, Predictor, Iterable[Batch], AuditOptions], Compared]


def compare_with_task_metric(
    scoring: TaskScoring | None,
    original: Predictor,
    candidate: Predictor,
    batches: Iterable[Batch],
    asked: AuditOptions,
    compare: Compare = compare_leniently,
) -> Compared:
    """Compare two models with `compare`, and measure the task's own metric in the same pass."""
    if scoring is None:
        return compare(original, candidate, batches, asked)
    recorder = TaskRecorder(scoring, original, candidate)
    (old, new), batches = recorder.predictors, recorder.passing(batches)
    if not scoring.decides:
        usual, measured = compare(old, new, batches, asked)
        return _with_metric_beside(usual, recorder), measured
    definition = scoring.definition
    asked_of_usual = replace(asked, metric=None, subgroups={})
    task = definition.task if definition.shares_labels else None
    usual, measured = compare_leniently(old, new, batches, asked_of_usual, task)
    if definition.shares_labels:
        usual = replace(usual, original_at_chance=None)
    else:
        usual = _without_default_metric(usual, recorder, measured)
    return merged(usual, _deciding(recorder, asked)), measured


def compare_or_explain(
    scoring: TaskScoring | None,
    original: Predictor,
    candidate: Predictor,
    batches: Iterable[Batch],
    asked: AuditOptions,
) -> Figures:
    """Compare two models. A metric that cannot be measured leaves a note and no verdict."""
    try:
        return compare_with_task_metric(scoring, original, candidate, batches, asked)[0]
    except SecateursError as error:
        note = f"{asked.metric or 'The quality'} could not be measured. {error}"
        return Figures(verdict="undecided", harmed_classes=(), notes=(note,))


def _without_default_metric(
    usual: Figures, recorder: TaskRecorder, measured: Measurements | None
) -> Figures:
    """Keep only the figures that hold for any task, since the others had no labels."""
    destroyed, notes = recorder.destroyed(measured), []
    if recorder.is_broken:
        notes.append("The candidate returns NaN or infinity where the original does not.")
    if destroyed:
        notes.append(
            f"The candidate has destroyed {', '.join(destroyed)}, so it fails whatever its metric. "
            "If you do not use an output, leave it out with forward=."
        )
    return Figures(
        output_error=usual.output_error,
        harmed_classes=(),
        destroyed_outputs=destroyed or None,
        notes=tuple(notes),
    )


def _deciding(recorder: TaskRecorder, asked: AuditOptions) -> Figures:
    definition, score = recorder.scoring.definition, recorder.score()
    name, paired = definition.name, score.paired
    verdict = verdict_figures(name, paired, asked.max_drop)
    if recorder.is_broken or score.unseen_harm:
        verdict = replace(verdict, verdict="fail", examples_needed=None)
    verdict = _no_pass_at_chance(verdict, recorder, score)
    details = Figures(
        task=definition.task,
        labelled=recorder.is_labelled,
        examples=len(recorder.predictions),
        original=ModelFigures(metrics={name: paired.original}),
        candidate=ModelFigures(metrics={name: paired.candidate}),
        subgroups=tuple(_subgroups(recorder, asked)) or None,
        notes=tuple(_notes(recorder, score)),
    )
    return merged(verdict, details)


def _with_metric_beside(usual: Figures, recorder: TaskRecorder) -> Figures:
    name = recorder.scoring.definition.name
    try:
        score = recorder.score()
    except SecateursError as error:
        note = f"The task's own metric, {name}, was not measured. {error}"
        return merged(usual, Figures(notes=(note,)))
    paired, notes = score.paired, list(_notes(recorder, score))
    if paired.drop > max(usual.drop or 0, 0) + 1e-6:
        notes.append(
            f"Warning: the task's own metric, {name}, worsened by {paired.drop:.3g}, which is more "
            f"than the verdict's metric did. To judge by it, pass {option('metric', name)}."
        )
    figures = paired.original, paired.candidate, paired.drop, paired.interval
    own = Figures(task_metric=TaskMetric(name, *figures, recorder.is_labelled), notes=tuple(notes))
    return merged(_no_pass_at_chance(usual, recorder, score), own)


def _no_pass_at_chance(figures: Figures, recorder: TaskRecorder, score: TaskScore) -> Figures:
    if not (score.at_chance and recorder.is_labelled):
        return figures
    outcome: Verdict = "fail" if figures.verdict == "fail" else "undecided"
    return replace(figures, verdict=outcome, examples_needed=None, original_at_chance=True)


def _notes(recorder: TaskRecorder, score: TaskScore) -> Iterator[str]:
    definition, paired = recorder.scoring.definition, score.paired
    against = "the labels" if recorder.is_labelled else "the original's answers"
    if recorder.hid_labels and not recorder.scoring.decides:
        against += ", which no other figure can use"
    yield (
        f"{definition.name} was measured on {paired.examples:,} {definition.unit}, "
        f"against {against}."
    )
    yield from score.notes
    if score.unseen_harm:
        yield score.unseen_harm
    if score.at_chance and recorder.is_labelled:
        yield (
            f"The original's {definition.name} is {paired.original:.3g}, no better than chance. "
            "The labels or the preprocessing are probably wrong, so its drop means nothing."
        )


def _subgroups(recorder: TaskRecorder, asked: AuditOptions) -> Iterator[SubgroupFigures]:
    definition, predictions = recorder.scoring.definition, recorder.predictions
    require_one_each(asked.subgroups, max(each.index for each in predictions) + 1)
    for attribute, groups in asked.subgroups.items():
        members, rows = defaultdict(list), []
        for each in predictions:
            members[groups[each.index]].append(each)
        for group in sorted(members):
            row = GroupFigures(str(group), len(members[group]))
            # A group may hold no entity or no relevant candidate, and then has no value.
            with suppress(SecateursError):
                paired = definition.score(members[group], recorder.scoring.context).paired
                old, new = GroupRates(paired.original), GroupRates(paired.candidate)
                row = GroupFigures(row.group, row.examples, old, new, paired.drop, paired.interval)
            rows.append(row)
        yield SubgroupFigures(attribute, definition.name, tuple(rows))
