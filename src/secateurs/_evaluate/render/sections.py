"""A report's tables, as text in cells."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from secateurs._evaluate.render import words
from secateurs._evaluate.render.words import Figures

_COSTS = {
    "params": "Parameters",
    "macs": "MACs",
    "size_mb": "Size",
    "latency_ms": "Latency",
    "p95_ms": "Latency, p95",
}
# The metric of the verdict comes first, and these stay off the first screen.
_DETAILS = ("balanced_accuracy", "top5", "f1", "nll", "mse")
SIDES = ("original", "candidate")


@dataclass(frozen=True)
class Row:
    cells: Sequence[str]
    mark: str = ""  # a word that sets the row apart
    span: Sequence[float] | None = None  # a change, and the ends of its interval


@dataclass(frozen=True)
class Section:
    title: str
    about: str
    header: Sequence[str]
    rows: Sequence[Row]


def headline(figures: Figures) -> Section:
    main, rows = words.verdict_metric(figures), []
    if "metric_name" in figures:
        rows.append(_metric_row(figures, main, "metric"))
    rows += _metric_rows(figures, [n for n in (*words.SHARES, *words.NUMBERS) if n not in _DETAILS])
    for name, title in _COSTS.items():
        before, after = (figures[side].get(name) for side in SIDES)
        if before is not None and after is not None:
            change = f"{after / before - 1:+.1%}" if before else ""
            if name == "latency_ms":
                change = f"{figures['speedup']:.2f}x as fast"
            rows.append(Row((title, words.cost(name, before), words.cost(name, after), change)))
    return Section("", "", ("", "Original", "Result", "Change"), rows)


def other_metrics(figures: Figures) -> Section:
    return Section(
        "Other metrics", "", ("", "Original", "Result", "Change"), _metric_rows(figures, _DETAILS)
    )


def _metric_rows(figures: Figures, names: Sequence[str]) -> list[Row]:
    main = words.verdict_metric(figures)
    return [_metric_row(figures, n, n) for n in names if n != main and n in figures["original"]]


def _metric_row(figures: Figures, name: str, key: str, title: str | None = None) -> Row:
    before, after = (figures[side].get(key) for side in SIDES)
    change = "" if None in (before, after) else words.amount(name, after - before)
    return Row(
        (title or words.title(name), words.value(name, before), words.value(name, after), change)
    )


def calibration(figures: Figures) -> Section:
    if not (about := figures.get("calibration")):
        return Section("", "", (), ())
    entries = (
        ("ece", "ece", f"ECE ({about['estimator']})"),
        ("ece", "ece_noise_floor", "Its noise floor"),
        ("ece", "ece_after_scaling", "After temperature scaling"),
        ("", "temperature", "Best temperature"),
        ("", "brier", "Brier score"),
    )
    text = (
        f"The gap between confidence and accuracy (ECE), on {about['predictions']:,} answers. "
        "The noise floor is what a perfectly calibrated model would show on as many."
    )
    return Section(
        "Calibration",
        text,
        ("", "Original", "Result", "Change"),
        [_metric_row(figures, *e) for e in entries],
    )


def classes(figures: Figures) -> Section:
    name = figures.get("class_metric", "")
    ranked = sorted(figures.get("classes", ()), key=lambda c: (not c["harmed"], -c.get("drop", 0)))
    rows = [
        _change_row(
            words.class_name(figures, c["class"]), name, c, c.get("original"), c.get("candidate")
        )
        for c in ranked
    ]
    about = (
        f"{words.title(name)} for each class, the worst change first, in points with its 95% "
        "interval. A class counts as harmed only after allowing for how many were tested."
    )
    return Section("Classes", about, ("Class", "Examples", "Original", "Result", "Change"), rows)


def subgroups(figures: Figures) -> Iterator[Section]:
    for each in figures.get("subgroups", ()):
        name, groups = each["metric_name"], sorted(each["groups"], key=lambda g: -g.get("drop", 0))
        rows = [
            _change_row(g["group"], name, g, *(g[side].get("metric") for side in SIDES))
            for g in groups
        ]
        about = (
            f"{words.title(name)} for each group, the worst change first, with its 95% interval."
        )
        if index := each.get("between_group_index"):
            before, after = (words.value("", index.get(side)) for side in SIDES)
            about += f" The between-group index (0 is equal) went from {before} to {after}."
        header = (each["name"], "Examples", "Original", "Result", "Change")
        yield Section(f"By {each['name']}", about, header, rows)
        rates = ("false_positive_rate", "false_negative_rate")
        if any(rate in g["original"] for g in groups for rate in rates):
            cells = [
                (
                    g["group"],
                    *(
                        " → ".join(words.value("accuracy", g[s].get(r)) for s in SIDES)
                        for r in rates
                    ),
                )
                for g in groups
            ]
            yield Section(
                "", "", (each["name"], "False positives", "False negatives"), [*map(Row, cells)]
            )


def _change_row(
    title: str, name: str, entry: Figures, before: float | None, after: float | None
) -> Row:
    drop, interval = entry.get("drop"), entry.get("drop_interval")
    change, span = "", None
    if drop is not None:
        change = words.amount(name, words.as_change(name, drop), unit=False)
    if drop is not None and interval:
        change += f" ({words.change_interval(name, interval)})"
        span = [words.as_change(name, each) for each in (drop, *interval)]
    cells = (
        title,
        f"{entry['examples']:,}",
        words.value(name, before),
        words.value(name, after),
        change,
    )
    return Row(cells, "harmed" if entry.get("harmed") else "", span)


def frontier(figures: Figures) -> Section:
    name = words.verdict_metric(figures)
    rows = [
        Row(
            (
                " + ".join(point.get("methods", ())) or "unchanged",
                f"{point['speedup']:.2f}x" if "speedup" in point else "",
                words.cost("size_mb", point["size_mb"]) if "size_mb" in point else "",
                f"{point['metric']:#.4g}" if "metric" in point else "",
                f"{point['drop'] + 0:.3g}" if "drop" in point else "",
            ),
            "chosen" if point.get("chosen") else "",
        )
        for point in sorted(figures.get("frontier", ()), key=lambda point: point.get("speedup", 0))
    ]
    about = (
        "The candidates that were tried. These figures steered the search, so they may flatter "
        f"the one that was chosen: trust the {words.title(name)} of the verdict."
    )
    return Section(
        "Speed against quality", about, ("Methods", "Speed-up", "Size", "Metric", "Drop"), rows
    )


def layers(figures: Figures) -> Section:
    def row(layer: Figures) -> Row:
        before, after = (layer[side] for side in SIDES)
        widths, times = (
            f"{before['width']:,} → {after['width']:,}",
            f"{before['time_ms']:.3f} → {after['time_ms']:.3f}",
        )
        return Row((layer["name"], widths, times), "" if after["width"] else "removed")

    slowest = sorted(figures.get("layers", ()), key=lambda layer: -layer["original"]["time_ms"])
    about = (
        "The layers with weights, from input to output. Their times are those of the float modules "
        "in PyTorch, whatever the target. The table starts with the slowest."
    )
    return Section("Layers", about, ("Layer", "Width", "Time, ms"), [*map(row, slowest)])
