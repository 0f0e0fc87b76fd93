"""Budgets that are multiples of the speed of stock int8, which is timed in the same run."""

import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median

from benchmarks import budgets, judge, stock_int8
from benchmarks.rows import STOCK
from benchmarks.tasks import Task, has_data, load_task, write_photos

_TIMINGS = 10


def names() -> list[str]:
    return list(STOCK) if has_data("the rows beside stock int8") else []


def run(name: str) -> dict:
    task_name, times, options = STOCK[name]
    with ProcessPoolExecutor(1, get_context("spawn")) as apart:  # or its memory would count as ours
        stock = apart.submit(_stock, task_name).result()
    task_name, task = load_task(task_name)
    if "command" in options:
        return {"stock": stock} | _on_the_command_line(task_name, task, options["command"])
    asked = {"speedup": times * max(stock["speedup"], 1), "methods": "auto"}
    figures = budgets.shrink_and_measure(task_name, task, asked | options, _TIMINGS)
    return {
        "stock": stock,
        "asked": asked["speedup"],
        "pass_seconds": budgets.pass_seconds(task),
    } | figures


def _stock(name: str) -> dict:
    return stock_int8.measure(*load_task(name))


def _on_the_command_line(task_name: str, task: Task, arguments: str) -> dict:
    """Shrink from a folder of photographs without labels, as a newcomer would."""
    original_file, before = judge.original(task_name, task)
    with tempfile.TemporaryDirectory() as scratch:
        photos = write_photos(Path(scratch, "photos"))
        program = Path(sys.executable).with_name("secateurs")
        command = [program, "shrink", *arguments.split(), "--data", photos, "-o", "small", "--json"]
        start = time.perf_counter()
        report = json.loads(subprocess.check_output(command, cwd=scratch))
        seconds, file = time.perf_counter() - start, Path(scratch, "small/model.onnx")
        return {
            "original": before,
            "result": judge.file_quality(file, task),
            "speedup": median(judge.speedups(original_file, file, task, _TIMINGS)),
            "size_mb": file.stat().st_size / 1e6,
            "chose": budgets.chosen(report["compression"]),
            "seconds": seconds,
        }
