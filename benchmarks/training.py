"""Pruning to a budget, and then training."""

from dataclasses import replace

import numpy as np

from benchmarks import budgets, judge
from benchmarks.lessons import training_data
from benchmarks.tasks import TASKS, has_data

ROWS = {
    budgets.row_name(*row): row
    for row in [
        ("ResNet-56", {"macs": 0.5, "steps": 1500}),
        ("ResNet-56", {"macs": 0.33, "steps": 1500}),
        ("DistilBERT", {"speedup": 5, "steps": 300}),
        ("ResNet-18", {"speedup": 1.3, "steps": 150}),
    ]
}


def names() -> list[str]:
    return list(ROWS) if has_data("training") else []


def run(name: str) -> dict:
    model, options = ROWS[name]
    lesson = training_data(model)
    task = replace(TASKS[model](), calibration=lesson.pop("data"))
    return budgets.shrunk(model, task, options | lesson, 3)


def table(rows: dict[str, dict]) -> list[list[str]]:
    return [["Model", "Budget", "Steps", "Original", "Result", "Timed again", "Time"]] + [
        [
            ROWS[name][0],
            f"`{name.split()[1]}`",
            f"{ROWS[name][1]['steps']:,}",
            judge.shown(row["original"]),
            f"**{judge.shown(row['result'])}**",
            f"{np.median(row['speedups']):.2f}x",
            f"{row['seconds'] / 60:.0f} min",
        ]
        for name, row in rows.items()
    ]
