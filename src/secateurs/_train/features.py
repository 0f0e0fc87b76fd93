"""Pairing the intermediate features of a pruned student with its teacher's."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from secateurs._data import trees
from secateurs._data.calls import Call
from secateurs._graph.experts import expert_paths
from secateurs._graph.surgery.plan import Plan

# For each module's path, the teacher's channels that the student kept on each pruned axis.
FeatureMatches = dict[str, dict[int, Tensor]]

_MOST_MATCHES = 6


@contextmanager
def capture_outputs(model: nn.Module, paths: Iterable[str]) -> Iterator[dict[str, Tensor]]:
    """Yield a dict that fills with each module's first float output, in the order of execution."""
    seen: dict[str, Tensor] = {}
    with ExitStack() as stack:
        for path in paths:

            def keep(_: nn.Module, __: Any, output: Any, path: str = path) -> None:
                if floats := [each for each in trees.tensors(output) if each.is_floating_point()]:
                    seen[path] = floats[0].clone()  # a later layer may overwrite it

            stack.enter_context(model.get_submodule(path).register_forward_hook(keep))
        yield seen


def block_outputs(model: nn.Module, call: Call) -> dict[str, Tensor]:
    """Return the output of each block: an entry of a module list that has several layers."""
    paths = [
        f"{path}.{name}".lstrip(".")
        for path, parent in model.named_modules()
        if isinstance(parent, nn.Sequential | nn.ModuleList)
        for name, child in parent.named_children()
        if sum(each.ndim > 1 for each in child.parameters()) > 1
    ]
    with capture_outputs(model, paths) as seen:
        call.outputs(model)
    return seen


def layer_outputs(model: nn.Module, call: Call) -> dict[str, Tensor]:
    """Return the output of each linear or convolutional layer."""
    kinds = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d
    paths = [path for path, module in model.named_modules() if isinstance(module, kinds)]
    with capture_outputs(model, paths) as seen:
        call.outputs(model)
    return seen


def find_matches(
    student: nn.Module, teacher: nn.Module, plan: Plan | None, call: Call
) -> FeatureMatches:
    """Choose evenly spaced blocks whose features the student should match.

    Without a plan there are none, since the channels of unrelated models do not correspond.
    """
    if plan is None:
        return {}
    own, original, matches = block_outputs(student, call), block_outputs(teacher, call), {}
    # The two models may route different rows to an expert, so its features have no counterpart.
    experts = tuple(f"{path}." for path in expert_paths(teacher, call)) if own else ()
    for path in (each for each in own if each in original and not f"{each}.".startswith(experts)):
        narrow, wide = own[path].shape, original[path].shape
        if len(narrow) == len(wide):
            axes = {
                axis: _kept_indices(plan, path, narrow[axis], wide[axis])
                for axis in range(len(wide))
                if narrow[axis] != wide[axis]
            }
            if all(axes.values()):
                device = own[path].device
                matches[path] = {a: torch.tensor(kept, device=device) for a, kept in axes.items()}
    stride = max(1, -(-len(matches) // _MOST_MATCHES))
    return dict([*matches.items()][::-stride])


def _kept_indices(plan: Plan, path: str, narrow: int, wide: int) -> list[int]:
    """Return the kept indices of the block's last tensor that went from `wide` to `narrow`."""
    for key, shape in reversed(plan._original_shapes.items()):
        for axis, kept in plan.kept.get(key, {}).items() if key.startswith(f"{path}.") else ():
            if (len(kept), shape[axis]) == (narrow, wide):
                return kept
    return []
