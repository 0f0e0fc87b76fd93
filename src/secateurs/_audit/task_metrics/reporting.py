"""A task metric in the report: as the verdict's metric, or beside it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

from secateurs._audit.comparison import compare_leniently
from secateurs._audit.findings.quality import (
    AuditOptions,
    destroyed_note,
    no_pass_at_chance,
    verdict_figures,
)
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
    return merged(usual, _task_verdict(recorder, asked)), measured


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
        notes.append(destroyed_note(destroyed))
    return Figures(
        output_error=usual.output_error,
        harmed_classes=(),
        destroyed_outputs=tuple(part.description for part in destroyed) or None,
        notes=tuple(notes),
    )


def _task_verdict(recorder: TaskRecorder, asked: AuditOptions) -> Figures:
    definition, score = recorder.scoring.definition, recorder.score()
    name, paired = definition.name, score.paired
    verdict = verdict_figures(name, paired, asked.max_drop)
    if recorder.is_broken or score.unseen_harm:
        verdict = replace(verdict, verdict="fail", best_verdict="fail", examples_needed=None)
    shown = {name: paired, **score.others}
    details = Figures(
        task=definition.task,
        labelled=recorder.is_labelled,
        examples=len(recorder.predictions),
        original=ModelFigures(metrics={key: each.original for key, each in shown.items()}),
        candidate=ModelFigures(metrics={key: each.candidate for key, each in shown.items()}),
        subgroups=tuple(_subgroups(recorder, asked)) or None,
    )
    return _with_notes(merged(verdict, details), recorder, score)


def _with_metric_beside(usual: Figures, recorder: TaskRecorder) -> Figures:
    name = recorder.scoring.definition.name
    try:
        score = recorder.score()
    except SecateursError as error:
        note = f"The task's own metric, {name}, was not measured. {error}"
        return merged(usual, Figures(notes=(note,)))
    paired, notes = score.paired.within_range(name), []
    if paired.drop > max(usual.drop or 0, 0) + 1e-6:
        notes.append(
            f"Warning: the task's own metric, {name}, worsened by {paired.drop:.3g}, which is more "
            f"than the verdict's metric did. To judge by it, pass {option('metric', name)}."
        )
    figures = paired.original, paired.candidate, paired.drop, paired.interval
    own = Figures(task_metric=TaskMetric(name, *figures, recorder.is_labelled), notes=tuple(notes))
    return merged(_with_notes(usual, recorder, score), own)


def _with_notes(figures: Figures, recorder: TaskRecorder, score: TaskScore) -> Figures:
    """Add how the metric was measured, and withhold a pass if the original is at chance."""
    name, unit = recorder.scoring.definition.name, recorder.scoring.definition.unit
    against = "the labels" if recorder.is_labelled else "the original's answers"
    if recorder.hid_labels and not recorder.scoring.decides:
        against += ", which no other figure can use"
    measured = f"{name} was measured on {score.paired.examples:,} {unit}, against {against}."
    notes = tuple(filter(None, [measured, *score.notes, score.unseen_harm]))
    warning = (
        f"The original's {name} is {score.paired.original:.3g}, no better than chance. "
        "The labels or the preprocessing are probably wrong, so its drop means nothing."
    )
    figures = merged(figures, Figures(notes=notes))
    return no_pass_at_chance(figures, warning if score.at_chance else None)


def _subgroups(recorder: TaskRecorder, asked: AuditOptions) -> Iterator[SubgroupFigures]:
    definition, predictions = recorder.scoring.definition, recorder.predictions
    require_one_each(asked.subgroups, recorder.examples)
    for attribute, groups in asked.subgroups.items():
        members, rows = defaultdict(list), []
        for each in predictions:
            members[groups[each.index]].append(each)
        for group in sorted(members):
            row = GroupFigures(str(group), len(members[group]))
            # A group may hold no entity or no relevant candidate, and then has no value.
            with suppress(SecateursError):
                paired = definition.score(members[group], recorder.scoring.context).paired
                paired = paired.within_range(definition.name)
                old, new = GroupRates(paired.original), GroupRates(paired.candidate)
                row = GroupFigures(row.group, row.examples, old, new, paired.drop, paired.interval)
            rows.append(row)
        yield SubgroupFigures(attribute, definition.name, tuple(rows))
