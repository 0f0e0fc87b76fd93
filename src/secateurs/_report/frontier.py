"""A frontier as a table, as two plots and as one HTML page."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from markupsafe import Markup

from secateurs._report import sentences
from secateurs._report.figures import Figures
from secateurs._report.numbers import cost, verdict_format
from secateurs._report.page import template
from secateurs._report.summary import plain_lines
from secateurs._report.tables import table
from secateurs._report.worst_group import worst_group

Points = Mapping[str, Figures]  # by the name of each one's folder, the slowest first

_WIDTH, _HEIGHT = 300, 190  # of the area inside the axes
_MOST_TICKS = 6


@dataclass(frozen=True)
class Mark:
    """One model in a plot. Its `kind` is "original" or "result"."""

    label: str
    kind: str
    cost: float
    drop: float
    interval: tuple[float, float] | None = None


def frontier_text(points: Points, notes: Sequence[str]) -> str:
    header, *rows = _cells(points)
    rows = [[plain_lines([cell]) for cell in row] for row in rows]
    numeric = range(1, len(header) - 1)
    return f"{table(header, rows, numeric)}\n\n{plain_lines([*_facts(points), *notes])}"


def frontier_page(points: Points, notes: Sequence[str], links: bool = True) -> str:
    header, *rows = _cells(points)
    words = [
        "",
        *(sentences.compression(x.compression) if x.compression else "" for x in points.values()),
    ]
    names = ["", *(name if links else "" for name in points)]
    return template("frontier.html").render(
        plots=[time_plot(points), size_plot(points)],
        header=header[:-1],
        rows=zip((row[:-1] for row in rows), words, names, strict=True),
        facts=[*_facts(points), *notes],
    )


def time_plot(points: Points) -> Markup:
    whole = _original_ms(points)
    marks = _marks(points, whole, lambda each: whole / (each.speedup or 1))
    return _plot(marks, "Time of one call (ms)", points)


def size_plot(points: Points) -> Markup:
    whole = _first(points).original.size_mb or 0
    return _plot(_marks(points, whole, lambda x: x.candidate.size_mb or 0), "Size (MB)", points)


def _first(points: Points) -> Figures:
    return next(iter(points.values()))


def _original_ms(points: Points) -> float:
    """The machine's speed drifts between timings, so all times follow from this and a speed-up."""
    times = sorted((x.candidate.latency_ms or 0) * (x.speedup or 1) for x in points.values())
    return times[len(times) // 2]


def _cells(points: Points) -> list[list[str]]:
    first, ms = _first(points), _original_ms(points)
    metric, size = verdict_format(first), first.original.size_mb or 0
    rows = [
        ["Result", "Speed-up", "Time", "Size", metric.title, "Drop (95% interval)", "Methods"],
        [
            "Original",
            "1.00x",
            cost(ms, "ms"),
            cost(size, "MB"),
            metric.value(first.original.metric),
            "",
            "",
        ],
    ]
    for number, each in enumerate(points.values(), 1):
        drop = "n/a" if each.drop is None else metric.with_unit(each.drop)
        drop += f" ({metric.interval(each.drop_interval)})" if each.drop_interval else ""
        costs = cost(ms / (each.speedup or 1), "ms"), cost(each.candidate.size_mb or 0, "MB")
        methods = " + ".join(each.compression.methods if each.compression else ())
        value = metric.value(each.candidate.metric)
        rows.append([str(number), f"{each.speedup:.2f}x", *costs, value, drop, methods])
    if first.subgroups:
        worst = [worst_group(each.subgroups) for each in points.values()]
        cells = (f"{metric.with_unit(each[1])} ({each[0]})" if each else "n/a" for each in worst)
        for row, cell in zip(rows, ["Worst group's drop", "", *cells], strict=True):
            row.insert(-1, cell)
    return rows


def _facts(points: Points) -> list[str]:
    first = _first(points)
    examples = f"the same {first.examples:,} examples" if first.examples else "the same examples"
    use = "also chose the cuts" if first.evaluated_on == "calibration" else "were held out"
    facts = [
        f"All were measured on {examples}, which {use}. A drop is positive when the result is "
        "worse. The best-looking of several results has probably been a little lucky."
    ]
    return facts + ([sentences.timing(first.target, None)] if first.target else [])


def _marks(points: Points, whole: float, cost_of: Callable[[Figures], float]) -> list[Mark]:
    return [Mark("original", "original", whole, 0)] + [
        Mark(str(number), "result", cost_of(each), each.drop, each.drop_interval)
        for number, each in enumerate(points.values(), 1)
        if each.drop is not None
    ]


def _plot(marks: list[Mark], x_title: str, points: Points) -> Markup:
    """Costs lie on a logarithmic axis, and the drop grows downwards, so the best is at top left."""
    metric = verdict_format(_first(points))
    unit = 100 if metric.is_percent else 1
    logs = [math.log10(max(each.cost, 1e-9)) for each in marks]
    left, right = _padded(min(logs), max(logs))
    drops = [unit * x for each in marks for x in (each.drop, *(each.interval or ()))]
    top, bottom = _padded(min(drops), max(drops))
    return Markup(
        template("frontier.svg").render(
            marks=marks,
            width=_WIDTH,
            height=_HEIGHT,
            x=lambda cost: round(_WIDTH * (math.log10(max(cost, 1e-9)) - left) / (right - left), 1),
            y=lambda drop: round(_HEIGHT * (unit * drop - top) / (bottom - top), 1),
            x_ticks=_log_ticks(10**left, 10**right),
            y_ticks=[(each / unit, f"{each:zg}") for each in _ticks(top, bottom)],
            x_title=x_title,
            y_title=f"{metric.title}: drop" + " in points" * metric.is_percent,
        )
    )


def _padded(low: float, high: float) -> tuple[float, float]:
    margin = 0.09 * (high - low) or 0.1
    return low - margin, high + margin


def _ticks(low: float, high: float) -> list[float]:
    least = (high - low) / _MOST_TICKS
    step = next(x for n in (1, 2, 5, 10) if (x := n * 10 ** math.floor(math.log10(least))) >= least)
    return [step * n for n in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _log_ticks(low: float, high: float) -> list[float]:
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    ticks = [x for power in powers for n in (1, 2, 5) if low <= (x := n * 10.0**power) <= high]
    return _ticks(low, high) if len(ticks) < 3 else ticks[:: math.ceil(len(ticks) / _MOST_TICKS)]
