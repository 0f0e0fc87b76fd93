"""The inner features that a cut model and its original have in common."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from secateurs._data import trees
from secateurs._data.calls import Call
from secateurs._graph.surgery.plan import Plan

Matches = dict[str, dict[int, Tensor]]  # by module: the teacher's indices on each narrowed axis

_MOST_MATCHES = 6


@contextmanager
def tapped(model: nn.Module, paths: Iterable[str]) -> Iterator[dict[str, Tensor]]:
    """Filled with these modules' first floating outputs, in the order in which they run."""
    seen: dict[str, Tensor] = {}
    with ExitStack() as stack:
        for path in paths:

            def keep(_: nn.Module, __: Any, output: Any, path: str = path) -> None:
                if floats := [each for each in trees.tensors(output) if each.is_floating_point()]:
                    seen[path] = floats[0].clone()  # what follows may work in place

            stack.enter_context(model.get_submodule(path).register_forward_hook(keep))
        yield seen


def block_outputs(model: nn.Module, call: Call) -> dict[str, Tensor]:
    """A block is an entry of a list of modules that has several layers of its own."""
    paths = [
        f"{path}.{name}".lstrip(".")
        for path, parent in model.named_modules()
        if isinstance(parent, nn.Sequential | nn.ModuleList)
        for name, child in parent.named_children()
        if sum(each.ndim > 1 for each in child.parameters()) > 1
    ]
    with tapped(model, paths) as seen:
        call.outputs(model)
    return seen


def layer_outputs(model: nn.Module, call: Call) -> dict[str, Tensor]:
    kinds = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d
    with tapped(model, [p for p, each in model.named_modules() if isinstance(each, kinds)]) as seen:
        call.outputs(model)
    return seen


def find_matches(student: nn.Module, teacher: nn.Module, plan: Plan | None, call: Call) -> Matches:
    """None without a plan: the channels of unrelated models do not correspond."""
    if plan is None:
        return {}
    own, theirs, matches = block_outputs(student, call), block_outputs(teacher, call), {}
    for path in filter(theirs.__contains__, own):
        narrow, wide = own[path].shape, theirs[path].shape
        if len(narrow) == len(wide):
            axes = {
                axis: _kept_last(plan, path, narrow[axis], wide[axis])
                for axis in range(len(wide))
                if narrow[axis] != wide[axis]
            }
            if all(axes.values()):
                device = own[path].device
                matches[path] = {a: torch.tensor(kept, device=device) for a, kept in axes.items()}
    stride = max(1, -(-len(matches) // _MOST_MATCHES))
    return dict([*matches.items()][::-stride])


def _kept_last(plan: Plan, path: str, narrow: int, wide: int) -> list[int]:
    """Of the block's last tensor that was narrowed from the one width to the other."""
    for key, shape in reversed(plan._original_shapes.items()):
        for axis, kept in plan.kept.get(key, {}).items() if key.startswith(f"{path}.") else ():
            if (len(kept), shape[axis]) == (narrow, wide):
                return kept
    return []


def matched(feature: Tensor, axes: dict[int, Tensor]) -> Tensor:
    for axis, kept in axes.items():
        feature = feature.index_select(axis, kept)
    return feature
