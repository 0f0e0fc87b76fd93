"""The tables of a report, with their cells as text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from secateurs._report.figures import (
    ClassFigures,
    Figures,
    FrontierPoint,
    GroupFigures,
    LayerFigures,
    SubgroupFigures,
)
from secateurs._report.numbers import (
    PERCENT,
    PLAIN,
    MetricFormat,
    cost,
    is_known_metric,
    metric_format,
    verdict_format,
)
from secateurs._report.sentences import class_name

# These stay off the first screen, unless one is the verdict's metric.
_SECONDARY_METRICS = ("balanced_accuracy", "top5", "f1", "nll", "mse")
_COMPARISON = ("", "Original", "Result", "Change")
_ECE = MetricFormat("Calibration error", is_percent=True, lower_is_better=True)


@dataclass(frozen=True)
class Row:
    cells: Sequence[str]
    mark: str = ""  # a word that sets the row apart
    span: Sequence[float] | None = None  # a drop, and the ends of its interval


@dataclass(frozen=True)
class Section:
    """A table with its title and description. One without rows is not shown."""

    title: str = ""
    about: str = ""
    header: Sequence[str] = ()
    rows: Sequence[Row] = ()


def headline(figures: Figures) -> Section:
    """Return the first table, with the main metrics and the costs."""
    old, new, rows = figures.original, figures.candidate, []
    if figures.metric_name:
        rows.append(_metric_row(verdict_format(figures), old.metric, new.metric))
    if own := figures.task_metric:
        rows.append(_metric_row(metric_format(own.name), own.original, own.candidate))
    rows += _named_metric_rows(figures, [n for n in old.metrics if n not in _SECONDARY_METRICS])
    if old.ece is not None:
        rows.append(_metric_row(_ECE, old.ece, new.ece))
    rows += _cost_row("Parameters", old.params, new.params)
    rows += _cost_row("MACs", old.macs, new.macs)
    rows += _cost_row("Size", old.size_mb, new.size_mb, "MB")
    if new.latency_ms is not None and (speedup := figures.speedup) is not None:
        # The speed-up is the median of paired ratios, which differs from the ratio of the two
        # medians under noise. Budgets are on it and on the result's latency, so those are kept.
        latencies = cost(new.latency_ms * speedup, "ms"), cost(new.latency_ms, "ms")
        title = "Each new token" if new.tokens_per_second else "Latency"
        rows.append(Row((title, *latencies, f"{speedup:.2f}x as fast")))
    rows += _cost_row("Latency, p95", old.p95_ms, new.p95_ms, "ms")
    rows += _cost_row("First call", old.first_call_ms, new.first_call_ms, "ms")
    rows += _cost_row("Tokens a second", old.tokens_per_second, new.tokens_per_second, "/s")
    rows += _cost_row("First token", old.first_token_ms, new.first_token_ms, "ms")
    return Section(header=_COMPARISON, rows=rows)


def other_metrics(figures: Figures) -> Section:
    rows = _named_metric_rows(figures, _SECONDARY_METRICS)
    return Section("Other metrics", "", _COMPARISON, rows)


def _named_metric_rows(figures: Figures, names: Sequence[str]) -> list[Row]:
    old, new = figures.original.metrics, figures.candidate.metrics
    shown = None if figures.metric_is_function else figures.metric_name
    return [
        _metric_row(metric_format(name), old[name], new.get(name))
        for name in names
        if name in old and name != shown and is_known_metric(name)
    ]


def _metric_row(metric: MetricFormat, before: float | None, after: float | None) -> Row:
    values = metric.value(before), metric.value(after)
    return Row((metric.title, *values, metric.change(before, after)))


def _cost_row(title: str, before: float | None, after: float | None, unit: str = "") -> list[Row]:
    if before is None or after is None:
        return []
    change = f"{after / before - 1:+.1%}" if before else ""
    return [Row((title, cost(before, unit), cost(after, unit), change))]


def answers(figures: Figures) -> Section:
    rows = [
        Row((each.prompt, each.original, each.candidate), "loops" * each.candidate_loops)
        for each in (figures.generation.answers if figures.generation else ())
    ]
    about = "What each model answers by greedy decoding. Of a long prompt, only the end is shown."
    return Section("Answers", about, ("Prompt", "Original", "Result"), rows)


def calibration(figures: Figures) -> Section:
    if not (settings := figures.calibration):
        return Section()
    old, new = figures.original, figures.candidate
    entries = (
        (f"ECE ({settings.estimator})", PERCENT, old.ece, new.ece),
        ("Its noise floor", PERCENT, old.ece_noise_floor, new.ece_noise_floor),
        ("After temperature scaling", PERCENT, old.ece_after_scaling, new.ece_after_scaling),
        ("Best temperature", PLAIN, old.temperature, new.temperature),
        ("Brier score", PLAIN, old.brier, new.brier),
    )
    rows = [Row((title, form.value(a), form.value(b))) for title, form, a, b in entries]
    about = (
        f"The gap between confidence and accuracy (ECE), on {settings.predictions:,} predictions. "
        "The noise floor is what a perfectly calibrated model would show on as many."
    )
    return Section("Calibration", about, ("", "Original", "Result"), rows)


def classes(figures: Figures) -> Section:
    metric = metric_format(figures.class_metric)
    ranked = sorted(figures.classes or (), key=lambda each: (not each.harmed, -(each.drop or 0)))
    rows = [
        _drop_row(class_name(figures, each.number), metric, each, each.original, each.candidate)
        for each in ranked
    ]
    about = (
        f"{_about_drops(metric, 'class')} A class counts as harmed only after a correction for "
        "how many were tested, so its interval alone may exclude 0."
    )
    return Section("Classes", about, ("Class", "Examples", "Original", "Result", "Drop"), rows)


def subgroups(figures: Figures) -> Iterator[Section]:
    for column in figures.subgroups or ():
        metric = metric_format(column.metric_name)
        groups = sorted(column.groups, key=lambda group: -(group.drop or 0))
        rows = [
            _drop_row(each.group, metric, each, each.original.metric, each.candidate.metric)
            for each in groups
        ]
        about = _about_drops(metric, "group")
        if index := column.between_group_index:
            before, after = PLAIN.value(index.original), PLAIN.value(index.candidate)
            about += f" The between-group index (0 is equal) went from {before} to {after}."
        header = (column.name, "Examples", "Original", "Result", "Drop")
        yield Section(f"By {column.name}", about, header, rows)
        yield _error_rates(column, groups)


def _error_rates(column: SubgroupFigures, groups: Sequence[GroupFigures]) -> Section:
    rows = []
    for group in groups:
        old, new = group.original, group.candidate
        positives = old.false_positive_rate, new.false_positive_rate
        negatives = old.false_negative_rate, new.false_negative_rate
        if any(rate is not None for rate in (*positives, *negatives)):
            cells = (" → ".join(map(PERCENT.value, rates)) for rates in (positives, negatives))
            rows.append(Row((group.group, *cells)))
    return Section(header=(column.name, "False positives", "False negatives"), rows=rows)


def _about_drops(metric: MetricFormat, kind: str) -> str:
    unit = "in points and " if metric.is_percent else ""
    return (
        f"{metric.title} for each {kind}, the worst first. The drop, with its 95% interval, is "
        f"{unit}positive when the result is worse."
    )


def _drop_row(
    title: str,
    metric: MetricFormat,
    entry: ClassFigures | GroupFigures,
    before: float | None,
    after: float | None,
) -> Row:
    drop, span = "" if entry.drop is None else metric.amount(entry.drop), None
    if entry.drop is not None and entry.drop_interval:
        drop += f" ({metric.interval(entry.drop_interval)})"
        span = [entry.drop, *entry.drop_interval]
    cells = (title, f"{entry.examples:,}", metric.value(before), metric.value(after), drop)
    return Row(cells, "harmed" if entry.harmed else "", span)


def frontier(figures: Figures) -> Section:
    metric, points = verdict_format(figures), figures.frontier or ()

    def row(point: FrontierPoint) -> Row:
        cells = (
            " + ".join(point.methods) or "unchanged",
            "" if point.speedup is None else f"{point.speedup:.2f}x",
            "" if point.size_mb is None else cost(point.size_mb, "MB"),
            "" if point.metric is None else metric.value(point.metric),
            "" if point.drop is None else metric.with_unit(point.drop),
            "" if point.worst_group_drop is None else metric.with_unit(point.worst_group_drop),
            "" if point.output_error is None else PERCENT.value(point.output_error),
        )
        return Row(cells, "chosen" if point.chosen else "")

    rows = [row(point) for point in sorted(points, key=lambda point: point.speedup or 0)]
    header = ("Methods", "Speed-up", "Size", metric.title, "Drop", "Worst group", "Output error")
    filled = [n for n in range(len(header)) if any(each.cells[n] for each in rows)]
    about = (
        "The candidates that were tried. These figures steered the search, so they may flatter "
        "the one that was chosen: trust those of the verdict."
    )
    rows = [Row([each.cells[n] for n in filled], each.mark) for each in rows]
    return Section("Speed against quality", about, [header[n] for n in filled], rows)


def layers(figures: Figures) -> Section:
    def row(layer: LayerFigures) -> Row:
        old, new = layer.original, layer.candidate
        widths, times = f"{old.width:,} → {new.width:,}", f"{old.time_ms:.3f} → {new.time_ms:.3f}"
        return Row((layer.name, widths, times), "" if new.width else "removed")

    slowest = sorted(figures.layers or (), key=lambda layer: -layer.original.time_ms)
    about = (
        "The layers with weights, from input to output. Their times are those of the float modules "
        "in PyTorch, whatever the target. The table starts with the slowest."
    )
    return Section("Layers", about, ("Layer", "Width", "Time, ms"), [*map(row, slowest)])
