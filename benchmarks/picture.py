"""The pictures in the docs: accuracy against measured speed-up."""

import numpy as np
from matplotlib.figure import Figure

from benchmarks.rows import BUDGETS, PEERS
from benchmarks.store import ROOT, load_rows

_MODELS = ("ResNet-56", "ResNet-50", "DistilBERT")
_STYLES = {
    "secateurs": ("#1b7837", "o", "-"),
    "secateurs, MAC budget": ("#7fbf7b", "o", "--"),
    "Torch-Pruning": ("#b35806", "s", ":"),
    "torch-kirigami": ("#542788", "^", ":"),
    "FastNAS": ("#2166ac", "v", ":"),
}


def _points() -> list[tuple[str, str, dict]]:
    """Return the model, the tool and the figures of each pruning row, with our own rows first."""
    ours, theirs, points = load_rows("budgets"), load_rows("peers"), []
    for name, (model, options) in BUDGETS.items():
        if name in ours and not options.keys() & {"methods", "minutes"}:
            points.append((model, "secateurs" + ", MAC budget" * ("macs" in options), ours[name]))
    for name, (compared, peer) in PEERS.items():
        if name in theirs and "failure" not in theirs[name]:
            points.append((BUDGETS[compared][0], peer, theirs[name]))
    return points


def draw() -> None:
    _draw_pruning()
    if row := load_rows("frontier").get("ResNet-50"):
        _draw_frontier(row)


def _draw_frontier(row: dict) -> None:
    figure = Figure((7.5, 3.3), layout="constrained")
    axes, points = figure.subplots(), [x for x in row["points"] if x["speedup"] > 1.2]
    places = [(1, 100 * row["original"]), *((x["speedup"], 100 * x["result"]) for x in points)]
    axes.plot(*np.transpose(places), "o-", color=_STYLES["secateurs"][0], label="secateurs explore")
    axes.annotate("original", places[0], (0, -15), textcoords="offset points", ha="center")
    stock = load_rows("stock")["ResNet-50 1.5"]["stock"]
    place = stock["speedup"], 100 * stock["result"]
    axes.plot(*place, "s", color="#b35806", fillstyle="none", label="int8 by ONNX Runtime")
    title = "ResNet-50 on two CPU cores, without labels or training"
    axes.set(title=title, xlabel="Measured speed-up", ylabel="Test accuracy (%)", xlim=0.2)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower center")
    figure.savefig(ROOT / "docs/frontier.png", dpi=110)


def _draw_pruning() -> None:
    points = _points()
    models = [x for x in _MODELS if any(name == x and "original" in row for name, _, row in points)]
    figure, legend = Figure((4 + 2 * len(models), 3.8), layout="constrained"), {}
    for model, axes in zip(models, figure.subplots(1, len(models), squeeze=False)[0], strict=True):
        own = [(tool, row) for name, tool, row in points if name == model]
        for tool in dict.fromkeys([*_STYLES, *(tool for tool, _ in own)]):
            rows = [row for name, row in own if name == tool]
            places = sorted((row["speedup"], 100 * row["result"]) for row in rows)
            if places and tool in _STYLES:
                color, marker, line = _STYLES[tool]
                (legend[tool],) = axes.plot(*np.transpose(places), marker + line, color=color)
            elif places:
                axes.plot(*places[0], "*", color="black")
                axes.annotate(
                    f"stock {tool}", places[0], (2, -12), textcoords="offset points", ha="right"
                )
        if own:
            legend["original"] = axes.axhline(100 * own[0][1]["original"], color="grey", lw=0.8)
            axes.set_xlim(0.7, 1.15 * axes.get_xlim()[1])
        axes.set(title=model, xlabel="Measured speed-up")
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("Test accuracy (%)")
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(ROOT / "docs/accuracy.png", dpi=110)
