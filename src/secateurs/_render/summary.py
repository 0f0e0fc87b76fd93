"""A report in a few lines."""

from collections.abc import Callable
from typing import Any

from secateurs._render.tables import count, table

_ROWS: dict[str, tuple[str, Callable[[float], str]]] = {
    "accuracy": ("Accuracy", "{:.2%}".format),
    "params": ("Parameters", count),
    "macs": ("MACs", count),
    "size_mb": ("Size", "{:.3f} MB".format),
    "latency_ms": ("Latency", "{:.3f} ms".format),
}


def summary(figures: dict[str, Any]) -> str:
    before, after = figures["original"], figures["candidate"]
    rows = [
        (title, show(before[name]), show(after[name]), _change(name, figures))
        for name, (title, show) in _ROWS.items()
        if name in before and name in after
    ]
    lines = [table(("", "Original", "Result", "Change"), rows, numeric=(1, 2, 3)), ""]
    if "examples" in figures:
        facts = []
        if "churn" in figures:
            facts.append(f"{figures['churn']:.2%} of the predictions changed")
        if "output_error" in figures:
            facts.append(f"the outputs moved by {figures['output_error']:.1%} of their size")
        lines.append(
            f"On {figures['examples']:,} examples, {' and '.join(facts) or 'both models ran'}."
        )
    if target := figures.get("target"):
        low, high = figures["speedup_interval"]
        threads = f"threads={target['threads']}" if "threads" in target else "default threads"
        lines.append(
            f"Timed on {target['runtime']} ({target['device']}, {threads}) with the inputs "
            f"{target['inputs']}. The speed-up's 95% interval is {low:.2f}x to {high:.2f}x."
        )
    return "\n".join([*lines, *figures["notes"]]).rstrip()


def _change(name: str, figures: dict[str, Any]) -> str:
    before, after = figures["original"][name], figures["candidate"][name]
    if name == "accuracy":
        return f"{100 * (after - before):+.2f} points"
    if name == "latency_ms":
        return f"{figures['speedup']:.2f}x as fast"
    return f"{after / before - 1:+.1%}" if before else ""
