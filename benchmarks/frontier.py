"""`explore` as a user calls it, with each of its results then measured on the test set."""

import json
import time
from statistics import median

import secateurs as sec
from benchmarks import budgets, judge
from benchmarks.rows import FRONTIER
from benchmarks.tasks import TASKS, has_data


def names() -> list[str]:
    return list(FRONTIER) if has_data("the frontier") else []


def run(name: str) -> dict:
    task, start = TASKS[name](), time.time()
    frontier = sec.explore(task.model, task.calibration, **FRONTIER[name])
    seconds, points = time.time() - start, []
    original_file, before = judge.original(name, task)
    for file in (each._path / "model.onnx" for each in frontier.results):
        report = json.loads(file.with_name("report.json").read_bytes())
        point = {
            "chose": budgets.chosen(report["compression"]),
            "speedup": median(judge.speedups(original_file, file, task, 1)),
            "size_mb": file.stat().st_size / 1e6,
            "result": judge.file_quality(file, task),
            "seconds": file.with_name("report.json").stat().st_mtime - start,
        }
        points.append(point)
    points.sort(key=lambda point: point["speedup"])
    times = {"seconds": seconds, "pass_seconds": budgets.pass_seconds(task)}
    return {"original": before, "points": points} | times
