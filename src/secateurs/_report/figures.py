"""The contents of a report, with a field for each key of report.json.

docs/audit.md says what each key means. None means that a figure does not apply or was not
measured. A drop is positive when the candidate is worse.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, TypeVar

Verdict = Literal["pass", "fail", "undecided"]
Interval = tuple[float, float]


@dataclass(frozen=True)
class JsonRecord:
    """An object in report.json. `extra` keeps the keys that have no field."""

    extra: Mapping[str, Any] = field(default_factory=dict, kw_only=True, metadata={"rest": True})


@dataclass(frozen=True)
class ReliabilityBin(JsonRecord):
    confidence: float
    accuracy: float
    count: int


@dataclass(frozen=True, kw_only=True)
class ModelFigures:
    """The quality and the cost of one model."""

    metric: float | None = None  # the verdict's
    # The task's metrics by name. In JSON they stand beside the other keys.
    metrics: Mapping[str, float] = field(default_factory=dict, metadata={"rest": True})
    ece: float | None = None
    ece_uniform: float | None = None
    ece_noise_floor: float | None = None
    ece_after_scaling: float | None = None
    temperature: float | None = None
    brier: float | None = None
    reliability: tuple[ReliabilityBin, ...] | None = None
    params: int | None = None
    macs: int | None = None
    size_mb: float | None = None
    compressed_size_mb: float | None = None
    latency_ms: float | None = None
    p95_ms: float | None = None
    first_call_ms: float | None = None
    first_token_ms: float | None = None
    tokens_per_second: float | None = None


@dataclass(frozen=True)
class TaskMetric(JsonRecord):
    """The task's own metric, such as entity F1, which is shown beside the verdict's."""

    name: str
    original: float | None = None
    candidate: float | None = None
    drop: float | None = None
    drop_interval: Interval | None = None
    labelled: bool = True  # or else measured against the original's outputs


@dataclass(frozen=True)
class FlipCounts(JsonRecord):
    right_to_wrong: int
    wrong_to_right: int
    wrong_to_wrong: int


@dataclass(frozen=True)
class WorstExample(JsonRecord):
    index: int
    original: int | None = None  # the predicted class
    candidate: int | None = None
    confidence: float | None = None
    added_error: float | None = None
    text: str | None = None
    thumbnail: str | None = None


@dataclass(frozen=True)
class ClassFigures(JsonRecord):
    number: int = field(metadata={"key": "class"})
    name: str | None = None
    examples: int = 0
    original: float | None = None
    candidate: float | None = None
    drop: float | None = None
    drop_interval: Interval | None = None
    p_value: float | None = None
    harmed: bool | None = None


@dataclass(frozen=True)
class GroupRates(JsonRecord):
    """One model's quality on one group of examples."""

    metric: float | None = None
    accuracy: float | None = None
    error_rate: float | None = None
    false_positive_rate: float | None = None
    false_negative_rate: float | None = None


@dataclass(frozen=True)
class GroupFigures(JsonRecord):
    group: str
    examples: int
    original: GroupRates = GroupRates()
    candidate: GroupRates = GroupRates()
    drop: float | None = None
    drop_interval: Interval | None = None
    p_value: float | None = None
    harmed: bool | None = None


@dataclass(frozen=True)
class BetweenGroupIndex(JsonRecord):
    original: float | None = None
    candidate: float | None = None


@dataclass(frozen=True)
class SubgroupFigures(JsonRecord):
    """The groups of one column of `subgroups=`."""

    name: str
    metric_name: str
    groups: tuple[GroupFigures, ...]
    between_group_index: BetweenGroupIndex | None = None


@dataclass(frozen=True)
class CalibrationFigures(JsonRecord):
    estimator: str
    predictions: int


@dataclass(frozen=True, kw_only=True)
class CheckFigures(JsonRecord):
    """What one check on request measured for each model, and its settings."""

    original: Mapping[str, float | None] = field(default_factory=dict)
    candidate: Mapping[str, float | None] = field(default_factory=dict)
    metric_name: str | None = None
    drop: float | None = None
    drop_interval: Interval | None = None
    size: float | None = None
    seconds: float | None = None
    examples: int | None = None
    ood_examples: int | None = None


@dataclass(frozen=True, kw_only=True)
class TargetFigures(JsonRecord):
    """Where and on what the two models were timed."""

    runtime: str | None = None
    device: str | None = None
    batch_size: int | None = None
    threads: int | None = None
    inputs: str | None = None
    function: str | None = None
    cpu: str | None = None
    cpu_features: tuple[str, ...] | None = None
    gpu: str | None = None
    predicted: bool | None = None  # from a profile of another machine
    prompt_tokens: int | None = None
    new_tokens: int | None = None


@dataclass(frozen=True)
class LayerCost(JsonRecord):
    width: int
    time_ms: float


@dataclass(frozen=True)
class LayerFigures(JsonRecord):
    name: str
    original: LayerCost
    candidate: LayerCost


@dataclass(frozen=True, kw_only=True)
class FrontierPoint(JsonRecord):
    """One candidate that the search measured."""

    speedup: float | None = None
    size_mb: float | None = None
    metric: float | None = None
    drop: float | None = None
    worst_group_drop: float | None = None
    output_error: float | None = None
    methods: tuple[str, ...] = ()
    chosen: bool = False


@dataclass(frozen=True)
class Compression(JsonRecord):
    methods: tuple[str, ...] = ()
    factored: Mapping[str, int] | None = None  # each layer's rank
    quantization: str | None = None
    float_layers: tuple[str, ...] | None = None
    weight_bits: int | None = None
    changes: tuple[str, ...] | None = None  # sentences on the resolution, tokens and vocabulary
    weight_types: Mapping[str, str] | None = None  # in a file that generates, by the weight's name


@dataclass(frozen=True)
class TrainingFigures(JsonRecord):
    steps: int
    schedule: str | None = None
    recipes: tuple[str, ...] = ()
    loss_before: float | None = None
    loss_after: float | None = None


@dataclass(frozen=True)
class CriteriaAgreement(JsonRecord):
    criteria: tuple[str, ...]
    spearman: tuple[tuple[float, ...], ...] | None = None


@dataclass(frozen=True)
class Answers(JsonRecord):
    """What both models answer to one prompt, by greedy decoding."""

    prompt: str
    original: str
    candidate: str
    original_loops: bool
    candidate_loops: bool


@dataclass(frozen=True, kw_only=True)
class GenerationFigures(JsonRecord):
    tokens: int
    divergence_p99: float
    divergence_max: float
    answers: tuple[Answers, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Figures(JsonRecord):
    """A whole report, or a part of one that `merged` joins with others."""

    verdict: Verdict | None = None
    best_verdict: Verdict | None = None  # under any limit, after harm that the metric misses
    metric_name: str | None = None
    metric_is_function: bool | None = None
    metric_values: int | None = None
    max_drop: float | None = None
    drop: float | None = None
    drop_interval: Interval | None = None
    drop_bounds: Interval | None = None
    examples_needed: int | None = None
    p_value: float | None = None
    original_at_chance: bool | None = None
    destroyed_outputs: tuple[str, ...] | None = None
    expected_drop: float | None = None
    expected_drop_interval: Interval | None = None

    original: ModelFigures = ModelFigures()
    candidate: ModelFigures = ModelFigures()

    task: str | None = None
    task_metric: TaskMetric | None = None
    labelled: bool | None = None
    ignored_labels: int | None = None
    examples: int | None = None
    predictions: int | None = None
    churn: float | None = None
    divergence: float | None = None
    output_error: float | None = None
    flips: FlipCounts | None = None
    worst_examples: tuple[WorstExample, ...] | None = None
    harmed_classes: tuple[int, ...] | None = None
    class_metric: str | None = None
    class_names: Mapping[str, str] | None = None  # by each class's number, as text
    classes: tuple[ClassFigures, ...] | None = None
    subgroups: tuple[SubgroupFigures, ...] | None = None
    calibration: CalibrationFigures | None = None
    checks: Mapping[str, CheckFigures] | None = None
    generation: GenerationFigures | None = None

    speedup: float | None = None
    speedup_interval: Interval | None = None
    target: TargetFigures | None = None
    layers: tuple[LayerFigures, ...] | None = None

    budget: dict[str, float] | None = None
    budget_met: bool | None = None
    ruinous: bool | None = None
    evaluated_on: str | None = None
    calibration_examples: int | None = None
    frontier: tuple[FrontierPoint, ...] | None = None
    compression: Compression | None = None
    training: TrainingFigures | None = None
    criterion: str | None = None
    criteria_agreement: CriteriaAgreement | None = None

    notes: tuple[str, ...] = ()


_Record = TypeVar("_Record", Figures, ModelFigures)


def merged(*parts: Figures) -> Figures:
    """Join parts of a report. Later parts win, notes add up, and each model's figures merge.

    A part with both `verdict` and `metric_name` replaces the whole verdict, so that one metric's
    interval is never left beside another's drop. A destroyed output fails under any metric.
    """
    whole = Figures()
    for part in parts:
        if part.verdict and part.metric_name:
            whole = _without_verdict(whole)
        whole = replace(
            _overlaid(whole, part),
            original=_merged_model(whole.original, part.original),
            candidate=_merged_model(whole.candidate, part.candidate),
            notes=(*whole.notes, *part.notes),
            extra={**whole.extra, **part.extra},
        )
    if whole.destroyed_outputs:
        return replace(whole, verdict="fail", examples_needed=None)
    return whole


def _without_verdict(figures: Figures) -> Figures:
    return replace(
        figures,
        metric_is_function=None,
        metric_values=None,
        drop=None,
        drop_interval=None,
        drop_bounds=None,
        examples_needed=None,
        p_value=None,
    )


def _merged_model(earlier: ModelFigures, later: ModelFigures) -> ModelFigures:
    return replace(_overlaid(earlier, later), metrics={**earlier.metrics, **later.metrics})


def _overlaid(earlier: _Record, later: _Record) -> _Record:
    values = {each.name: getattr(later, each.name) for each in fields(later)}
    return replace(earlier, **{name: value for name, value in values.items() if value is not None})
