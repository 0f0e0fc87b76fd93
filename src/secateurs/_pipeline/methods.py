"""What `methods=` allows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from secateurs._errors import SecateursError
from secateurs._runtimes.target import Target


@dataclass(frozen=True)
class Methods:
    prune: bool = False
    lowrank: bool = False
    int8: bool = False
    int4: bool = False

    @property
    def cuts(self) -> bool:
        return self.prune or self.lowrank

    @property
    def quantizes(self) -> bool:
        return self.int8 or self.int4


def read_methods(given: Any, known: Sequence[str] = tuple(vars(Methods()))) -> Methods:
    is_several = isinstance(given, Iterable) and not isinstance(given, str)
    names = list(given) if is_several else [given]
    if not names or any(name not in known for name in names):
        raise SecateursError(f"methods takes one or more of {tuple(known)}, but got {given!r}.")
    return Methods(**dict.fromkeys(names, True))


def require_runnable(methods: Methods, target: Target, counted: bool) -> None:
    """`counted` says whether the budget is in MACs or parameters."""
    name = "int8" if methods.int8 else "int4"
    if methods.quantizes and target.runtime == "torch":
        raise SecateursError(
            f"{name} lives only in the ONNX file, so it cannot run with runtime='torch'. "
            "Measure on onnxruntime, or keep to the methods 'prune' and 'lowrank'."
        )
    if methods.quantizes and torch.device(target.device).type != "cpu":
        raise SecateursError(
            f"{name} is written for ONNX Runtime's CPU kernels, so it cannot be measured on "
            f"'{target.device}'. Keep to the methods 'prune' and 'lowrank'."
        )
    if counted and not methods.cuts:
        raise SecateursError(
            f"{name} changes neither MACs nor parameters. Add 'prune' or 'lowrank' to methods, "
            "or ask for speedup, latency_ms, size_mb or max_drop."
        )
