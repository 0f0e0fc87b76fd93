"""Shrink a trained PyTorch network to a measured budget, and report what the cut cost."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

if _TYPE_CHECKING:
    from secateurs._api.audit import audit
    from secateurs._api.distill import distill
    from secateurs._api.explore import explore
    from secateurs._api.frontier import Frontier
    from secateurs._api.inspect import Structure, inspect
    from secateurs._api.measure import measure
    from secateurs._api.prune import prune
    from secateurs._api.shrink import shrink
    from secateurs._errors import BudgetError, SecateursError
    from secateurs._graph.surgery.plan import Plan
    from secateurs._report.report import Report
    from secateurs._runtimes.target import Target
    from secateurs._runtimes.timing import Timing
    from secateurs._store.load import load
    from secateurs._store.result import Result

__all__ = [
    "BudgetError",
    "Frontier",
    "Plan",
    "Report",
    "Result",
    "SecateursError",
    "Structure",
    "Target",
    "Timing",
    "audit",
    "distill",
    "explore",
    "inspect",
    "load",
    "measure",
    "prune",
    "shrink",
]

# Imported on first use, so that `import secateurs` and `--help` do not wait for torch.
_HOMES = {
    "BudgetError": "_errors",
    "Frontier": "_api.frontier",
    "Plan": "_graph.surgery.plan",
    "Report": "_report.report",
    "Result": "_store.result",
    "SecateursError": "_errors",
    "Structure": "_api.inspect",
    "Target": "_runtimes.target",
    "Timing": "_runtimes.timing",
    "audit": "_api.audit",
    "distill": "_api.distill",
    "explore": "_api.explore",
    "inspect": "_api.inspect",
    "load": "_store.load",
    "measure": "_api.measure",
    "prune": "_api.prune",
    "shrink": "_api.shrink",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'secateurs' has no attribute {name!r}")
    return getattr(_import_module(f"secateurs.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
