"""Modules without weights that take the place of a removed residual branch."""

from typing import Any

import torch
from torch import Tensor, nn

from secateurs._data import trees

# A plan names one of these, and never a class.
KINDS = ("input", "zeros", "zero")
REMOVED = "removed"  # an expert leaves its list, and nothing takes its place


class Placeholder(nn.Module):
    """Returns its first tensor, zeros of that shape, or one zero that broadcasts.

    If the module that it replaces returned a tuple, so does it, filled up with None.
    """

    def __init__(self, kind: str, tuple_length: int) -> None:
        super().__init__()
        self.kind, self.tuple_length = kind, tuple_length

    def extra_repr(self) -> str:
        return self.kind

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x: Tensor = trees.tensors((args, kwargs))[0]
        if self.kind != "input":
            x = torch.zeros_like(x) if self.kind == "zeros" else x.new_zeros(())
        return (x, *[None] * (self.tuple_length - 1)) if self.tuple_length else x


class KeptModules(nn.ModuleList):
    """A `ModuleList` that has lost members. The others keep their keys in the state dict."""

    def _get_abs_string_index(self, idx: int) -> str:
        return list(self._modules)[idx]


def swap_in(model: nn.Module, path: str, kind: str, tuple_length: int) -> None:
    """Replace the module at a path by a placeholder, or remove an expert from its list."""
    parent, _, name = path.rpartition(".")
    holder = model.get_submodule(parent)
    children, old = holder._modules, holder._modules[name]
    if kind == REMOVED and type(holder) in (nn.ModuleList, KeptModules):
        holder.__class__ = KeptModules
        del children[name]
        return
    if old is None or kind not in KINDS:
        raise KeyError(path)
    children[name] = new = Placeholder(kind, tuple_length).train(model.training)
    # The parent may read its child's settings, such as `batch_first`.
    settings = {k: v for k, v in vars(old).items() if isinstance(v, bool | int | float | str)}
    for key, value in (settings | dict.fromkeys(old._parameters)).items():
        vars(new).setdefault(key, value)
