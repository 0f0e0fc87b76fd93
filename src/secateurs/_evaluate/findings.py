"""From the evidence to the report's figures."""

from dataclasses import dataclass, field
from typing import Any

from secateurs._evaluate.drop import available_metrics, metric_for, metric_name
from secateurs._evaluate.examples import worst_examples
from secateurs._evaluate.figures import (
    CalibrationFigures,
    Figures,
    FlipCounts,
    ModelFigures,
    merged,
)
from secateurs._evaluate.measurements import Measurements
from secateurs._evaluate.metrics import calibration
from secateurs._evaluate.metrics.named import Columns
from secateurs._evaluate.metrics.paired import Paired, examples_needed, verdict
from secateurs._evaluate.metrics.significance import harm_p_value
from secateurs._evaluate.pairing import Pairing
from secateurs._evaluate.per_class import class_figures
from secateurs._evaluate.quantities import MOST_VECTORS
from secateurs._evaluate.subgroups import Subgroups, subgroup_figures

MAX_DROP = 0.01


@dataclass(frozen=True)
class AuditOptions:
    metric: str | None = None
    max_drop: float = MAX_DROP
    subgroups: Subgroups = field(default_factory=dict)
    class_names: dict[int, str] = field(default_factory=dict)
    ece: str = "adaptive"
    shown: bool | list[Any] = False
    seed: int = 0


def verdict_figures(name: str, paired: Paired, max_drop: float, is_broken: bool = False) -> Figures:
    outcome = "fail" if is_broken else verdict(paired, max_drop)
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


def findings(
    evidence: Measurements, pairing: Pairing, asked: AuditOptions, original_as_labels: bool
) -> Figures:
    """`original_as_labels` lets the original's outputs replace missing labels."""
    task, old, new = evidence.task, evidence.original, evidence.candidate
    name = metric_name(evidence, asked.metric, original_as_labels)
    names = available_metrics(evidence)
    if task.has_classes and not task.labelled:
        names = [each for each in names if each in ("agreement", "divergence", name)]
    compared = {each: metric_for(evidence, each).compare(old, new) for each in names}
    others = {
        each: paired for each, paired in compared.items() if each not in ("agreement", "divergence")
    }
    general = Figures(
        task=task.name,
        labelled=task.labelled,
        examples=len(evidence.index),
        original=ModelFigures(metrics={each: paired.original for each, paired in others.items()}),
        candidate=ModelFigures(metrics={each: paired.candidate for each, paired in others.items()}),
        output_error=pairing.output_error,
        divergence=compared["divergence"].candidate if "divergence" in compared else None,
        harmed_classes=(),
        worst_examples=worst_examples(evidence, asked.shown),
        class_names={str(number): text for number, text in asked.class_names.items()} or None,
        subgroups=subgroup_figures(evidence, asked.subgroups, name, metric_for(evidence, name))
        or None,
        notes=tuple(_notes(evidence, pairing)),
    )
    return merged(
        verdict_figures(name, compared[name], asked.max_drop, pairing.not_numbers[1] > 0),
        general,
        _flips(evidence),
        class_figures(evidence, asked.class_names),
        _calibration(evidence, asked),
    )


def _flips(evidence: Measurements) -> Figures:
    if not evidence.task.has_classes:
        return Figures()
    count, agreed, lost, gained = (
        int(evidence.candidate[n].sum()) for n in ("count", "agreed", "lost", "gained")
    )
    flips = FlipCounts(lost, gained, count - agreed - lost - gained)
    return Figures(
        predictions=count,
        churn=(count - agreed) / count,
        flips=flips if evidence.task.labelled else None,
    )


def _calibration(evidence: Measurements, asked: AuditOptions) -> Figures:
    if evidence.confidence is None or not len(evidence.confidence[0]["right"]):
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

    before, after = evidence.confidence
    return Figures(
        original=side(before),
        candidate=side(after),
        calibration=CalibrationFigures(asked.ece, len(before["right"])),
    )


def _notes(evidence: Measurements, pairing: Pairing) -> list[str]:
    notes, (in_original, in_candidate) = [], pairing.not_numbers
    if not evidence.task.labelled and evidence.task.name != "embeddings":
        notes.append("The data has no numeric labels, so the original's outputs count as right.")
    if in_original:
        notes.append(
            f"The original returns NaN or infinity for {in_original:,} examples; that counts as 0."
        )
    if in_candidate:
        notes.append(
            f"The candidate returns NaN or infinity for {in_candidate:,} examples where the "
            "original does not, so it fails whatever its metric."
        )
    if evidence.task.name == "embeddings" and len(evidence.index) > MOST_VECTORS:
        notes.append(f"Recall@10 was measured among the first {MOST_VECTORS:,} vectors.")
    return notes
