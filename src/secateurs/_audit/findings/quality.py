"""Turning the measurements of two models into the report's figures of quality."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from secateurs._audit.drop import available_metrics, metric_name
from secateurs._audit.findings.chance import chance_warning
from secateurs._audit.findings.examples import worst_examples
from secateurs._audit.findings.per_class import class_figures
from secateurs._audit.findings.subgroups import Subgroups, subgroup_figures
from secateurs._audit.metrics import calibration
from secateurs._audit.metrics.named import Columns
from secateurs._audit.metrics.paired import Paired, examples_needed, verdict
from secateurs._audit.metrics.significance import harm_p_value
from secateurs._audit.outputs.measurements import Measurements
from secateurs._audit.outputs.output_error import PartError, describe_output
from secateurs._audit.outputs.quantities import MOST_VECTORS
from secateurs._errors import SecateursError, option, summarise
from secateurs._report.figures import (
    CalibrationFigures,
    Figures,
    FlipCounts,
    ModelFigures,
    merged,
)

MAX_DROP = 0.01
_MOST_LISTED = 4
_ROUNDING = 1e-5  # the squared relative error of 16-bit floats


@dataclass(frozen=True)
class AuditOptions:
    """What the user asked of an audit."""

    metric: str | None = None
    max_drop: float = MAX_DROP
    subgroups: Subgroups = field(default_factory=dict)
    class_names: dict[int, str] = field(default_factory=dict)
    ece: str = "adaptive"
    shown: bool | list[Any] = False
    seed: int = 0
    on_a_part: bool = False  # whether the examples are only some of those that `subgroups` lists


def verdict_figures(name: str, paired: Paired, max_drop: float) -> Figures:
    """The verdict on one metric, with the figures that it rests on."""
    outcome = verdict(paired := paired.within_range(name), max_drop)
    return Figures(
        verdict=outcome,
        metric_name=name,
        original=ModelFigures(metric=paired.original),
        candidate=ModelFigures(metric=paired.candidate),
        max_drop=max_drop,
        drop=paired.drop,
        drop_interval=paired.interval,
        drop_bounds=paired.interval and paired.bounds,
        examples_needed=examples_needed(paired, max_drop) if outcome == "undecided" else None,
        p_value=min(1, 2 * harm_p_value(max(paired.flips), min(paired.flips)))
        if paired.flips
        else None,
    )


def quality_figures(measurements: Measurements, asked: AuditOptions) -> Figures:
    """All the figures of quality, with the verdict and its notes."""
    task, pairing = measurements.task, measurements.pairing
    name = metric_name(measurements, asked.metric)
    names = available_metrics(measurements)
    if task.has_classes and not task.labelled:
        names = [each for each in names if each in ("agreement", "divergence", name)]
    compared = {each: measurements.compare(each) for each in names}
    others = {
        each: paired for each, paired in compared.items() if each not in ("agreement", "divergence")
    }
    general = Figures(
        task=task.name,
        labelled=task.labelled,
        examples=len(measurements.index),
        original=ModelFigures(metrics={each: paired.original for each, paired in others.items()}),
        candidate=ModelFigures(metrics={each: paired.candidate for each, paired in others.items()}),
        ignored_labels=measurements.ignored_labels or None,
        destroyed_outputs=measurements.broken_outputs or None,
        output_error=compared[name].candidate if name == "output_error" else pairing.output_error,
        divergence=compared["divergence"].candidate if "divergence" in compared else None,
        harmed_classes=(),
        worst_examples=worst_examples(measurements, asked.shown),
        class_names={str(number): text for number, text in asked.class_names.items()} or None,
        subgroups=subgroup_figures(measurements, asked.subgroups, name, asked.on_a_part) or None,
        notes=tuple(_notes(measurements)),
    )
    judged = verdict_figures(name, compared[name], asked.max_drop)
    if judged.verdict == "pass" and measurements.unseen_error > max(asked.max_drop, _ROUNDING):
        note = (
            f"The outputs moved by {measurements.unseen_error**0.5:.1%} in ways that agreement "
            "cannot see, and nothing shows that they are scores of classes. If they are, pass "
            f"{option('metric', 'agreement')}. For quantities, such as continuous actions, pass "
            f"{option('metric', 'r2')}."
        )
        judged = replace(judged, verdict="undecided", best_verdict="undecided", notes=(note,))
    return merged(
        no_pass_at_chance(judged, chance_warning(measurements, name)),
        general,
        _flips(measurements),
        _or_note("figures for each class", lambda: class_figures(measurements, asked.class_names)),
        _or_note("calibration figures", lambda: _calibration(measurements, asked)),
    )


def no_pass_at_chance(figures: Figures, warning: str | None) -> Figures:
    """Withhold a pass if there is a warning that the original does no better than guessing."""
    if warning is None:
        return figures
    return replace(
        figures,
        verdict="fail" if figures.verdict == "fail" else "undecided",
        examples_needed=None,
        original_at_chance=True,
        notes=(*figures.notes, warning),
    )


def _or_note(subject: str, compute: Callable[[], Figures]) -> Figures:
    """Compute figures that the verdict does not need. A failure costs only them.

    Bad input still raises.
    """
    try:
        return compute()
    except SecateursError:
        raise
    except Exception as error:
        return Figures(notes=(f"The report has no {subject} ({summarise(error)}).",))


def _flips(measurements: Measurements) -> Figures:
    """How many predictions changed, and in which direction."""
    if not measurements.task.has_classes:
        return Figures()
    count, agreed, lost, gained = (
        int(measurements.candidate[n].sum()) for n in ("count", "agreed", "lost", "gained")
    )
    flips = FlipCounts(lost, gained, count - agreed - lost - gained)
    return Figures(
        predictions=count,
        churn=(count - agreed) / count,
        flips=flips if measurements.task.labelled else None,
    )


def _calibration(measurements: Measurements, asked: AuditOptions) -> Figures:
    """How well each model's confidence matches its accuracy."""
    if measurements.confidence is None or not len(measurements.confidence[0]["right"]):
        return Figures()

    def side(sample: Columns) -> ModelFigures:
        confidence, right = sample["confidence"].astype(float), sample["right"].astype(float)
        sums, true_margin = sample["sums"].astype(float), sample["true_margin"].astype(float)
        temperature, scaled = calibration.scale_temperature(sums, true_margin)
        return ModelFigures(
            ece=calibration.ece(confidence, right, asked.ece),
            ece_uniform=calibration.ece(confidence, right, "uniform"),
            ece_noise_floor=calibration.noise_floor(confidence, asked.ece, asked.seed),
            ece_after_scaling=calibration.ece(scaled, right, asked.ece),
            temperature=temperature,
            brier=sample["brier"].mean(dtype=float),
            reliability=calibration.reliability(confidence, right),
        )

    before, after = measurements.confidence
    return Figures(
        original=side(before),
        candidate=side(after),
        calibration=CalibrationFigures(asked.ece, len(before["right"])),
    )


def _notes(measurements: Measurements) -> Iterator[str]:
    task, pairing = measurements.task, measurements.pairing
    in_original, in_candidate = pairing.nan_examples
    if task.name == "unknown":
        unused = " The labels were not used." if measurements.has_unused_labels else ""
        yield (
            "The outputs were not read as any known task. output_error compares them with the "
            "original's: it is the largest relative error of any output or run of channels, each "
            f"on its own scale.{unused} For a figure in the task's own terms, pass "
            f"{option('task')} or {option('metric')}."
        )
    elif not task.labelled and task.name != "embeddings":
        yield "The data has no numeric labels, so the original's outputs count as right."
    if in_original:
        yield (
            f"The original returns NaN or infinity for {in_original:,} examples; that counts as 0."
        )
    if in_candidate:
        yield (
            f"The candidate returns NaN or infinity for {in_candidate:,} examples where the "
            "original does not, so it fails whatever its metric."
        )
    if measurements.destroyed:
        yield destroyed_note(measurements.destroyed)
    if measurements.is_constant:
        yield (
            "The candidate always predicts the same class and misses every rare case that the "
            "original finds, so it fails whatever its metric."
        )
    if pairing.unpaired:
        yield (
            "The candidate returns nothing of the same shape as the original's "
            f"{_listed([*map(describe_output, sorted(pairing.unpaired))])}, which was not compared."
        )
    if task.name == "embeddings" and len(measurements.index) > MOST_VECTORS:
        yield f"Recall@10 was measured among the first {MOST_VECTORS:,} vectors."


def destroyed_note(parts: Iterable[PartError]) -> str:
    described = [f"{each.description} (error {each.error:.1%})" for each in parts]
    return (
        f"The candidate has destroyed {_listed(described)}, so it fails whatever its metric. If "
        "you do not use an output, leave it out with forward=."
    )


def _listed(names: list[str]) -> str:
    rest = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + (f" and {rest:,} more" if rest > 0 else "")
