"""The recipes of docs/deployment.md. Each module sets one up, follows it and judges the result."""

import tempfile
from contextlib import chdir
from importlib import import_module

import torch

from benchmarks.rows import JOBS


def names() -> list[str]:
    return list(JOBS) if import_module("benchmarks.tasks").has_data("the jobs") else []


def run(name: str, quick: bool = False) -> dict:
    """Run one job. A quick run has tiny models and counted budgets, and needs no outside data."""
    module, model = JOBS[name]
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        return import_module(f"benchmarks.jobs.{module}").run(model, quick)
