"""The two models of an audit, each a module or an ONNX file."""

import copy
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from secateurs._audit.own_inputs import RereadCall, own_outputs
from secateurs._data import trees
from secateurs._data.calls import Call, Forward, checked_outputs
from secateurs._data.devices import with_float64
from secateurs._data.models import own_copy, throwaway, unwrapped
from secateurs._data.references import rebound_copy
from secateurs._errors import SecateursError
from secateurs._fit.precision import quick_exact_products
from secateurs._runtimes.protocol import FileModule
from secateurs._runtimes.registry import default_target, open_file
from secateurs._runtimes.target import Target

_MOST_BYTES_COPIED = 200e6  # a larger model in eval mode shares its weights with the caller's


@dataclass(frozen=True, eq=False)
class Subject:
    """One of the two audited models. An ONNX file is wrapped in a module."""

    side: str  # "original" or "candidate"
    module: nn.Module
    forward: Forward | None

    @property
    def is_file(self) -> bool:
        return isinstance(self.module, FileModule)

    @cached_property
    def placement(self) -> tuple[torch.device, torch.dtype | None]:
        """The model's device, and its floating type if it has just one."""
        weights = [each for each in self.module.parameters() if each.is_floating_point()]
        types = {each.dtype for each in weights}
        device = weights[0].device if weights else torch.device("cpu")
        return device, types.pop() if len(types) == 1 else None

    def adapted(self, call: Call) -> Call:
        """Move a call's inputs to this model's device and floating type."""
        if isinstance(call, RereadCall):
            call = call.for_original() if self.side == "original" else call.for_candidate()
        device, dtype = self.placement
        moved = trees.mapped(lambda t: t.to(device, dtype if t.is_floating_point() else None), call)
        return replace(moved, forward=self.forward)

    def __call__(self, call: Call) -> list[Tensor]:
        if isinstance(call, RereadCall) and self.side == "candidate":
            return own_outputs(self, call)
        try:
            with quick_exact_products(self.module):
                return checked_outputs(self.adapted(call), self.module)
        except SecateursError as error:
            message = str(error).replace("The model", f"The {self.side}", 1)
            raise SecateursError(message) from error.__cause__

    def disposable(self, like: Any) -> nn.Module:
        """Return a copy that a metric function may change.

        An ONNX file returns its outputs in the structure of `like`, if they fit it.
        """
        if isinstance(self.module, FileModule):
            return self.module.returning(like)
        return rebound_copy(throwaway(self.module), {})


def open_subjects(
    original: Any, candidate: Any, forward: Forward | None, target: Target | None
) -> list[Subject]:
    given = {"original": original, "candidate": candidate}
    target = target or default_target([original, candidate])
    modules = {side: _module(side, model, target) for side, model in given.items()}
    # Beside a module, a file is assumed to be the export of what `forward` does.
    all_files = all(isinstance(module, FileModule) for module in modules.values())
    return [
        Subject(side, module, None if isinstance(module, FileModule) and not all_files else forward)
        for side, module in modules.items()
    ]


def _module(side: str, model: Any, target: Target) -> nn.Module:
    if isinstance(model, str | PathLike):
        return open_file(Path(model), target)
    if not isinstance(model, nn.Module):
        raise SecateursError(
            f"The {side} must be a torch.nn.Module or the path of an ONNX file, but got a "
            f"{type(model).__name__}. Of a Result, pass its .model or the saved model.onnx."
        )
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        return with_float64(copy.deepcopy(model).eval())
    weights = [
        each for each in model.parameters() if not (nn.parameter.is_lazy(each) or each.is_meta)
    ]
    is_large = sum(each.nbytes for each in weights) > _MOST_BYTES_COPIED
    if is_large and not any(module.training for module in model.modules()):
        return with_float64(throwaway(unwrapped(model)))
    return with_float64(own_copy(model))
