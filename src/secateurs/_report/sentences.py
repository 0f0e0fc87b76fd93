"""The sentences of a report, for a terminal and a page alike."""

from collections import Counter
from collections.abc import Iterator, Sequence

from secateurs._errors import option, worded
from secateurs._report.figures import Compression, Figures, Interval, TargetFigures
from secateurs._report.numbers import MetricFormat, metric_format, verdict_format

_MOST_NAMED = 8
_MOST_EXTRA_DIGITS = 4


def class_name(figures: Figures, number: int) -> str:
    return (figures.class_names or {}).get(str(number), f"class {number}")


def has_limit(figures: Figures) -> bool:
    """Whether the verdict is shown. `shrink` and `explore` judge only by a limit that was given."""
    return bool(figures.verdict) and (
        not figures.evaluated_on or "max_drop" in (figures.budget or {})
    )


def outcome(figures: Figures) -> list[str]:
    """Say what was gained and what changed, without judging it."""
    old, new = figures.original, figures.candidate
    if not ((figures.speedup or figures.generation) and old.size_mb and new.size_mb):
        return []
    sizes = " instead of ".join(
        f"{each:.3g} MB" if each < 1000 else f"{each:,.0f} MB"
        for each in (new.size_mb, old.size_mb)
    )
    gains = f"{figures.speedup:.2f}x as fast, in {sizes}" if figures.speedup else sizes
    methods = figures.compression.methods if figures.compression else ()
    lines = [f"{gains}, by {' + '.join(methods)}." if methods else "The model is unchanged."]
    metric, drop = verdict_format(figures), figures.drop
    if drop is None:
        return [*lines, "The metric could not be measured for both models. See the notes."]
    ends = figures.drop_interval
    interval = f" (95% interval {metric.interval(ends)})" if ends and ends[0] != ends[1] else ""
    is_agreement = figures.metric_name == "agreement" and not figures.generation
    if is_agreement and not drop:
        lines.append(f"None of the {figures.examples:,} answers changed.")
    elif is_agreement and not figures.ruinous:
        where = worded(
            python="pass (examples, labels)",
            command_line="give the data labels, as class folders or a column",
        )
        lines.append(
            f"{drop:.1%} of the answers changed. That is not lost accuracy, which is usually far "
            f"less, since most of them were near ties. To measure it, {where}."
        )
    else:
        lines.append(f"{_change(figures, metric, drop)}{interval}.")
    if figures.verdict == "fail" and drop <= (figures.max_drop or 0):
        lines.append("This metric misses harm to the outputs. See the notes.")
    return lines


def ruin(figures: Figures) -> str | None:
    if not figures.ruinous:
        return None
    return (
        f"This result has lost too much to be of use. {outcome(figures)[-1]} Ask for less, or give "
        f"{option('max_drop')} to say how much may be lost."
    )


def _change(figures: Figures, metric: MetricFormat, drop: float) -> str:
    before, after = metric.value(figures.original.metric), metric.value(figures.candidate.metric)
    if drop == 0:
        return f"{metric.title} stayed at {after}"
    kind = "a drop in quality" if metric.lower_is_better else "a drop"
    measured = f"{metric.title} went from {before} to {after}, {kind} of {metric.with_unit(drop)}"
    return measured + " (an improvement)" * (drop < 0 and metric.amount(drop) != metric.amount(0))


def verdict(figures: Figures) -> str:
    """Explain the verdict. The text follows the word "pass", "fail" or "undecided".

    It quotes the one-sided bounds that the verdict rests on, and not also the wider two-sided
    interval, which can reach past the limit of a verdict that is certain.
    """
    metric, drop, limit = verdict_format(figures), figures.drop, figures.max_drop
    if drop is None or limit is None:
        return "The metric could not be measured for both models. See the notes."
    measured = _change(figures, metric, drop)
    low, high = figures.drop_bounds or (drop, drop)
    by_metric = "pass" if high <= limit else "fail" if low > limit else "undecided"
    if figures.verdict != by_metric and (figures.drop_bounds or figures.verdict == "fail"):
        if figures.verdict == "fail":
            return f"{measured}, but this metric misses harm to the outputs. See the notes."
        return f"{measured}, but that is no evidence here. See the notes."
    if figures.drop_bounds is None:
        return f"{measured}. The limit is {metric.with_unit(limit)}, and there is no interval."
    return f"{measured}. {_against_limit(figures, metric, figures.drop_bounds, limit)}"


def _against_limit(figures: Figures, metric: MetricFormat, bounds: Interval, limit: float) -> str:
    # A bound that would round to the limit gets more digits.
    digits = next(
        (
            more
            for more in range(_MOST_EXTRA_DIGITS)
            if all(metric.amount(end, more) != metric.amount(limit, more) for end in bounds)
        ),
        0,
    )
    low, high, allowed = (metric.with_unit(each, digits) for each in (*bounds, limit))
    if figures.verdict == "pass":
        return f"With 95% confidence the drop is at most {high}; the limit is {allowed}."
    if figures.verdict == "fail":
        return f"With 95% confidence the drop is at least {low}; the limit is {allowed}."
    text = f"The true drop may be anywhere from {low} to {high}; the limit is {allowed}."
    if figures.examples_needed:
        text += f" About {figures.examples_needed:,} examples would decide it."
    return text


def harm(figures: Figures) -> list[str]:
    """Name the classes and the groups that were harmed."""
    classes = [class_name(figures, number) for number in figures.harmed_classes or ()]
    groups = [
        f"{column.name} {group.group}"
        for column in figures.subgroups or ()
        for group in column.groups
        if group.harmed
    ]
    kinds = {"classes": classes, "groups": groups}
    return [f"Harmed {kind}: {listed(names)}." for kind, names in kinds.items() if names]


def facts(figures: Figures) -> list[str]:
    """Say what the figures rest on and how the candidate was made, and add the notes."""
    lines = [*_quality(figures)]
    if figures.compression:
        lines.append(compression(figures.compression))
    if training := figures.training:
        recipes = f", with {', '.join(training.recipes)}" if training.recipes else ""
        steps = f"{training.steps:,} steps{recipes}"
        if training.loss_before is not None and training.loss_before == training.loss_after:
            lines.append(f"The last training, of {steps}, gained nothing and was discarded.")
        else:
            lines.append(f"It was trained for {steps}.")
    lines += _budget(figures)
    if figures.target:
        lines.append(timing(figures.target, figures.speedup_interval))
    return [*lines, *figures.notes]


def _quality(figures: Figures) -> Iterator[str]:
    if (own := figures.task_metric) and own.drop is not None:
        metric = metric_format(own.name)
        interval = own.drop_interval and f" (95% interval {metric.interval(own.drop_interval)})"
        yield (
            f"{metric.title}, the task's own metric, has a drop of {metric.with_unit(own.drop)}"
            f"{interval or ''}{'' if own.labelled else ' from the original, without labels'}."
        )
    if figures.examples is not None:
        seen = []
        if figures.churn is not None:
            seen.append(f"{figures.churn:.2%} of the predictions changed")
        if figures.output_error is not None:
            seen.append(f"the outputs have a relative error of {figures.output_error:.2%}")
        yield f"On {figures.examples:,} examples, {' and '.join(seen) or 'both models ran'}."
    if ignored := figures.ignored_labels:
        labels = "1 label was" if ignored == 1 else f"{ignored:,} labels were"
        yield f"{labels} ignored as negative, missing or void."
    if flips := figures.flips:
        yield (
            f"Predictions that changed: {flips.right_to_wrong:,} from right to wrong, "
            f"{flips.wrong_to_right:,} from wrong to right, "
            f"{flips.wrong_to_wrong:,} from wrong to wrong."
        )
    elif figures.divergence is not None:
        yield f"The mean KL divergence from the original is {figures.divergence:.3g} nats."
    if generation := figures.generation:
        yield (
            f"Of {generation.tokens:,} tokens, 1% diverge by more than "
            f"{generation.divergence_p99:.3g} nats, and the worst by "
            f"{generation.divergence_max:.3g}."
        )
    if figures.classes and not figures.harmed_classes:
        yield "No single class has a statistically significant drop."


def _budget(figures: Figures) -> Iterator[str]:
    budget = figures.budget or {}
    if budget and figures.budget_met is not None:
        asked = ", ".join(f"{name}={number:g}" for name, number in budget.items())
        is_timed = "speedup" in budget or "latency_ms" in budget
        is_predicted = is_timed and figures.target and figures.target.predicted
        outcome = "met" if figures.budget_met else "not met"
        yield f"The budget {asked} {'is predicted to be' if is_predicted else 'was'} {outcome}."
    if (expected := figures.expected_drop) is None:
        return
    metric, ends = verdict_format(figures), figures.expected_drop_interval
    interval = f" (95% interval {metric.interval(ends)})" if ends else ""
    yield (
        f"The expected drop is {metric.with_unit(expected)}{interval}. It is estimated from the "
        "original's calibrated probabilities, and is less noisy than the verdict's count on labels."
    )
    limit, bounds = budget.get("max_drop"), figures.drop_bounds
    if (
        figures.budget_met
        and limit is not None
        and bounds
        and bounds[0] <= limit < (figures.drop or 0)
    ):
        yield (
            "The budget was judged by the expected drop. The counted drop is above the limit, but "
            "within its own noise."
        )


def timing(target: TargetFigures, speedup_interval: Interval | None) -> str:
    threads = "default threads" if target.threads is None else f"threads={target.threads}"
    timed = f"{target.function}()" if target.function else f"the inputs {target.inputs}"
    if target.new_tokens:
        timed = f"{target.new_tokens} new tokens after a prompt of {target.prompt_tokens}"
    where = f"{target.runtime} ({target.device}, {threads}) with {timed}"
    if target.predicted:
        return (
            f"Times are predicted, not measured: for {where}, from a profile of another machine "
            f"({target.cpu}). To measure them there, run `on_device.py check`."
        )
    if target.gpu or target.cpu:
        where += f", on {target.gpu or target.cpu}"
    if target.cpu_features and not target.gpu:
        where += f" ({', '.join(target.cpu_features)})"
    if speedup_interval is None:
        return f"Timed on {where}."
    low, high = speedup_interval
    return f"Timed on {where}. The speed-up's 95% interval is {low:.2f}x to {high:.2f}x."


def compression(used: Compression) -> str:
    parts = [f"Methods: {', '.join(used.methods) or 'none'}.", *(used.changes or ())]
    if used.quantization:
        parts.append(f"Quantization: {used.quantization}.")
    if used.weight_types:
        counts = Counter(used.weight_types.values()).most_common()
        parts.append(f"Matrices: {', '.join(f'{count} in {name}' for name, count in counts)}.")
    if used.float_layers:
        parts.append(f"Kept in float: {listed(used.float_layers)}.")
    if used.factored:
        layers = [f"{name} (rank {rank})" for name, rank in used.factored.items()]
        parts.append(f"Factored: {listed(layers)}.")
    return " ".join(parts)


def listed(names: Sequence[str]) -> str:
    rest = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {rest:,} more" if rest > 0 else "")
