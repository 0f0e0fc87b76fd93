"""Capturing code that skips empty work, such as `if routed.any():` in a loop over experts.

A graph cannot hold such a branch. It needs none if doing the work on no rows gives the same
outputs, so the skip is left out only where a call that skips has shown that.
"""

import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from secateurs._data import trees
from secateurs._data.calls import Call
from secateurs._data.closeness import close
from secateurs._runtimes.onnxruntime.axes import outputs_if_accepted

CodePosition = tuple[Any, int]  # a code object, and an instruction in it

_MOST_FORCED = 100_000  # a forced `while` would never end


class ForcedBranches(TorchFunctionMode):
    """Forces the given conditions on tensors, and lets a capture assume that selections have rows.

    It also records the other conditions' outcomes, and which selections were ever empty.
    """

    def __init__(self, forced: Mapping[CodePosition, bool]) -> None:
        super().__init__()
        self._forced, self._counts = forced, Counter[CodePosition]()
        self.outcomes: set[tuple[CodePosition, bool]] = set()
        self.was_empty: dict[CodePosition, bool] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, caller = getattr(func, "__name__", ""), sys._getframe(1)
        position = caller.f_code, caller.f_lasti
        if name == "__bool__" and position in self._forced:
            self._counts[position] += 1
            if self._counts[position] > _MOST_FORCED:
                raise RuntimeError("a loop runs until its tensors meet a condition")
            return self._forced[position]
        if name == "__len__" and _depends_on_values(args[0].shape[0]):
            return 1  # for a test of emptiness; any other use fails the comparison
        result = func(*args, **(kwargs or {}))
        if name == "__bool__":
            self.outcomes.add((position, result))
        elif _selects_rows(name, args):
            selected = trees.tensors(result)[0]
            for size in filter(_depends_on_values, selected.shape):
                torch._check(size > 0)
            if not torch.compiler.is_exporting():
                self.was_empty[position] = self.was_empty.get(position) or not selected.numel()
        return result


def harmless_branches(model: nn.Module, calls: Sequence[Call]) -> dict[CodePosition, bool] | None:
    """Return the outcome to force at each condition, or None if the calls justify no forcing."""

    def run(forced: Mapping[CodePosition, bool]) -> tuple[ForcedBranches, list[Tensor]]:
        with ForcedBranches(forced) as mode:
            return mode, [each for call in calls for each in outputs_if_accepted(model, call)]

    def is_unchanged(outputs: list[Tensor]) -> bool:
        return len(outputs) == len(expected) and all(map(close, outputs, expected))

    natural, expected = run({})
    if not natural.was_empty:
        return None
    forced = {}
    for position in {position for position, _ in natural.outcomes}:
        opposites = (not outcome for where, outcome in natural.outcomes if where == position)
        value = next((v for v in opposites if is_unchanged(run({position: v})[1])), None)
        if value is None:
            return None
        forced[position] = value
    last, outputs = run(forced)
    is_shown = all(last.was_empty.values()) and not last.outcomes
    return forced if is_shown and is_unchanged(outputs) else None


def _selects_rows(name: str, args: tuple[Any, ...]) -> bool:
    """Return whether the values of its inputs decide the length of a function's result."""
    if name == "__getitem__":
        return any(index.dtype == torch.bool for index in trees.tensors(args[1]))
    return name in ("nonzero", "argwhere") or (name == "where" and len(args) == 1)


def _depends_on_values(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and size.node.hint is None
