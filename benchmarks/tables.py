"""The tables of the docs, built from the rows' JSON files."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from benchmarks import rows as defined
from benchmarks.store import ROOT, load_rows

DOCS = ROOT / "docs"

Rows = dict[str, dict]  # figures by the row's name
Table = Iterator[list[str]]  # the header first


def pages() -> dict[Path, str]:
    """Return the text of each page, with every table rebuilt between its two comment marks."""
    texts: dict[Path, str] = {}
    for suite, (page, build) in TABLES.items():
        header, *body = build(load_rows(suite))
        lines = [f"| {' | '.join(cells)} |\n" for cells in (header, ["---"] * len(header), *body)]
        file, mark = DOCS / page, f"<!-- {suite} -->\n"
        before, _, after = (texts.get(file) or file.read_text(encoding="utf-8")).split(mark)
        texts[file] = mark.join([before, f"\n{''.join(lines)}\n", after])
    return texts


def _in_order(rows: Rows, names: Iterable[str]) -> list[tuple[str, dict]]:
    return [(name, rows[name]) for name in names if name in rows]


def _quality(value: float) -> str:
    """Format an accuracy or a perplexity."""
    return f"{value:.2%}" if value <= 1 else f"{value:.2f}"


def _budgets(rows: Rows) -> Table:
    header = ["Model", "Budget", "Original", "Result", "MACs kept", "Speed-up, reported"]
    yield [*header, "Timed again", "Under, within, over", "Time", "One pass", "Peak memory", "CPU"]
    for name, row in _in_order(rows, defined.BUDGETS):
        model, options = defined.BUDGETS[name]
        chose = f", {row['chose']}" if "methods" in options else ""
        yield [
            model,
            _budget_and_minutes(options) + chose,
            _quality(row["original"]),
            f"**{_quality(row['result'])}**",
            f"{row['macs']:.0%}",
            f"{row['reported_speedup']:.2f}x",
            f"{row['speedup']:.2f}x",
            ", ".join(map(str, row.get("timings", {}).values())),
            f"{row['seconds']:.0f} s",
            f"{row['pass_seconds']:.1f} s",
            f"{row['peak_gb']:.1f} GB",
            row["cpu"],
        ]


def _peers(rows: Rows) -> Table:
    def cells(row: dict) -> list[str]:
        costs = f"{row['speedup']:.2f}x", f"{row['macs']:.0%}"
        return [*costs, _quality(row["result"]), f"{100 * row['drop']:.2f}", row["cpu"]]

    yield ["Model", "Budget", "Tool", "Speed-up", "MACs kept", "Result", "Points lost", "CPU"]
    for ours, own in _in_order(load_rows("budgets"), defined.BUDGETS):
        names = [name for name, (compared, _) in defined.PEERS.items() if compared == ours]
        if theirs := _in_order(rows, names):
            model, options = defined.BUDGETS[ours]
            yield [model, f"`{defined.budget_of(options)}`", "**secateurs**", *cells(own)]
        for name, row in theirs:
            peer = defined.PEERS[name][1]
            if "failure" in row:
                yield ["", "", f"{peer}: {row['failure']}", *[""] * 5]
            else:
                yield ["", "", f"{peer}, {row['variant']}", *cells(row)]


def _stock(rows: Rows) -> Table:
    header = ["Model", "Asked", "Original", "Stock int8", "secateurs", "Chose"]
    yield [*header, "Under, within, over", "Time", "Peak memory", "CPU"]
    for name, row in _in_order(rows, defined.STOCK):
        model, times, _ = defined.STOCK[name]
        asked = f"{times} times stock's speed" if times else name.removeprefix(f"{model} ")
        stock, ours = (
            f"{_quality(x['result'])} at {x['speedup']:.2f}x" for x in (row["stock"], row)
        )
        yield [
            model,
            f"`{asked}`" if asked.startswith("--") else asked,
            _quality(row["original"]),
            stock,
            f"**{ours}**" + (f", cosine {row['cosine']:.3f}" if "cosine" in row else ""),
            row["chose"],
            ", ".join(map(str, row.get("timings", {}).values())),
            f"{row['seconds']:.0f} s",
            f"{row['peak_gb']:.1f} GB" if "peak_gb" in row else "",
            row["cpu"],
        ]


def _beside(peer: str, names: Iterable[str], rows: Rows) -> Table:
    yield ["Model", "Original", peer, "secateurs", "Chose", "Time", "CPU"]
    for name, row in _in_order(rows, names):
        stock, ours = (
            f"{_quality(x['result'])} at {x['speedup']:.2f}x" for x in (row["stock"], row)
        )
        time, before = f"{row['seconds']:.0f} s", _quality(row["original"])
        yield [name, before, stock, f"**{ours}**", row["chose"], time, row["cpu"]]


def _gpu(rows: Rows) -> Table:
    yield ["Row", "Eager float32", "By hand", "secateurs", "Times by hand", "Chose", "Time"]
    for name in defined.GPU:
        row, keys = rows.get(name, {}), ("eager_ms", "by_hand_ms", "result_ms")
        speeds = (f"{row[key]:.2f} ms" if key in row else "" for key in keys)
        gain = f"{row['by_hand_ms'] / row['result_ms']:.2f}" if "result_ms" in row else ""
        time = f"{row['seconds']:.0f} s" if row else "Not measured"
        yield [name, *speeds, gain, row.get("chose", ""), time]


def _processes(rows: Rows) -> Table:
    yield ["Model", "Budget", "One process", "Two processes", "Gain", "CPU"]
    for name, row in _in_order(rows, defined.PROCESSES):
        options, runs = defined.PROCESSES[name], (row["one"], row["two"])
        form = "{:.2%}" if "steps" in options else "KL {:.4f}"
        cells = (f"{form.format(x['result'])} in {x['seconds']:.0f} s" for x in runs)
        gain = f"{runs[0]['seconds'] / runs[1]['seconds']:.2f}x"
        yield [name, _budget_and_minutes(options), *cells, gain, row["cpu"]]


def _repeats(rows: Rows) -> Table:
    yield ["Model", "Asked", "Chose", "Speed-up, reported", "Timed again", "Result", "CPU"]
    for name, row in _in_order(rows, defined.REPEATS):
        for run in row["runs"]:
            speeds = f"{run['reported_speedup']:.2f}x", f"{run['speedup']:.2f}x"
            asked, result = f"{row['asked']:.2f}x", _quality(run["result"])
            yield [name, asked, run["chose"], *speeds, result, row["cpu"]]


def _simulation(rows: Rows) -> Table:
    header = [
        "Job",
        "Noise",
        "Two rungs or more too deep",
        "Over twice the loss",
        "Mean excess loss",
    ]
    yield [*header, "Over 3% too slow", "Timings"]
    for name, row in _in_order(rows, defined.SIMULATION):
        job, noise = defined.SIMULATION[name]
        yield [
            job.capitalize(),
            f"{noise:.0%}",
            f"{row['two rungs too deep']:.1%}" * (job == "resizing"),
            f"{row['twice the loss']:.1%}",
            f"{row['mean excess loss']:.2f}x",
            f"{row['over 3% too slow']:.1%}",
            f"{row['timings']:.1f}",
        ]


def _generation(rows: Rows) -> Table:
    header = ["Model", "Runtime", "Tool", "Chose", "Size", "Speed-up", "Tokens a second"]
    header += ["KL, WikiText-2", "KL, Dolly", "LAMBADA", "ARC-Easy"]
    yield [*header, "Time", "Peak memory", "CPU"]
    for name, row in _in_order(rows, defined.GENERATION):
        model, runtime, tool = defined.GENERATION[name]
        if isinstance(tool, dict):
            budget, amount = next(iter(tool.items()))
            asked = f"{amount[0]} times that row's" if isinstance(amount, tuple) else amount
            tool = f"**secateurs**, `{budget}` {asked}"
        if "word_errors" in row:
            quality = [
                "Word errors: {:.2%} before, {:.2%} after".format(*row["word_errors"]),
                *[""] * 3,
            ]
        else:
            quality = [f"{row[key]:.4f}" for key in ("wikitext", "dolly")]
            quality += [f"{row[key]:.0%}" if key in row else "" for key in ("lambada", "arc_easy")]
        costs = [f"{row['size_mb']:.1f} MB", "", ""]
        if "speedup" in row:
            costs[1:] = f"{row['speedup']:.2f}x", f"{row['tokens_per_second']:.0f}"
        own = (
            [f"{row['seconds']:.0f} s", f"{row['peak_gb']:.1f} GB"] if "chose" in row else [""] * 2
        )
        if "unmapped_gb" in row:
            own[1] += f", or {row['unmapped_gb']:.1f} GB without mapped files"
        if "perplexity" in row:
            quality[0] += " (perplexity {ours:.2f}, by `llama-perplexity` {stock:.2f})".format(
                **row["perplexity"]
            )
        yield [model, runtime, tool, row.get("chose", ""), *costs, *quality, *own, row["cpu"]]


def _frontier(rows: Rows) -> Table:
    yield ["Model", "Chose", "Speed-up", "Size", "Original", "Result", "Finished after"]
    for name, row in _in_order(rows, defined.FRONTIER):
        for point in row["points"]:
            costs = f"{point['speedup']:.2f}x", f"{point['size_mb']:.1f} MB"
            quality = _quality(row["original"]), _quality(point["result"])
            yield [name, point["chose"], *costs, *quality, f"{point['seconds']:.0f} s"]
        whole = f"The whole call, where one pass takes {row['pass_seconds']:.0f} s ({row['cpu']})"
        yield [name, whole, *[""] * 4, f"{row['seconds']:.0f} s"]


def _adapted_families(rows: Rows) -> Table:
    yield ["Outcome", "Count", "Families"]
    outcomes: dict[str, list[str]] = {"**Broken**": []}
    for family, row in _in_order(rows, sorted(rows)):
        outcome = "**Broken**" if "failure" in row else row["outcome"]
        outcomes.setdefault(outcome, []).append(family)
    for outcome, families in sorted(outcomes.items(), key=lambda pair: -len(pair[1])):
        yield [outcome, str(len(families)), ", ".join(families)]


def _budget_and_minutes(options: dict) -> str:
    minutes = f", `minutes={options['minutes']}`" if "minutes" in options else ""
    return f"`{defined.budget_of(options)}`{minutes}"


def _training(rows: Rows) -> Table:
    yield ["Model", "Budget", "Steps", "Original", "Result", "Timed again", "Time", "CPU"]
    for name, row in _in_order(rows, defined.TRAINING):
        model, options = defined.TRAINING[name]
        yield [
            model,
            _budget_and_minutes(options),
            f"{options['steps']:,}",
            _quality(row["original"]),
            f"**{_quality(row['result'])}**",
            f"{row['speedup']:.2f}x",
            f"{row['minutes']:.0f} min",
            row["cpu"],
        ]


def _published(rows: Rows) -> Table:
    yield ["Method", "MACs kept", "Result"]
    for name, row in sorted(rows.items(), key=lambda pair: -pair[1]["result"]):
        if "variant" in row:
            title = f"{name}, {row['variant']}, fine-tuned"
        else:
            title = "**The default**" if name == "default" else '`{}="{}"`'.format(*name.split())
        yield [title, f"{row['macs']:.0%}", _quality(row["result"])]


def _recipes(rows: Rows) -> Table:
    columns = ["Accuracy", "Churn", "Worst class", "ECE", "Grave errors", "Under noise"]
    yield ["Recipe", *columns]
    for name, row in _in_order(rows, defined.RECIPES):
        cells = {key: "{mean:.2f} ± {deviation:.2f}".format(**row[key]) for key in columns}
        if claim := defined.RECIPES[name]:
            cells[claim] = f"**{cells[claim]}**"
        yield [f"`{name}`" if claim else "None", *cells.values()]


def _calls(rows: Rows) -> Table:
    lines = {"stock": "Stock script", "shrink": "`shrink`", "estimate": "Its estimate"}
    lines |= {call: f"`{call}`" for call in ("inspect", "audit", "measure")}
    lines |= {"explore": "`explore --minutes 1`", "help": "`--help`", "slip": "A wrong budget"}
    calls = "shrink", "inspect", "audit", "measure", "save", "load"
    by_name = dict(_in_order(rows, defined.CALLS))
    columns = by_name.values()

    def line(label: str, seconds: list[float]) -> list[str]:
        return [label, *(f"{each:.{int(each < 3)}f} s" for each in seconds)]

    yield ["", *by_name]
    yield ["**`shrink` over stock**", *(f"{x['shrink'] / x['stock']:.1f}" for x in columns)]
    for key, label in lines.items():
        label, *cells = line(label, [each[key] for each in columns])
        refusals = (f"{key}_refused" in each for each in columns)
        yield [label, *(x + ", refused" * y for x, y in zip(cells, refusals, strict=True))]
    for key, label in ({"import": "import secateurs"} | {x: f"{x}()" for x in calls}).items():
        yield line(f"`{label}`", [each["python"][key] for each in columns])
    yield ["CPU", *(each["cpu"] for each in columns)]


def _jobs(rows: Rows) -> Table:
    yield ["Model", "Speed-up", "Parameters kept", "Quality"]
    for name, row in _in_order(rows, defined.JOBS):
        yield [name, f"{row['speedup']:.2f}x", f"{row['params']:.0%}", row["quality"]]


def _families(rows: Rows) -> Table:
    yield ["Family", "Model", "Parameters removed", "Checks", "Why not more"]
    enough = sum(row["removed"] >= defined.FAMILY_GOAL for row in rows.values())
    broken = sum("failure" in row for row in rows.values())
    totals = f"**{enough} lose {defined.FAMILY_GOAL:.0%}**", f"**{broken} broken**"
    yield [f"**All {len(rows)}**", "", *totals, ""]
    for family, row in _in_order(rows, sorted(rows)):
        options = "".join(f", {name}={value}" for name, value in row["options"].items())
        checks = f"**broken**: {row['failure']}" if "failure" in row else "pass"
        model, removed = f"`{row['model']}`{options}", f"{row['removed']:.0%}"
        yield [family, model, removed, checks, row.get("reason", "")]


# Each suite is a module of this package, with the functions `names` and `run`.
TABLES: dict[str, tuple[str, Callable[[Rows], Table]]] = {
    "stock": ("benchmarks.md", _stock),
    "repeats": ("benchmarks.md", _repeats),
    "simulation": ("benchmarks.md", _simulation),
    "generation": ("benchmarks.md", _generation),
    "pytorch": ("benchmarks.md", partial(_beside, "By hand", defined.PYTORCH)),
    "gpu": ("benchmarks.md", _gpu),
    "litert": ("benchmarks.md", partial(_beside, "Stock int8", defined.LITERT)),
    "processes": ("benchmarks.md", _processes),
    "frontier": ("benchmarks.md", _frontier),
    "budgets": ("benchmarks.md", _budgets),
    "peers": ("benchmarks.md", _peers),
    "training": ("benchmarks.md", _training),
    "published": ("benchmarks.md", _published),
    "recipes": ("benchmarks.md", _recipes),
    "calls": ("benchmarks.md", _calls),
    "jobs": ("deployment.md", _jobs),
    "families": ("timm.md", _families),
    "adapted_families": ("timm.md", _adapted_families),
}
