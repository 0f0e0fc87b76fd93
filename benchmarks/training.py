"""Pruning to a budget, and then training."""

from dataclasses import replace

from benchmarks import budgets
from benchmarks.rows import TRAINING
from benchmarks.tasks import TASKS, has_data
from benchmarks.training_data import training_data


def names() -> list[str]:
    return list(TRAINING) if has_data("training") else []


def run(name: str) -> dict:
    model, options = TRAINING[name]
    training = training_data(model)
    task = replace(TASKS[model](), calibration=training.pop("data"))
    figures = budgets.shrink_and_measure(model, task, {"methods": "prune"} | options | training, 3)
    return figures | {"minutes": figures["seconds"] / 60}
