"""Pruning trained models to a budget."""

import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch

import secateurs as sec
from benchmarks import judge
from benchmarks.store import peak_gb
from benchmarks.tasks import TASKS, Task, has_data

_FACTORED = {"methods": ("prune", "lowrank")}


def row_name(task: str, options: dict) -> str:
    name, value = next(iter(options.items()))
    return f"{task} {name}={value}" + " lowrank" * (_FACTORED.items() <= options.items())


ROWS = {
    row_name(*row): row
    for row in [
        ("ResNet-56", {"macs": 0.5}),
        ("ResNet-56", {"macs": 0.5} | _FACTORED),
        ("ResNet-56", {"macs": 0.33}),
        ("ResNet-56", {"macs": 0.2}),
        ("ResNet-56", {"speedup": 1.5}),
        ("ResNet-50", {"speedup": 1.5}),
        ("ResNet-50", {"speedup": 1.5} | _FACTORED),
        ("ResNet-50", {"speedup": 2}),
        ("DistilBERT", {"speedup": 3}),
        ("DistilBERT", {"speedup": 3} | _FACTORED),
        ("ViT-B/16", {"speedup": 1.5}),
        ("ViT-B/16", {"speedup": 1.5} | _FACTORED),
        ("GPT-2", {"params": 0.83}),
        ("GPT-2", {"params": 0.83} | _FACTORED),
    ]
}


def names() -> list[str]:
    return list(ROWS) if has_data("the budgets") else []


def run(name: str) -> dict:
    task_name, budget = ROWS[name]
    task = TASKS[task_name]()
    figures = shrunk(task_name, task, budget, 10 if "speedup" in budget else 3)
    return figures | {"pass_seconds": _pass_seconds(task)}


def shrunk(task_name: str, task: Task, options: dict, processes: int) -> dict:
    # Unless the search needs held-out data, one example keeps the evaluation out of the time.
    options = {"eval_data": [task.timed], "target": sec.Target(inputs=task.timed)} | options
    start = time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        result = sec.shrink(task.model, task.calibration, **options)
    seconds = time.perf_counter() - start
    peak = peak_gb()
    report = result.report.to_dict()

    original_file, before = judge.original(task_name, task)
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        result.save(scratch)
        file, reloaded = Path(scratch, "model.onnx"), sec.load(scratch, task.model)
        outputs = [judge.logits(model(**task.timed)) for model in (result.model, reloaded)]
        assert torch.equal(*outputs), "the saved folder does not give the same model back"
        return {
            "original": before,
            "result": judge.file_quality(file, task),
            "speedups": judge.speedups(original_file, file, task, processes),
            "size_mb": file.stat().st_size / 1e6,
            "seconds": seconds,
            "peak_gb": peak,
            "macs": report["candidate"]["macs"] / report["original"]["macs"],
            "reported_speedup": report["speedup"],
            "compression": report.get("compression"),
        }


def _pass_seconds(task: Task) -> float:
    """Of one forward pass over the calibration data, from every eighth batch."""
    start = time.perf_counter()
    with torch.no_grad():
        for batch in task.calibration[3::8]:
            task.model(**batch)
    return (time.perf_counter() - start) * len(task.calibration) / len(task.calibration[3::8])


def table(rows: dict[str, dict]) -> list[list[str]]:
    header = ["Model", "Budget", "Original", "Result", "MACs kept", "Speed-up, reported"]
    header += ["Timed again", "Under, within, over", "Time", "One pass", "Peak memory"]
    return [header] + [
        [
            ROWS[name][0],
            f"`{name.split()[1]}`" + f", {chosen(row)}" * name.endswith("lowrank"),
            judge.shown(row["original"]),
            f"**{judge.shown(row['result'])}**",
            f"{row['macs']:.0%}",
            f"{row['reported_speedup']:.2f}x",
            f"{np.median(row['speedups']):.2f}x",
            _landings(row["speedups"], ROWS[name][1].get("speedup")),
            f"{row['seconds']:.0f} s",
            f"{row['pass_seconds']:.1f} s",
            f"{row['peak_gb']:.1f} GB",
        ]
        for name, row in rows.items()
    ]


def chosen(row: dict) -> str:
    compression = row.get("compression") or {}
    factored, floats = (len(compression.get(key, ())) for key in ("factored", "float_layers"))
    parts = ["pruned"] * ("prune" in compression.get("methods", ()))
    parts += [f"{factored} layers factored"] * bool(factored)
    parts += filter(None, [compression.get("quantization")])
    return ", ".join(parts + [f"{floats} layers in float"] * bool(floats))


def _landings(speedups: list[float], asked: float | None) -> str:
    if asked is None:
        return ""
    counts, _ = np.histogram(np.divide(speedups, asked), [0, 1, 1.1, np.inf])
    return ", ".join(map(str, counts))
