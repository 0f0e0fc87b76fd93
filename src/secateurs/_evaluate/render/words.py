"""A report's figures in plain words, for a terminal and a page alike."""

from collections.abc import Sequence
from typing import Any

from secateurs._evaluate.render.tables import count

Figures = dict[str, Any]

SHARES = {
    "accuracy": "Accuracy",
    "agreement": "Agreement",
    "balanced_accuracy": "Balanced accuracy",
    "top5": "Top-5 accuracy",
    "f1": "F1",
    "iou": "IoU",
    "recall@10": "Recall@10",
    "ece": "Calibration error",
}
NUMBERS = {
    "perplexity": "Perplexity",
    "r2": "R²",
    "rmse": "RMSE",
    "mae": "MAE",
    "mse": "MSE",
    "cosine": "Cosine",
    "nll": "NLL",
    "divergence": "Divergence",
}
_LOWER_IS_BETTER = ("perplexity", "rmse", "mae", "mse", "nll", "divergence")
_MOST_NAMED = 8


def title(name: str) -> str:
    return SHARES.get(name) or NUMBERS.get(name) or name


def verdict_metric(figures: Figures) -> str:
    """A function's name must not be taken for the built-in metric of that name."""
    name = figures.get("metric_name", "metric")
    return f"{name}()" if figures.get("metric_is_function") else name


def value(name: str, number: float | None) -> str:
    if number is None:
        return "n/a"
    return (
        f"{number:.2%}"
        if name in SHARES
        else f"{number:,.0f}"
        if abs(number) >= 1e4
        else f"{number:#.4g}".rstrip(".")
    )


def amount(name: str, difference: float, sign: str = "+", unit: bool = True) -> str:
    if name not in SHARES:
        return f"{difference + 0:{sign}.3g}"
    return f"{100 * difference + 0:{sign}.2f}" + " points" * unit


def as_change(name: str, drop: float) -> float:
    return drop if name in _LOWER_IS_BETTER else 0 - drop


def change_interval(name: str, drops: Sequence[float] | None) -> str:
    ends = sorted(as_change(name, drop) for drop in drops or ())
    return " to ".join(amount(name, end, unit=False) for end in ends)


def cost(name: str, number: float) -> str:
    return (
        count(number)
        if name in ("params", "macs")
        else f"{number:.3f} {'MB' if name == 'size_mb' else 'ms'}"
    )


def class_name(figures: Figures, number: int) -> str:
    return figures.get("class_names", {}).get(str(number), f"class {number}")


def verdict(figures: Figures) -> str:
    """What follows the word "pass", "fail" or "undecided"."""
    name, outcome = verdict_metric(figures), figures["verdict"]
    if "drop" not in figures:
        return "The metric could not be measured for both models. See the notes."
    drop, limit = figures["drop"], amount(name, figures["max_drop"], "")
    moved = f"{'rose' if as_change(name, drop) > 0 else 'fell'} by {amount(name, abs(drop), '')}"
    text = f"{title(name)} {moved if drop else 'did not change'}"
    if "drop_bounds" not in figures:
        return f"{text}, and the limit for a loss is {limit}. There is no interval."
    text += f" (95% interval {change_interval(name, figures['drop_interval'])})."
    low, high = (amount(name, each, "") for each in figures["drop_bounds"])
    if outcome == "fail" and figures["drop_bounds"][0] <= figures["max_drop"]:
        return f"{text} But some outputs are not numbers."
    if outcome == "fail":
        return f"{text} With 95% confidence the loss is at least {low}; the limit is {limit}."
    if outcome == "pass":
        loss = f"the loss is at most {high}" if figures["drop_bounds"][1] > 0 else "nothing is lost"
        return f"{text} With 95% confidence {loss}; the limit is {limit}."
    text += f" The loss may lie on either side of the limit of {limit}."
    if needed := figures.get("examples_needed"):
        text += f" About {needed:,} examples would decide it."
    return text


def harm(figures: Figures) -> list[str]:
    classes = [class_name(figures, number) for number in figures.get("harmed_classes", ())]
    groups = [
        f"{each['name']} {group['group']}"
        for each in figures.get("subgroups", ())
        for group in each["groups"]
        if group.get("harmed")
    ]
    kinds = {"classes": classes, "groups": groups}
    return [f"Harmed {kind}: {_listed(names)}." for kind, names in kinds.items() if names]


def facts(figures: Figures) -> list[str]:
    """What the figures rest on, a sentence each."""
    lines = []
    if "examples" in figures:
        seen = []
        if "churn" in figures:
            seen.append(f"{figures['churn']:.2%} of the predictions changed")
        if "output_error" in figures:
            seen.append(f"the outputs moved by {figures['output_error']:.1%} of their size")
        lines.append(
            f"On {figures['examples']:,} examples, {' and '.join(seen) or 'both models ran'}."
        )
    if flips := figures.get("flips"):
        kinds = (f"{number:,} from {kind.replace('_', ' ')}" for kind, number in flips.items())
        lines.append(f"Predictions that changed: {', '.join(kinds)}.")
    elif "divergence" in figures:
        lines.append(
            f"The mean KL divergence from the original is {figures['divergence']:.3g} nats."
        )
    if "classes" in figures and not figures["harmed_classes"]:
        lines.append("No class was harmed by more than chance explains.")
    if made := figures.get("compression"):
        lines.append(_compression(made))
    if training := figures.get("training"):
        recipes = f", with {', '.join(training['recipes'])}" if training["recipes"] else ""
        lines.append(f"It was trained for {training['steps']:,} steps{recipes}.")
    target = figures.get("target", {})
    if "budget_met" in figures and figures.get("budget"):
        asked = ", ".join(f"{name}={number:g}" for name, number in figures["budget"].items())
        outcome = "met" if figures["budget_met"] else "not met"
        is_timed = not figures["budget"].keys().isdisjoint(("speedup", "latency_ms"))
        tense = "is predicted to be" if is_timed and target.get("predicted") else "was"
        lines.append(f"The budget {asked} {tense} {outcome}.")
    return [*lines, _timing(figures, target)] if target else lines


def _timing(figures: Figures, target: Figures) -> str:
    threads = f"threads={target['threads']}" if "threads" in target else "default threads"
    timed = f"{target['function']}()" if "function" in target else f"the inputs {target['inputs']}"
    where = f"{target['runtime']} ({target['device']}, {threads}) with {timed}"
    if target.get("predicted"):
        return (
            f"Times are predicted, not measured: for {where}, from a profile of another machine "
            f"({target['cpu']}). To measure them there, run `on_device.py check`."
        )
    cpu = f", on {target['cpu']} ({', '.join(target['cpu_features'])})" if "cpu" in target else ""
    low, high = figures["speedup_interval"]
    return f"Timed on {where}{cpu}. The speed-up's 95% interval is {low:.2f}x to {high:.2f}x."


def _compression(made: Figures) -> str:
    parts = [f"Methods: {', '.join(made.get('methods', ())) or 'none'}."]
    if made.get("quantization"):
        parts.append(f"Quantization: {made['quantization']}.")
    if made.get("float_layers"):
        parts.append(f"Kept in float: {_listed(made['float_layers'])}.")
    if made.get("factored"):
        parts.append(
            f"Factored: {_listed([f'{n} (rank {r})' for n, r in made['factored'].items()])}."
        )
    return " ".join(parts)


def _listed(names: Sequence[str]) -> str:
    rest = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {rest:,} more" if rest > 0 else "")
