"""Checking that a copy of the user's model computes what the model does, and does so alone."""

import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from secateurs._data import trees
from secateurs._data.calls import Call
from secateurs._data.closeness import close
from secateurs._data.isolation import isolated, quiet
from secateurs._data.models import own_copy, unwrapped
from secateurs._data.references import parts_of
from secateurs._errors import SecateursError, summarise

_CONTAINERS = (dict, OrderedDict, defaultdict, list, set)


def require_faithful_copy(model: nn.Module, call: Call) -> None:
    """Raise an error if a copy gives other outputs than the model, or depends on the model."""
    model = unwrapped(model)
    parts = list(parts_of(model).values())
    if any(map(_may_not_copy, parts)) and (difference := _difference(model, parts, call)):
        raise SecateursError(
            f"secateurs works on a copy of the model, but the copy {difference}. The usual cause "
            "is a hook or function that reaches the original through a global variable or a weak "
            "reference. Use a method of the module as the hook, or return the value from forward."
        )


def _may_not_copy(part: Any) -> bool:
    """Whether `deepcopy` might share or change this part. Other models need not be run."""
    if isinstance(part, nn.Module):
        return hasattr(part, "__deepcopy__")
    return isinstance(part, weakref.ProxyTypes) or callable(part)


def _difference(model: nn.Module, parts: list[Any], call: Call) -> str | None:
    # A new copy, since a run may have changed the weights of an earlier one.
    duplicate, watcher = own_copy(model), _WeightWatcher(model)
    with _restoring(parts), isolated(), quiet(), _WeightWatcher(model):
        try:
            expected = call.outputs(model.train().eval())
        except Exception:
            return None  # The call was made for the copy, which may be on another device.
    before = _contents(parts)
    with _restoring(parts), isolated(), quiet(), watcher:
        try:
            actual = call.outputs(duplicate)
        except Exception as error:
            return f"fails where the original does not ({summarise(error)})"
        if _contents(parts) != before:
            return "writes to the original when it runs"
    if watcher.used:
        return f"computes with the original's '{watcher.used}'"
    same = len(actual) == len(expected) and all(map(close, actual, expected))
    return None if same else "gives other outputs than the original"


def _contents(parts: list[Any]) -> list[list[int]]:
    containers = (each for each in parts if isinstance(each, dict | list))
    return [[*map(id, each.values() if isinstance(each, dict) else each)] for each in containers]


@contextmanager
def _restoring(parts: list[Any]) -> Iterator[None]:
    """Undo whatever a run does to the user's model: its modes, caches and tensors."""
    containers = [(each, each.copy()) for each in parts if type(each) in _CONTAINERS]
    tensors = [(each, each.detach().clone()) for each in parts if _is_dense(each)]
    try:
        yield
    finally:
        for container, contents in containers:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)
        for tensor, values in tensors:
            if not torch.equal(tensor, values):
                tensor.data = values


def _is_dense(part: Any) -> bool:
    return isinstance(part, Tensor) and part.layout == torch.strided and not part.is_meta


class _WeightWatcher(TorchFunctionMode):
    """Notes the name of a parameter of the model that is used while this mode is on."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._names = {id(parameter): name for name, parameter in model.named_parameters()}
        self.used = ""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor):
            for tensor in trees.tensors((args, kwargs)):
                self.used = self._names.get(id(tensor), self.used)
        return result
