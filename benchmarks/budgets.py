"""Pruning trained models to a budget."""

import re
import tempfile
import time
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch

import secateurs as sec
from benchmarks import judge
from benchmarks.machine import peak_gb
from benchmarks.rows import BUDGETS
from benchmarks.tasks import TASKS, Task, has_data

# The gist of each sentence in a report's `changes`.
_GIST = re.compile(r"[\d, x]*\d of [\d, x]+\w+|\d+ tokens fall to \d+")
_FILES = {"onnxruntime": ["model.onnx"], "openvino": ["openvino_model.xml", "openvino_model.bin"]}


def names() -> list[str]:
    return list(BUDGETS) if has_data("the budgets") else []


def run(name: str) -> dict:
    task_name, budget = BUDGETS[name]
    task = TASKS[task_name]()
    figures = shrink_and_measure(
        task_name, task, {"methods": "prune"} | budget, 10 if "speedup" in budget else 3
    )
    return figures | {"pass_seconds": pass_seconds(task)}


def shrink_and_measure(task_name: str, task: Task, options: dict, processes: int) -> dict:
    """Shrink the task's model, and measure the saved file, timing it in so many new processes."""
    # Unless the search needs held-out data, one example keeps the evaluation out of the time.
    target = sec.Target(runtime=task.runtime, inputs=task.timed)
    options = {"eval_data": [task.timed], "target": target} | options
    given = judge.flexible_export(task_name, task) if task.is_file else task.model
    start = time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        result = closest(partial(sec.shrink, given, task.calibration, **options))
    seconds = time.perf_counter() - start
    peak = peak_gb()
    report = result.report.to_dict()

    original_file, before = judge.original(task_name, task)
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        result.save(scratch)
        files, reloaded = [Path(scratch, x) for x in _FILES[task.runtime]], sec.load(scratch, given)
        file, outputs = files[0], [model(**task.timed) for model in (result.model, reloaded)]
        torch.testing.assert_close(*map(judge.logits, outputs), rtol=0, atol=0)
        judged = replace(task, tokenizer=result.tokenizer) if result.tokenizer else task
        after, extra = judge.file_quality(file, judged), {}
        if task.tokenizer:
            old = judge.embeddings(lambda batch: task.model(**batch), task)
            new = judge.embeddings(judge.one_by_one(file), judged)
            extra = {"cosine": torch.cosine_similarity(old, new).mean().item()}
        speedups = judge.speedups(original_file, file, task, processes)
        size_mb = sum(each.stat().st_size for each in files) / 1e6
    figures = extra | {
        "original": before,
        "result": after,
        "drop": judge.drop(before, after, task),
        "speedup": median(speedups),
        "reported_speedup": report["speedup"],
        "size_mb": size_mb,
        "macs": report["candidate"]["macs"] / report["original"]["macs"],
        "chose": chosen(report.get("compression") or {}),
        "seconds": seconds,
        "peak_gb": peak,
    }
    if "speedup" in options:
        figures["timings"] = _count_timings(speedups, options["speedup"])
    return figures


def closest(shrink) -> sec.Result:
    """A missed budget is a result too, which its row shows."""
    try:
        return shrink()
    except sec.BudgetError as error:
        return error.best


def pass_seconds(task: Task) -> float:
    """Estimate the time of one forward pass over the calibration data, from a sample of it."""
    start, sample = time.perf_counter(), task.calibration[3 :: max(len(task.calibration) // 12, 4)]
    with torch.no_grad():
        for batch in sample:
            task.model(**batch)
    return (time.perf_counter() - start) * len(task.calibration) / len(sample)


def chosen(compression: dict) -> str:
    """Describe the methods that the search chose, from the report's `compression`."""
    factored, floats = (len(compression.get(key, ())) for key in ("factored", "float_layers"))
    parts = ["pruned"] * ("prune" in compression.get("methods", ()))
    parts += [f"{factored} layers factored"] * bool(factored)
    parts += [
        each[0].strip() if (each := _GIST.search(sentence)) else "unread rows skipped"
        for sentence in compression.get("changes", ())
    ]
    parts += filter(None, [compression.get("quantization")])
    return ", ".join(parts + [f"{floats} layers in float"] * bool(floats))


def _count_timings(speedups: list[float], budget: float) -> dict[str, int]:
    """Count the timings that are over 3% below the budget, up to 15% above it, and higher."""
    counts, _ = np.histogram(np.divide(speedups, budget), [0, 0.97, 1.15, np.inf])
    return dict(zip(("under", "within", "over"), counts.tolist(), strict=True))
