"""Shrink a trained PyTorch network to a measured budget, and report what the cut cost."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

if _TYPE_CHECKING:
    from secateurs._audit.report import Report
    from secateurs._errors import BudgetError, SecateursError
    from secateurs._pipeline.audit import audit
    from secateurs._pipeline.distill import distill
    from secateurs._pipeline.inspect import Structure, inspect
    from secateurs._pipeline.measure import measure
    from secateurs._pipeline.prune import prune
    from secateurs._pipeline.shrink import shrink
    from secateurs._runtimes.target import Target
    from secateurs._runtimes.timing import Timing
    from secateurs._store.load import load
    from secateurs._store.result import Result
    from secateurs._structure.plan import Plan

__all__ = [
    "BudgetError",
    "Plan",
    "Report",
    "Result",
    "SecateursError",
    "Structure",
    "Target",
    "Timing",
    "audit",
    "distill",
    "inspect",
    "load",
    "measure",
    "prune",
    "shrink",
]

# Imported on first use, so that `import secateurs` and `--help` do not wait for torch.
_HOMES = {
    "BudgetError": "_errors",
    "Plan": "_structure.plan",
    "Report": "_audit.report",
    "Result": "_store.result",
    "SecateursError": "_errors",
    "Structure": "_pipeline.inspect",
    "Target": "_runtimes.target",
    "Timing": "_runtimes.timing",
    "audit": "_pipeline.audit",
    "distill": "_pipeline.distill",
    "inspect": "_pipeline.inspect",
    "load": "_store.load",
    "measure": "_pipeline.measure",
    "prune": "_pipeline.prune",
    "shrink": "_pipeline.shrink",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'secateurs' has no attribute {name!r}")
    return getattr(_import_module(f"secateurs.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
