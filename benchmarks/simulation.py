"""The search on made-up machines, where the best answer is known."""

import sys
from importlib import import_module

from benchmarks.rows import SIMULATION
from benchmarks.store import ROOT

_SEEDS = 300


def names() -> list[str]:
    return list(SIMULATION)


def run(name: str) -> dict:
    sys.path.append(str(ROOT / "tests"))
    trials, (job, noise) = import_module("search_trials"), SIMULATION[name]
    return trials.summary(trials.outcomes(getattr(trials, job), _SEEDS, noise))
